"""Jobs: outcome counts, budgets, acceptance, direction and closing. Also the limits on notes."""

from teamlog.domain import jobs, notes
from teamlog.domain.commands.jobs import OpenJob
from teamlog.domain.commands.notes import AddNote
from teamlog.domain.events.jobs import JobAnswerRejected, JobClosed
from teamlog.domain.routes import job_rules
from tests.in_memory_team import expect_error


def open_job(harness, owner="operator", **options):
    event = jobs.open_job(harness, OpenJob("work", **options), owner)
    harness.apply_events([event])
    return event.job_id


def format_outcome_counts(harness, job_id="j1"):
    return job_rules.format_outcome_counts(jobs.load_job_view(harness, job_id)["tally"])


def test_a_member_settles_on_its_outcome_and_a_follow_up_reopens_it(harness):
    open_job(harness, expected=3)
    for agent_id in "ab":
        harness.start_task("operator", agent_id, job="j1")
    harness.end_turn("a", "done")
    assert "Job j1 (work): 1 of 3 settled." in harness.list_receipts("operator")[0].content
    harness.report_result("b", status="failed")
    assert format_outcome_counts(harness) == "2 of 3 settled, 1 not done"
    harness.send_message("operator", "a", re="r1")
    assert format_outcome_counts(harness) == "1 of 3 settled, 1 not done"
    assert jobs.load_job_view(harness, "j1")["spent"] == 3


def test_tasks_and_follow_ups_spend_the_budget_and_an_answer_to_a_need_is_free(harness):
    open_job(harness, budget=2)
    reply = expect_error(harness.send_message, "operator", "a,b,c", job="j1")
    assert reply["reason"] == "budget_exceeded"
    harness.start_task("operator", "a", job="j1")
    harness.end_turn("a", "NEED: which?")
    harness.send_message("operator", "a", re="r1")
    harness.send_message("operator", "a", re="r1")
    reply = expect_error(harness.send_message, "operator", "a", re="r1")
    assert reply["reason"] == "budget_exceeded"


def test_an_unacceptable_answer_is_rejected_only_once(harness):
    open_job(harness, acceptance="artifact")
    for agent_id in "abc":
        harness.start_task("operator", agent_id, job="j1")
    harness.end_turn("a", "RESULT:\nARTIFACT: x")
    assert harness.get_route_status("r1") == "open"
    assert not harness.list_receipts("operator")
    assert "ARTIFACT:" in harness.run_turn("a", "still plain")[0].content
    assert harness.get_route_status("r1") == "done"
    harness.end_turn("b", "RESULT:\nit works\nARTIFACT: x")
    harness.report_result("c")
    harness.end_turn("c", "the same turn's last words")
    assert (harness.get_route_status("r2"), harness.get_route_status("r3")) == ("done", "open")
    assert len(harness.list_events(JobAnswerRejected)) == 2
    assert jobs.load_job_view(harness, "j1")["spent"] == 3


def test_tasks_in_nested_jobs_go_only_downward_through_the_leads(harness):
    outer_job_id = open_job(harness, "a")
    harness.start_task("a", "b", job=outer_job_id, role="lead")
    harness.start_task("a", "c", job=outer_job_id)
    assert expect_error(harness.send_message, "c", "b")["reason"] == "wrong_direction"
    reply = expect_error(harness.send_message, "c", "e", job=outer_job_id)
    assert reply["reason"] == "not_job_owner"
    harness.start_task("b", "d", job=open_job(harness, "b"))
    assert "Send it to b" in expect_error(harness.send_message, "a", "d")["action"]
    assert harness.send_message("a", "d", kind="fyi")
    assert harness.send_message("operator", "d")
    harness.start_task("d", "e", job=open_job(harness, "d"))
    assert expect_error(open_job, harness, "e")["reason"] == "too_deep"
    reply = expect_error(jobs.close_job, harness, outer_job_id, "cancel", "b")
    assert reply["reason"] == "not_job_owner"
    harness.apply_events(jobs.close_job(harness, outer_job_id, "cancel", "a"))
    assert [event.job_id for event in harness.list_events(JobClosed)] == ["j3", "j2", "j1"]
    for route_id in ("r1", "r2", "r1.1", "r1.1.1"):
        assert harness.get_route_status(route_id) == "canceled"


def test_accepting_a_job_cancels_only_its_held_routes(harness):
    open_job(harness)
    harness.start_task("operator", "a", job="j1")
    harness.send_message("operator", "b", job="j1", after=["r1"])
    harness.apply_events(jobs.close_job(harness, "j1", "accept", "operator"))
    harness.end_turn("a", "done all the same")
    assert (harness.get_route_status("r1"), harness.get_route_status("r2")) == ("done", "canceled")
    assert expect_error(harness.send_message, "operator", "a", job="j1")["reason"] == "job_closed"


def test_a_transfer_moves_the_job_membership_to_the_new_owner(harness):
    open_job(harness, budget=1)
    harness.start_task("operator", "a", job="j1")
    harness.send_message("a", "b", return_="transfer")
    harness.run_turn("b", "done")
    assert list(jobs.load_job_view(harness, "j1")["members"]) == ["b"]
    assert format_outcome_counts(harness) == "1 of 1 settled"


def test_an_agent_keeps_its_newest_notes(harness):
    for number in range(61):
        harness.apply_events(notes.add_note(harness.team, AddNote(f"fact {number}"), "a"))
    assert notes.format_notes_for_prompt(harness, "a").split("\n")[3:] == [
        f"- fact {number}" for number in range(1, 61)
    ]
    assert not notes.format_notes_for_prompt(harness, "b")
    assert "600" in expect_error(notes.add_note, harness.team, AddNote("x" * 601), "a")["error"]
