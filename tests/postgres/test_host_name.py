"""macOS changes its host name with the network. Each test host has a UTS namespace."""

import subprocess

from tests.user_tmux import UserTmux


def test_a_dead_leader_is_replaced_after_the_host_name_changes(make_host):
    host = make_host("before", url=None)
    host.start_team({"w": {}})
    user_tmux = UserTmux(host)
    former_leader = user_tmux.start_unmanaged_cli()
    new_leader = user_tmux.start_unmanaged_cli()
    assert former_leader.run_cli("claim-leader")["status"] == "claimed"
    subprocess.run([*host.machine.nsenter_argv, "hostname", "after"], check=True)
    assert former_leader.run_cli("claim-leader")["status"] == "already_bound"
    assert len(host.list_events("leader_receiver.rebind_applied")) == 1
    former_leader.cmd("kill-pane")
    assert new_leader.run_cli("claim-leader")["reason"] == "previous_owner_pane_dead"
