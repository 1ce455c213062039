"""An `Environment` on its own `Machine`, with its log on PostgreSQL."""

import shlex
import shutil
import socket

from tests.environment import TEAMLOG, Environment
from tests.postgres.network import Machine
from tests.postgres.proxy import Proxy


class Host(Environment):
    def __init__(self, root, name, url, **options):
        """If `url` is None, the log is on SQLite."""
        self.name = name
        self.machine = Machine(name)
        self.partition = self.machine.partition
        self.heal_partition = self.machine.heal_partition
        self.enter_namespaces = self.machine.enter_namespaces
        self._proxies = []
        host_root = root / name
        host_root.mkdir()
        super().__init__(host_root, **options)
        if url:
            self.variables["TEAMLOG_STORE"] = url
        self.executable = self._write_wrapper_script()
        if model := options.get("model"):
            self.forward_port(model.server_port)

    def _write_wrapper_script(self):
        """Write a `teamlog` that runs on this machine, whether a test or a pane calls it."""
        nsenter, *nsenter_options = self.machine.nsenter_argv
        argv = [shutil.which(nsenter), *nsenter_options, TEAMLOG]
        script = self.root / "bin" / "teamlog"
        script.parent.mkdir()
        script.write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
        script.chmod(0o755)
        return str(script)

    def forward_port(self, port):
        """Forward this host's loopback `port` to the test process's, even during a partition."""
        with self.enter_namespaces():
            listener = socket.create_server(("127.0.0.1", port))
        self._proxies.append(Proxy(listener, ("127.0.0.1", port)))

    def send_command(self, command, **arguments):
        with self.enter_namespaces():  # it may start the coordinator
            return super().send_command(command, **arguments)

    def close(self):
        self.heal_partition()
        super().close()
        for proxy in self._proxies:
            proxy.close()
        self.machine.close()


def build_host(root, name, url, env_type=Environment, **options):
    """Create a `Host` that is also an `env_type`, such as `RealCliEnvironment` with its `model`."""
    host_type = Host if env_type is Environment else type("Host", (Host, env_type), {})
    return host_type(root, name, url, **options)
