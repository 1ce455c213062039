"""A TCP proxy that can drop the acknowledgement of a PostgreSQL commit."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from select import select
from threading import Event, Thread
from typing import NamedTuple

_READY_FOR_QUERY_IDLE = b"Z\0\0\0\x05I"  # the server's message once no transaction is open


class _AckDrop(NamedTuple):
    """The arguments and the result of `Proxy.drop_ack`."""

    marker: bytes
    before_commit: bool
    on_drop: Callable[[], None]
    dropped: Event


class Proxy:
    def __init__(self, listener, target_address):
        self.accept_delay_s = 0
        self.port = listener.getsockname()[1]
        self._listener = listener
        self._target_address = target_address
        self._pending_drop = None
        Thread(target=self._accept_connections, daemon=True).start()

    def drop_ack(self, marker, before_commit=False, on_drop=lambda: None):
        """Disconnect the next client that sends `marker`, once the server has committed.

        With `before_commit`, disconnect as soon as `marker` is sent, while the server is still
        committing. `on_drop` runs just before the disconnection. Return an event that is then set.
        """
        dropped = Event()
        self._pending_drop = _AckDrop(marker, before_commit, on_drop, dropped)
        return dropped

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                Thread(target=self._forward_connection, args=[client], daemon=True).start()

    def _forward_connection(self, client):
        time.sleep(self.accept_delay_s)
        with suppress(OSError), client, socket.create_connection(self._target_address) as server:
            for endpoint in (client, server):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            drop = None
            recent_bytes = b""  # a marker may span two reads
            while True:
                readable, _, _ = select([client, server], [], [])
                source = readable[0]
                data = source.recv(1 << 16)
                if not data:
                    return
                if source is client:
                    server.sendall(data)
                    recent_bytes = recent_bytes[-1024:] + data
                    if self._pending_drop and self._pending_drop.marker in recent_bytes:
                        drop = self._pending_drop
                        self._pending_drop = None
                if drop and (drop.before_commit or _READY_FOR_QUERY_IDLE in data):
                    drop.on_drop()
                    drop.dropped.set()
                    return
                if source is server:
                    client.sendall(data)
