"""A private PostgreSQL server on the test network's bridge, and its databases."""

import os
import shutil
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path
from urllib.parse import quote

import psycopg

from tests.postgres.network import BRIDGE_ADDRESS, create_bridge
from tests.postgres.proxy import Proxy

_NOBODY_ID = 65534
_PG_HBA_CONF = "local all all trust\nhost all all 10.77.0.0/16 scram-sha-256\n"
# `synchronous_commit` is off, to test that teamlog overrides it.
_POSTGRESQL_CONF = """
listen_addresses = '{host}'
port = {port}
unix_socket_directories = '{directory}'
shared_buffers = 32MB
synchronous_commit = off
"""

_ports = count(5432)
_database_numbers = count()


def _find_bin_directory():
    """Return the `bin` directory of the newest installed PostgreSQL."""
    directories = Path("/usr/lib/postgresql").glob("*/bin")
    return max(directories, key=lambda directory: float(directory.parent.name))


class Server:
    def __init__(self):
        create_bridge()
        self.directory = Path(tempfile.mkdtemp(prefix="tl-pg-"))
        self.port = next(_ports)
        self._data_directory = self.directory / "data"
        self.is_running = False
        # PostgreSQL refuses to run as root. In a user namespace, root is the only mapped uid.
        if Path("/proc/self/uid_map").read_text().split()[2] == "1":
            self._unprivileged_prefix = [
                "unshare",
                f"--map-user={_NOBODY_ID}",
                f"--map-group={_NOBODY_ID}",
            ]
        else:
            id_options = [f"--reuid={_NOBODY_ID}", f"--regid={_NOBODY_ID}"]
            self._unprivileged_prefix = ["setpriv", *id_options, "--clear-groups"]
            os.chown(self.directory, _NOBODY_ID, _NOBODY_ID)
        self._run_program(
            "initdb", "--no-sync", "--username=admin", "--encoding=UTF8", "--auth=trust"
        )
        (self._data_directory / "pg_hba.conf").write_text(_PG_HBA_CONF)
        with open(self._data_directory / "postgresql.conf", "a") as config_file:
            config_file.write(
                _POSTGRESQL_CONF.format(
                    host=BRIDGE_ADDRESS, port=self.port, directory=self.directory
                )
            )
        self.start()

    def _run_program(self, program, *arguments):
        argv = [
            *self._unprivileged_prefix,
            _find_bin_directory() / program,
            "-D",
            self._data_directory,
            *arguments,
        ]
        env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        subprocess.run(argv, cwd=self.directory, env=env, stdout=subprocess.DEVNULL, check=True)

    def start(self):
        if not self.is_running:
            self._run_program("pg_ctl", "start", "--log", self.directory / "server.log")
        self.is_running = True

    def stop(self, mode="fast"):
        """The `mode` `immediate` simulates a crash."""
        if self.is_running:
            self._run_program("pg_ctl", "stop", "--mode", mode)
        self.is_running = False

    def connect(self, database="postgres"):
        """Connect as the superuser."""
        parameters = {"host": str(self.directory), "port": self.port, "dbname": database}
        return psycopg.connect(**parameters, user="admin", autocommit=True)

    def close(self):
        self.stop("immediate")
        shutil.rmtree(self.directory)


class Database:
    """A new database, owned by an unprivileged role. `start` and `stop` act on its server."""

    def __init__(self, server):
        self.server = server
        self.name = f"db{next(_database_numbers)}"
        self.start = server.start
        self.stop = server.stop
        with server.connect() as admin:
            admin.execute(f"CREATE ROLE {self.name} LOGIN")
            admin.execute(f"CREATE DATABASE {self.name} OWNER {self.name}")
        self.change_password()
        self._proxy = Proxy(
            socket.create_server((BRIDGE_ADDRESS, 0)), (BRIDGE_ADDRESS, server.port)
        )
        self.drop_ack = self._proxy.drop_ack

    def delay_connections(self, delay_s):
        """Delay each new connection to `proxy_url` by `delay_s`."""
        self._proxy.accept_delay_s = delay_s

    def change_password(self):
        self.secret = os.urandom(8).hex()  # the part of the password that quoting does not change
        self.password = f"p@/%{self.secret}"
        self.execute_sql(f"ALTER ROLE {self.name} PASSWORD '{self.password}'")

    @property
    def url(self):
        return self._build_url(self.server.port)

    @property
    def proxy_url(self):
        """The URL for `drop_ack`. Its proxy hides a partition from the server's TCP stack."""
        return self._build_url(self._proxy.port)

    def _build_url(self, port):
        password = quote(self.password, safe="")
        return f"postgresql://{self.name}:{password}@{BRIDGE_ADDRESS}:{port}/{self.name}"

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def execute_sql(self, statement):
        """Execute `statement` as the superuser, and return its rows, or None if it has none."""
        with self.server.connect(self.name) as admin:
            admin.execute("SET search_path = teamlog")
            cursor = admin.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def close(self):
        self._proxy.close()
        self.start()
        # Recovery from a crash syncs every file of every database, which can outlast `pg_ctl`.
        with self.server.connect() as admin:
            admin.execute(f"DROP DATABASE {self.name} WITH (FORCE)")
