import pytest

from tests.chat.chat_user import ChatUser
from tests.chat.servers import SERVERS


@pytest.fixture(params=SERVERS)
def chat_user(request, env):
    with SERVERS[request.param]() as server:
        yield ChatUser(env, request.param, server)
        log_paths = env.root.glob("state/workspaces/*/*log*")
        log_bytes = b"".join(path.read_bytes() for path in log_paths)
        assert server.secret.encode() not in log_bytes
