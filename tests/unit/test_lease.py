"""The decisions on leader identity, claims, attaching and rediscovery."""

from dataclasses import replace
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamlog.domain import authorization
from teamlog.domain.delivery import admission
from teamlog.domain.errors import TeamlogError
from teamlog.domain.leadership import divergence
from teamlog.domain.leadership.identity import derive_identity, get_caller_pane
from teamlog.domain.state.leadership import Lease
from teamlog.domain.state.teams import Team
from teamlog.tools.leader_launcher import select_start_mode
from tests.in_memory_team import (
    RUNNING_TEAM_EVENTS,
    fold_events,
    list_event_names,
    make_accepted_event,
)
from tests.unit.leadership_claims import (
    IDENTITY,
    attach_leader,
    claim_leadership,
    make_claim,
    make_pane,
    rediscover_leader,
)

REBIND_EVENT_NAMES = ["leader_receiver.rebind_applied", "owner_epoch_advanced"]
REBIND_REQUIRED = "leader_receiver.rebind_required"
CLAIM_REFUSED = "leader_receiver.claim_refused"
UUID_OVERRIDE_VARIABLE = "TEAM_AGENT_LEADER_SESSION_UUID_OVERRIDE"


@pytest.fixture
def vacant_team():
    return fold_events(*RUNNING_TEAM_EVENTS)


@pytest.fixture
def team_with_leader(vacant_team):
    claim_leadership(vacant_team, make_claim(1))
    return vacant_team


def test_the_owner_and_receiver_records_have_their_keys_in_order(team_with_leader):
    assert " ".join(team_with_leader.lease.owner) == (
        "pane_id provider machine_fingerprint leader_session_uuid owner_epoch claimed_at "
        "claimed_via os_user"
    )
    assert " ".join(team_with_leader.lease.receiver) == (
        "mode status provider pane_id session_name window_index window_name pane_index pane_tty "
        "pane_current_command tmux_socket leader_session_uuid owner_epoch attached_at discovery"
    )
    receiver = team_with_leader.lease.receiver
    assert (receiver["mode"], receiver["status"]) == ("direct_tmux", "attached")
    assert receiver["discovery"] == "claim_leader"
    assert team_with_leader.lease.owner["claimed_via"] == "claim-leader"


def test_the_lease_prefers_the_receivers_pane_and_the_owners_epoch():
    complete_lease = Lease({"pane_id": "%1", "owner_epoch": 2}, {"pane_id": "%2", "owner_epoch": 5})
    assert (complete_lease.bound_pane_id, complete_lease.epoch) == ("%2", 2)
    partial_lease = Lease({"pane_id": "%1", "owner_epoch": 0}, {"pane_id": "", "owner_epoch": 5})
    assert (partial_lease.bound_pane_id, partial_lease.epoch) == ("%1", 5)
    assert (Lease().bound_pane_id, Lease().epoch) == (None, 0)


@pytest.mark.parametrize(
    ("socket", "expected_ok"), [("other", True), ("default", False), ("/a", False)]
)
def test_a_binding_on_an_unresolvable_socket_does_not_block_a_claim(
    team_with_leader, socket, expected_ok
):
    team_with_leader.lease.receiver["tmux_socket"] = socket
    assert claim_leadership(team_with_leader, make_claim(2, "unknown"))[1]["ok"] == expected_ok


def test_uuid_precedence_is_override_then_stored_then_derived():
    team = Team("current")
    assert IDENTITY.uuid == sha256(b"box\0/w\0ann\0current").hexdigest()[:32]
    assert IDENTITY.source == "derived"
    with_uuid_variable = derive_identity(
        team, {"USER": "ann", "TEAM_AGENT_LEADER_SESSION_UUID": "x"}, "box", "/w"
    )
    assert with_uuid_variable == IDENTITY
    team.lease.receiver = {"leader_session_uuid": "receiver's"}
    assert derive_identity(team, {}, "box", "/w").uuid == "receiver's"
    team.lease.owner = {"leader_session_uuid": "owner's"}
    stored_identity = derive_identity(team, {}, "box", "/w")
    assert (stored_identity.uuid, stored_identity.source) == ("owner's", "derived")
    overridden = derive_identity(team, {UUID_OVERRIDE_VARIABLE: "0123456789abcdef"}, "box", "/w")
    assert (overridden.uuid_prefix, overridden.source) == ("0123456789ab", "override")


def test_fingerprint_precedence_is_stored_then_variable_then_host():
    team = Team("current")
    named_environment = {"TEAM_AGENT_MACHINE_FINGERPRINT": "named"}
    assert derive_identity(team, {}, "box", "/w").fingerprint == "box"
    assert derive_identity(team, named_environment, "box", "/w").fingerprint == "named"
    team.lease.receiver = {"machine_fingerprint": "receiver's"}
    assert derive_identity(team, named_environment, "box", "/w").fingerprint == "receiver's"
    team.lease.owner = {"machine_fingerprint": "owner's"}
    assert derive_identity(team, named_environment, "box", "/w").fingerprint == "owner's"


@pytest.mark.parametrize(
    ("environment", "user"),
    [
        ({"USER": "a", "USERNAME": "b"}, "a"),
        ({"USER": "", "USERNAME": "b"}, "b"),
        ({"LOGNAME": "c"}, ""),
    ],
)
def test_the_os_user_comes_from_user_then_username(vacant_team, environment, user):
    claim_leadership(
        vacant_team,
        replace(make_claim(1), identity=derive_identity(vacant_team, environment, "box", "/w")),
    )
    assert vacant_team.lease.owner["os_user"] == user


def test_the_leader_pane_variable_overrides_tmux_pane():
    assert get_caller_pane({"TMUX_PANE": "%1", "TEAM_AGENT_LEADER_PANE_ID": "%2"}) == (
        "%2",
        "env_pane",
    )
    assert get_caller_pane({"TMUX_PANE": "%1", "TEAM_AGENT_LEADER_PANE_ID": ""}) == (
        "%1",
        "current_pane",
    )
    assert get_caller_pane({})[0] is None


@pytest.mark.parametrize(
    ("attach_to", "in_tmux", "has_session", "mode"),
    [
        ("s", True, False, "attach_existing"),
        (None, True, True, "exec_provider"),
        (None, False, True, "attach_existing"),
        (None, False, False, "new_tmux_session"),
    ],
)
def test_the_start_mode_depends_on_the_tmux_context(attach_to, in_tmux, has_session, mode):
    assert select_start_mode(attach_to, in_tmux, has_session) == mode


@pytest.mark.parametrize(
    ("claim", "options", "reason", "event_name"),
    [
        (replace(make_claim(2), pane_id=None, pane=None), {}, "not_in_tmux_pane", REBIND_REQUIRED),
        (replace(make_claim(2), pane=None), {}, "caller_pane_missing", "owner.bind_refused"),
        (
            make_claim(2, leader_pane=None, is_in_workspace=False),
            {},
            "caller_not_leader_shaped",
            REBIND_REQUIRED,
        ),
        (make_claim(2, is_in_workspace=False), {}, "caller_cwd_mismatch", REBIND_REQUIRED),
        (make_claim(2), {"expected_epoch": 0}, "force_confirm_required", CLAIM_REFUSED),
        (make_claim(2, "unknown"), {}, "force_confirm_required", CLAIM_REFUSED),
        (
            make_claim(2, is_confirmed=True),
            {"expected_epoch": 0},
            "owner_epoch_advanced",
            CLAIM_REFUSED,
        ),
        (make_claim(2, "dead"), {"expected_epoch": 0}, "owner_epoch_advanced", CLAIM_REFUSED),
        (make_claim(2, "dead"), {"is_takeover": True}, "confirm_required", CLAIM_REFUSED),
    ],
)
def test_each_rejected_claim_is_logged_and_changes_nothing(
    team_with_leader, claim, options, reason, event_name
):
    events, reply = claim_leadership(team_with_leader, claim, **options)
    assert (reply["ok"], reply["status"], reply["reason"]) == (False, "refused", reason)
    assert (reply["owner_epoch"], reply["bound_pane_id"]) == (1, "%1")
    assert "teamlog" in reply["action"]
    logged_reason = "previous_owner_alive_refused" if reason == "force_confirm_required" else reason
    assert (list_event_names(events), events[0].reason) == ([event_name], logged_reason)
    assert (team_with_leader.lease.epoch, team_with_leader.lease.bound_pane_id) == (1, "%1")


@pytest.mark.parametrize(
    ("claim", "reason", "expected_event_names"),
    [
        (
            make_claim(2, "dead"),
            "previous_owner_pane_dead",
            ["owner.adopted_on_restart", *REBIND_EVENT_NAMES],
        ),
        (make_claim(2, "alive", is_confirmed=True), "previous_owner_displaced", REBIND_EVENT_NAMES),
        (
            make_claim(2, "unknown", is_confirmed=True),
            "previous_owner_displaced",
            REBIND_EVENT_NAMES,
        ),
    ],
)
def test_a_claim_writes_both_records_in_the_next_epoch(
    team_with_leader, claim, reason, expected_event_names
):
    events, reply = claim_leadership(team_with_leader, claim)
    assert list_event_names(events) == expected_event_names
    assert reply["status"] == "claimed"
    assert reply["reason"] == reason
    assert reply["team_owner"] == team_with_leader.lease.owner
    assert reply["leader_receiver"] == team_with_leader.lease.receiver
    for record in (team_with_leader.lease.owner, team_with_leader.lease.receiver):
        assert (record["pane_id"], record["owner_epoch"], record["provider"]) == ("%2", 2, "claude")
    assert events[-1].to_dict() == {
        "reason": reason,
        "old_pane_id": "%1",
        "new_pane_id": "%2",
        "owner_epoch": 2,
        "uuid_prefix": IDENTITY.uuid_prefix,
        "team_id": "current",
    }


def test_claiming_a_vacant_team_requeues_the_leaders_waiting_messages(vacant_team):
    fold_events(make_accepted_event("m", "w", "leader"), team=vacant_team)
    events, reply = claim_leadership(vacant_team, make_claim(1, "dead"))
    assert list_event_names(events) == [*REBIND_EVENT_NAMES, "leader_receiver.claim_requeue"]
    assert (reply["reason"], reply["owner_epoch"]) == ("vacant_acquired", 1)
    assert events[-1].to_dict() == {"message_ids": ["m"], "claimed_pane_id": "%1"}


def test_a_claim_from_the_receivers_pane_is_already_bound_even_if_the_owner_differs(
    team_with_leader,
):
    attach_leader(team_with_leader, make_claim(2, is_confirmed=True))
    for claim in (make_claim(2), make_claim(2, leader_pane=None)):
        events, reply = claim_leadership(team_with_leader, claim)
        assert (events, reply["ok"], reply["status"]) == ([], True, "already_bound")
    assert team_with_leader.lease.owner["pane_id"] == "%1"


def test_a_new_cli_in_the_bound_pane_is_rebound_in_the_same_epoch(team_with_leader):
    events, reply = claim_leadership(team_with_leader, make_claim(1, cli="second"))
    assert (list_event_names(events), reply["status"]) == (REBIND_EVENT_NAMES[:1], "already_bound")
    assert (team_with_leader.leader.launch.birth, team_with_leader.lease.epoch) == ("1-second", 1)


def test_the_same_pane_id_on_another_server_is_another_pane(team_with_leader):
    _, reply = claim_leadership(team_with_leader, make_claim(1, process="9-9"))
    assert reply["reason"] == "force_confirm_required"


def test_the_first_attach_writes_both_records(vacant_team):
    events, _ = attach_leader(vacant_team, make_claim(1, "dead"))
    seed_event_names = ["leader_receiver.attached", "leader_receiver.first_time_env_seeded"]
    assert list_event_names(events) == [*seed_event_names, "owner_epoch_advanced"]
    assert events[0].first_time is True
    assert events[0].source == "manual"
    assert events[0].discovery == "current_pane"
    assert (vacant_team.lease.epoch, vacant_team.lease.owner["claimed_via"]) == (1, "attach-leader")


def test_attaching_after_the_owner_died_adopts_the_team(team_with_leader):
    events, _ = attach_leader(team_with_leader, make_claim(2, "dead"))
    assert list_event_names(events) == [
        "leader_receiver.attached",
        "owner.adopted_on_restart",
        *REBIND_EVENT_NAMES,
    ]
    owner = team_with_leader.lease.owner
    receiver = team_with_leader.lease.receiver
    assert owner["pane_id"] == "%2"
    assert owner["owner_epoch"] == 2
    assert owner["claimed_via"] == "attach-leader"
    assert (receiver["discovery"], receiver["owner_epoch"]) == ("attach_readopt", 2)


@pytest.mark.parametrize(
    "claim", [make_claim(2, uuid=IDENTITY.uuid), make_claim(2, is_confirmed=True)]
)
def test_attaching_while_the_owner_is_alive_changes_only_the_receiver(team_with_leader, claim):
    owner = team_with_leader.lease.owner
    assert list_event_names(attach_leader(team_with_leader, claim)[0]) == [
        "leader_receiver.attached"
    ]
    assert team_with_leader.lease.owner == owner
    assert team_with_leader.lease.epoch == 1
    assert team_with_leader.lease.bound_pane_id == "%2"


@pytest.mark.parametrize(
    "claim",
    [
        make_claim(2, uuid="other"),
        make_claim(2, "dead", leader_pane=None),
        make_claim(2, "dead", is_in_workspace=False),
    ],
)
def test_an_ineligible_attach_fails(team_with_leader, claim):
    events, reply = attach_leader(team_with_leader, claim)
    assert (list_event_names(events), reply["ok"]) == (["leader_receiver.attach_failed"], False)
    assert claim.bound_pane_status == "dead" or "takeover --confirm" in reply["action"]
    assert team_with_leader.lease.bound_pane_id == "%1"


def test_a_former_leader_cannot_rebind_by_its_uuid(team_with_leader):
    claim_leadership(team_with_leader, make_claim(2, is_confirmed=True))
    assert not attach_leader(team_with_leader, make_claim(1, uuid=IDENTITY.uuid))[1]["ok"]
    events = rediscover_leader(team_with_leader, make_pane(1, uuid=IDENTITY.uuid))
    assert list_event_names(events) == [REBIND_REQUIRED]


def test_autobind_binds_only_a_vacant_team(vacant_team):
    skip_event_names = ["leader_receiver.autobind_skipped"]
    events, _ = attach_leader(vacant_team, make_claim(1, leader_pane=None), "restart")
    assert list_event_names(events) == skip_event_names
    events, _ = attach_leader(vacant_team, make_claim(1), "quick_start")
    assert list_event_names(events)[-1] == "owner.bound_from_caller_pane"
    events, _ = attach_leader(vacant_team, make_claim(2, uuid=IDENTITY.uuid), "launch")
    assert list_event_names(events) == skip_event_names


def test_an_attach_with_the_uuid_override_logs_the_override(vacant_team):
    claim = replace(
        make_claim(1),
        identity=derive_identity(vacant_team, {UUID_OVERRIDE_VARIABLE: "mine"}, "box", "/w"),
    )
    events, _ = attach_leader(vacant_team, claim)
    assert list_event_names(events)[-1] == "leader_session_uuid.override"
    assert vacant_team.lease.owner["leader_session_uuid"] == "mine"


def test_a_lost_leader_is_logged_once_and_rediscovered_by_its_uuid(team_with_leader):
    ineligible_panes = (
        make_pane(2),
        make_pane(3, uuid=IDENTITY.uuid, is_in_workspace=False),
        make_pane(4, uuid=IDENTITY.uuid, leader_pane=None),
    )
    events = rediscover_leader(team_with_leader, *ineligible_panes)
    assert list_event_names(events) == [REBIND_REQUIRED]
    assert rediscover_leader(team_with_leader, *ineligible_panes) == []
    events = rediscover_leader(
        team_with_leader, *ineligible_panes, make_pane(5, uuid=IDENTITY.uuid)
    )
    assert list_event_names(events) == REBIND_EVENT_NAMES[:1]
    assert team_with_leader.lease.bound_pane_id == "%5"
    assert team_with_leader.lease.epoch == 1
    assert team_with_leader.lease.owner["pane_id"] == "%1"
    assert team_with_leader.lease.receiver["discovery"] == "rediscovered"


@pytest.fixture
def contested_team(team_with_leader):
    candidate_panes = make_pane(2, uuid=IDENTITY.uuid), make_pane(3, uuid=IDENTITY.uuid)
    (incident_event,) = rediscover_leader(team_with_leader, *candidate_panes)
    assert incident_event.wire_name == "leader_receiver.ambiguous_candidates"
    assert incident_event.candidates == ["%2", "%3"]
    assert rediscover_leader(team_with_leader, *candidate_panes) == []
    return team_with_leader


def test_the_first_confirmed_candidate_wins_an_incident(contested_team):
    _, reply = claim_leadership(
        contested_team, make_claim(4, "dead", is_confirmed=True, is_incident_open=True)
    )
    assert reply["reason"] == "caller_not_candidate"
    events, reply = claim_leadership(contested_team, make_claim(2, "dead", is_incident_open=True))
    assert (events, reply["status"]) == ([], "dry_run")
    assert (reply["would_bind_pane_id"], reply["candidates"]) == ("%2", ["%2", "%3"])
    events, reply = claim_leadership(
        contested_team, make_claim(3, "dead", is_confirmed=True, is_incident_open=True)
    )
    assert (events[0].wire_name, events[0].losers) == ("leader_receiver.claim_applied", ["%2"])
    assert (reply["owner_epoch"], contested_team.lease.incident_id) == (2, None)
    losing_claim = make_claim(2, is_confirmed=True)
    _, reply = claim_leadership(contested_team, losing_claim)
    assert reply["reason"] == "owner_epoch_advanced"
    # The loser has now been told who won, so its second claim succeeds.
    _, reply = claim_leadership(contested_team, losing_claim)
    assert reply["status"] == "claimed"


def test_an_incident_without_remaining_candidates_does_not_block_a_claim(contested_team):
    assert claim_leadership(contested_team, make_claim(4, "dead"))[1]["status"] == "claimed"


def test_each_message_for_an_absent_leader_is_logged_once(vacant_team):
    for message_id in "ab":
        fold_events(make_accepted_event(message_id, "w", "leader"), team=vacant_team)
        (blocked_event,) = admission.defer_leader_messages(vacant_team)
        fold_events(blocked_event, team=vacant_team)
        assert (blocked_event.message_id, blocked_event.channel) == (message_id, "rebind_required")
        assert "claim-leader" in blocked_event.action
        assert "takeover" in blocked_event.action
        assert admission.defer_leader_messages(vacant_team) == []


def test_only_the_bound_leader_and_the_operator_are_authorized(team_with_leader):
    claim_leadership(team_with_leader, make_claim(2, is_confirmed=True))
    roles = [
        authorization.identify_leader_caller(team_with_leader.lease, [process])
        for process in ("2-0", "1-0", "3-0")
    ]
    assert roles == ["leader", authorization.FORMER_LEADER, None]
    for caller in ("leader", "operator"):
        authorization.require_leader_or_operator(team_with_leader, caller, "stop")
    for caller in (authorization.FORMER_LEADER, authorization.OTHER_LEADER, "w"):
        with pytest.raises(TeamlogError) as raised:
            authorization.require_leader_or_operator(team_with_leader, caller, "stop")
        reply = raised.value.to_reply()
        assert reply["reason"] == "team_owner_mismatch"
        assert reply["team_owner"] == team_with_leader.lease.owner


@pytest.mark.parametrize("key", ["owner_pane", "owner_uuid", "owner_epoch", "receiver_pane"])
def test_any_single_divergence_is_repaired_from_the_log(vacant_team, key):
    logged_binding = claim_leadership(vacant_team, make_claim(1))[0][0]
    logged_summary = divergence.summarize_lease(
        logged_binding.team_owner, logged_binding.leader_receiver
    )
    assert divergence.repair_divergence(logged_binding, logged_summary, "state") == []
    vacant_team.lease.owner = {**vacant_team.lease.owner, "pane_id": "%9"}
    (repair,) = divergence.repair_divergence(logged_binding, {**logged_summary, key: "x"}, "state")
    assert repair.differed == {key: {"found": "x", "logged": logged_summary[key]}}
    assert fold_events(repair, team=vacant_team).lease.owner == logged_binding.team_owner


@given(
    st.lists(
        st.tuples(
            st.sampled_from([claim_leadership, attach_leader]),
            st.integers(1, 4),
            st.sampled_from(["alive", "dead", "unknown"]),
            st.booleans(),
        )
    )
)
def test_the_epoch_increments_exactly_when_the_owner_changes(steps):
    team = fold_events(*RUNNING_TEAM_EVENTS)
    for bind_leader, pane_number, bound_pane_status, is_confirmed in steps:
        epoch = team.lease.epoch
        owner = team.lease.owner
        events, _ = bind_leader(team, make_claim(pane_number, bound_pane_status, is_confirmed))
        advance_count = list_event_names(events).count("owner_epoch_advanced")
        assert team.lease.epoch - epoch == advance_count == (team.lease.owner != owner)
        assert team.lease.receiver["owner_epoch"] == team.lease.epoch
