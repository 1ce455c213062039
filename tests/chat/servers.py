"""A fake of each chat service on the loopback interface, which its real SDK connects to."""

from tests.chat.telegram_server import TelegramServer
from tests.chat.wecom_server import WeComServer

SERVERS = {"telegram": TelegramServer, "wecom": WeComServer}
