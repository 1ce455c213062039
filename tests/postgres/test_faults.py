"""Three hosts keep writing through partitions, a restart, lost acknowledgements and kills."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from threading import Event

from teamlog.domain.errors import TeamlogError
from tests.environment import wait_until
from tests.postgres.multi_host import start_team_on_hosts, wait_until_converged
from tests.user_tmux import UserTmux

HOST_NAMES = "abc"


def send_until_stopped(host, stop):
    """Return the outcome by message id: True (stored), False (refused) or None (unknown)."""
    outcomes = {}
    for number, recipient_host in enumerate(cycle(HOST_NAMES)):
        if stop.wait(0.1):
            break
        message_id = f"{host.name}-{number}"
        try:
            reply = host.send_command(
                "send", to=f"on-{recipient_host}", content=message_id, message_id=message_id
            )
        except TeamlogError as error:
            reply = error.to_reply() | {"maybe_stored": True}
        if reply["ok"]:
            outcomes[message_id] = True
        elif reply.get("maybe_stored"):
            outcomes[message_id] = None
        else:
            outcomes[message_id] = False
    return outcomes


def take_over_concurrently(leaders):
    """Run `takeover` in all of `leaders` at once, and return their replies."""
    commands = [leader.prepare_cli_command("takeover", "--confirm") for leader in leaders]
    for leader, (line, _) in zip(leaders, commands, strict=True):
        leader.type_line(line)
    return [wait_for_reply() for _, wait_for_reply in commands]


def wait_until_recovered(hosts):
    """Wait until each of `hosts` can append and is reported as reachable."""
    for host in hosts:
        wait_until(lambda host=host: host.run_json("append", "x.back")["ok"])
    wait_until(lambda: {host["status"] for host in hosts[0].get_status()["hosts"]} == {"reachable"})


def test_nothing_is_lost_or_repeated_and_no_epoch_has_two_owners(make_host, database):
    hosts = [make_host(name, url=database.proxy_url) for name in HOST_NAMES]
    start_team_on_hosts(hosts, {f"on-{host.name}": (host, {}) for host in hosts})
    leaders = [UserTmux(host).launch_leader() for host in hosts]

    stop = Event()
    claims = take_over_concurrently(leaders)
    with ThreadPoolExecutor() as pool:
        senders = [pool.submit(send_until_stopped, host, stop) for host in hosts]
        try:
            for host, next_host in zip(hosts, [*hosts[1:], hosts[0]], strict=True):
                host.partition()
                claims += take_over_concurrently(leaders)
                next_host.wait_for_status(f"on-{host.name}", "unknown")
                host.heal_partition()
                wait_until_recovered(hosts)
            database.restart()
            wait_until_recovered(hosts)
            for marker in (b"message.accepted", b"message.exposed", b"message.delivered"):
                for before_commit in (False, True):
                    assert database.drop_ack(marker, before_commit=before_commit).wait(30)
            for host in hosts * 3:
                with suppress(ProcessLookupError):
                    os.kill(wait_until(host.list_coordinator_pids)[0], signal.SIGKILL)
                time.sleep(0.4)
            claims += take_over_concurrently(leaders)
            wait_until_recovered(hosts)
        finally:
            stop.set()
    outcomes = {}
    for sender in senders:
        outcomes |= sender.result()
    host = hosts[0]
    host.wait_until_idle(120)

    accepted_events = [
        event for event in host.list_events("message.accepted") if event["message_id"] in outcomes
    ]
    stored_counts = Counter(event["message_id"] for event in accepted_events)
    assert {True, False} <= set(outcomes.values())
    assert len(stored_counts) > 100
    for message_id, is_stored in outcomes.items():
        if is_stored is not None:
            assert stored_counts[message_id] == (1 if is_stored else 0), message_id
    for agent_id in (f"on-{name}" for name in HOST_NAMES):
        assert host.list_received_ids(agent_id) == [
            event["message_id"] for event in accepted_events if event["recipient"] == agent_id
        ]

    claimed_epochs = [claim["owner_epoch"] for claim in claims if claim["status"] == "claimed"]
    stored_epochs = [event["owner_epoch"] for event in host.list_events("owner_epoch_advanced")]
    assert len(claimed_epochs) == len(set(claimed_epochs)) > 3
    assert stored_epochs == list(range(1, max(claimed_epochs) + 1))
    assert not [event for event in host.list_events("agent.died") if event["agent_id"] != "leader"]
    wait_until_converged(*hosts)
