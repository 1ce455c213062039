"""Benchmarks that compare teamlog with other orchestrators. Run them with `make bench`."""

import subprocess
import sys

import psutil

from tests.benchmarks.measure import print_report
from tests.benchmarks.peers import against_cao, against_hcom

SECTIONS = {"hcom": against_hcom.compare_with_hcom, "cao": against_cao.compare_with_cao}

if __name__ == "__main__":
    if any(interface.isup for interface in psutil.net_if_stats().values()):
        sys.exit("The peer benchmarks need a new network namespace. Run: make bench")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print_report(SECTIONS, sys.argv[1:])
