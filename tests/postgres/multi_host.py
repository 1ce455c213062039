"""Helpers for one team on several hosts."""

from tests.environment import wait_until


def join_team(host):
    return host.expect_success("join", "--yes", "--name", host.name)


def start_team_on_hosts(hosts, agents, **settings):
    """Start a team on the first of `hosts`, join the others, and wait until it is idle.

    `agents` maps each name to its host, and to its role file's fields or its script.
    """
    first_host, *other_hosts = hosts
    roles = {}
    for name, (host, fields) in agents.items():
        role = fields if "provider" in fields else {"provider": "fake", "script": fields}
        roles[name] = role | {"host": host.name}
    first_host.start_team(roles, **settings)
    for host in other_hosts:
        join_team(host)
    first_host.wait_until_idle()


def wait_until_converged(*hosts):
    """Wait until each coordinator's in-memory state has the digest of a replay of the log."""

    def has_converged():
        statuses = [host.get_status() for host in hosts]
        all_digests = {status["digest"] for status in statuses}
        live_digests = {status["digest"] for status in statuses if status["coordinator"]["pid"]}
        log_digest = hosts[0].expect_success("verify")["digest"]
        return live_digests == all_digests == {log_digest}

    wait_until(has_converged)
