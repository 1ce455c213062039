"""Simulated machines: network namespaces on a bridge, inside the test run's own namespace."""

import ctypes
import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count

BRIDGE_ADDRESS = "10.77.0.1"

_NAMESPACE_TYPES = ("net", "uts")
_DROP_RULESET = """
table inet {table} {{
    chain input {{
        type filter hook input priority 0
        ip saddr {peer} drop
    }}
}}
"""

_machine_numbers = count(2)


def _run_command(*argv, stdin=""):
    subprocess.run(argv, input=stdin, text=True, check=True)


@cache
def create_bridge():
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if {link.get("ifname") for link in links} - {"lo", None}:
        raise SystemExit("These tests need their own network namespace: make test-postgres")
    commands = (
        f"link set lo up\nlink add name hub up type bridge\naddr add {BRIDGE_ADDRESS}/16 dev hub"
    )
    _run_command("ip", "-batch", "-", stdin=commands)
    # Without a fixed MAC address, a bridge takes that of one of its ports.
    _run_command("ip", "link", "set", "hub", "address", "02:00:00:00:00:01")


class Machine:
    """A network stack and a host name. Files and processes are shared between machines."""

    def __init__(self, name):
        create_bridge()
        number = next(_machine_numbers)
        self.address = f"10.77.{number // 256}.{number % 256}"
        self._interface = f"port{number}"
        # This process keeps the namespaces alive until its stdin is closed.
        script = 'hostname "$0" && echo && exec cat'
        argv = ["unshare", "--net", "--uts", "sh", "-c", script, name]
        self._namespace_process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._namespace_process.stdout.readline()
        pid = str(self._namespace_process.pid)
        self._is_partitioned = False
        self.nsenter_argv = ["nsenter", "--target", pid, "--net", "--uts"]
        add_veth = (
            f"link add name {self._interface} up master hub type veth peer name eth0 netns {pid}"
        )
        _run_command("ip", *add_veth.split())
        commands = f"link set lo up\nlink set eth0 up\naddr add {self.address}/16 dev eth0"
        _run_command(*self.nsenter_argv, "ip", "-batch", "-", stdin=commands)

    def partition(self):
        """Drop packets on arrival in both directions, so that neither sender gets an error."""
        for prefix, peer in (([], self.address), (self.nsenter_argv, BRIDGE_ADDRESS)):
            ruleset = _DROP_RULESET.format(table=self._interface, peer=peer)
            _run_command(*prefix, "nft", "-f", "-", stdin=ruleset)
        self._is_partitioned = True

    def heal_partition(self):
        if self._is_partitioned:
            for prefix in ([], self.nsenter_argv):
                _run_command(*prefix, "nft", "delete", "table", "inet", self._interface)
        self._is_partitioned = False

    @contextmanager
    def enter_namespaces(self):
        """In this context, the thread creates sockets, threads and processes on the machine."""
        with ExitStack() as stack:
            for namespace_type in _NAMESPACE_TYPES:
                original = stack.enter_context(open(f"/proc/thread-self/ns/{namespace_type}"))
                stack.callback(_set_namespace, original)
                path = f"/proc/{self._namespace_process.pid}/ns/{namespace_type}"
                _set_namespace(stack.enter_context(open(path)))
            yield

    def close(self):
        self.heal_partition()
        _run_command("ip", "link", "delete", self._interface)
        self._namespace_process.communicate()


def _set_namespace(namespace):
    # `os.setns` requires Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
