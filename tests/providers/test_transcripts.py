"""Parsing of each CLI's transcript records into turn results."""

from datetime import UTC, datetime, timedelta, timezone
from itertools import permutations

import pytest

from teamlog.domain.delivery.rendering import format_token
from teamlog.infra.providers import CLI_PROVIDERS
from teamlog.infra.providers.gemini.provider import parse_reset_time
from teamlog.infra.providers.turns import TurnTracker


def track_turns(cli, records):
    """Return a `TurnTracker` to which the events of `records` have been applied."""
    parser = CLI_PROVIDERS[cli].record_parser_class()
    tracker = TurnTracker()
    for record in records:
        for event in parser.parse_record(record):
            tracker.apply_event(event)
    return tracker


def create_prompt(text, turn_id="t1", **fields):
    prompt = {"type": "user", "promptSource": "typed", "promptId": turn_id}
    return prompt | {"message": {"content": text}} | fields


def create_response(text, stop_reason=None):
    content = [{"type": "text", "text": text}]
    return {"type": "assistant", "message": {"content": content, "stop_reason": stop_reason}}


def create_tool_result(**result):
    message = {"content": [{"type": "tool_result", "tool_use_id": "call"}]}
    return {"type": "user", "message": message, "toolUseResult": result}


def create_notification(task_id, status="<status>completed</status>"):
    text = f"<task-notification>\n<task-id>{task_id}</task-id>\n{status}<summary>x</summary>"
    return create_prompt(text, "t2", promptSource="system", origin={"kind": "task-notification"})


def create_codex_event(**payload):
    return {"type": "event_msg", "payload": {"turn_id": "t", **payload}}


PROMPT = create_prompt(format_token("m"))
TOOL_CALL = {"type": "assistant", "message": {"content": [{"type": "tool_use"}]}}
TURN_END = {"type": "system", "subtype": "turn_duration"}


@pytest.mark.parametrize("order", [*permutations(range(4))])
def test_claudes_records_give_the_answer_in_any_order(order):
    chain = [PROMPT, {"type": "attachment", "attachment": {}}, create_response("42"), TURN_END]
    records = [
        record | {"uuid": f"id{index}", "parentUuid": f"id{index - 1}"}
        for index, record in enumerate(chain)
    ]
    (turn_result,) = track_turns("claude", [records[index] for index in order]).turn_results
    assert (turn_result.opening_message_ids, turn_result.text) == (("m",), "42")


def test_text_before_a_tool_call_is_interim_unless_the_model_had_stopped():
    records = [PROMPT, create_response("Let me look."), TOOL_CALL]
    records += [create_response("RESULT: 42", "end_turn"), TOOL_CALL]
    records += [create_response("Lint is", "max_tokens"), create_response("clean."), TURN_END]
    assert track_turns("claude", records).turn_results[0].text == "RESULT: 42\nLint is\nclean."


@pytest.mark.parametrize(
    "result",
    [
        {"backgroundTaskId": "x"},
        {"status": "async_launched", "agentId": "x"},
        {"status": "async_launched", "taskId": "x"},
        {"taskId": "x", "timeoutMs": 0},
    ],
)
def test_each_kind_of_claudes_background_work_is_pending_until_its_last_notification(result):
    records = [PROMPT, create_tool_result(**result), TURN_END]
    records += [create_notification("x", status=""), TURN_END, create_notification("x"), TURN_END]
    turn_results = track_turns("claude", records).turn_results
    assert [turn_result.running_tasks for turn_result in turn_results] == [("x",), ("x",), ()]
    assert [(turn_result.turn_index, turn_result.trigger) for turn_result in turn_results][1:] == [
        (1, "cli"),
        (2, "cli"),
    ]


def test_a_turn_with_no_end_record_before_its_notification_had_that_task_pending():
    records = [PROMPT, create_tool_result(backgroundTaskId="x"), create_response("Started")]
    turn_results = track_turns(
        "claude", [*records, create_notification("x"), TURN_END]
    ).turn_results
    assert [turn_result.running_tasks for turn_result in turn_results] == [("x",), ()]


def test_a_stopped_task_and_a_to_do_item_are_not_pending():
    records = [PROMPT, create_tool_result(backgroundTaskId="x"), create_tool_result(taskId="7")]
    records += [create_tool_result(task_id="x", task_type="local_bash"), TURN_END]
    assert track_turns("claude", records).turn_results[0].running_tasks == ()


def test_a_scheduled_wakeup_and_claudes_own_agent_count_are_pending():
    records = [
        PROMPT,
        create_tool_result(scheduledFor=1),
        TURN_END | {"pendingBackgroundAgentCount": 1},
    ]
    records += [
        create_prompt("wake", "t2", promptSource="system", turnOrigin="scheduled"),
        TURN_END,
    ]
    turn_results = track_turns("claude", records).turn_results
    assert [turn_result.running_tasks for turn_result in turn_results] == [
        ("scheduled wakeup", "subagents"),
        (),
    ]


def test_a_notification_for_an_earlier_task_has_the_other_task_trigger():
    records = [PROMPT, TURN_END, create_notification("old"), TURN_END]
    turn_results = track_turns("claude", records).turn_results
    assert turn_results[1].trigger == "other_task"


def test_a_restored_and_resubmitted_prompt_starts_a_later_turn():
    records = [
        PROMPT,
        create_prompt(f"Changed {format_token('m')}", "t2"),
        create_response("42"),
        TURN_END,
    ]
    turn_results = track_turns("claude", records).turn_results
    assert [(turn_result.turn_index, turn_result.ending) for turn_result in turn_results] == [
        (0, "interrupted"),
        (1, "final"),
    ]


def test_a_codex_subagent_that_ends_during_the_last_response_is_still_pending():
    prompt = {"type": "UserMessage", "content": format_token("m")}
    activity = {"type": "SubAgentActivity", "agent_path": "/root/a", "agent_thread_id": "1"}
    started = create_codex_event(type="item_completed", item=activity | {"kind": "started"})
    completed = create_codex_event(type="item_completed", item=activity | {"kind": "completed"})
    output = {"type": "response_item", "payload": {"type": "function_call_output", "output": ""}}
    opening = [create_codex_event(type="item_completed", item=prompt), started]
    end = create_codex_event(type="task_complete")
    (unread,) = track_turns("codex", [*opening, output, completed, end]).turn_results
    (read,) = track_turns("codex", [*opening, completed, output, end]).turn_results
    assert (unread.running_tasks, read.running_tasks) == (("/root/a",), ())


@pytest.mark.parametrize(
    ("info", "kind"),
    [
        ("usage_limit_exceeded", "rate_limit"),
        ({"response_too_many_failed_attempts": {"http_status_code": 429}}, "rate_limit"),
        ({"http_connection_failed": {"http_status_code": 503}}, "transient"),
        ({"http_connection_failed": {"http_status_code": None}}, "transient"),
        ({"http_connection_failed": {"http_status_code": 401}}, "permanent"),
        ("context_window_exceeded", "permanent"),
    ],
)
def test_codexs_errors_are_classified(info, kind):
    record = create_codex_event(
        type="task_complete", error={"message": "x", "codex_error_info": info}
    )
    (end,) = CLI_PROVIDERS["codex"].record_parser_class().parse_record(record)
    assert end.error_kind == kind


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"errorType": "rate_limit", "statusCode": 429}, "rate_limit"),
        ({"errorType": "query", "statusCode": 503}, "transient"),
        ({"errorType": "query", "message": "Could not connect to local model"}, "transient"),
        ({"errorType": "query", "statusCode": 400}, "permanent"),
    ],
)
def test_copilots_errors_are_classified(fields, kind):
    record = {"type": "session.error", "data": {"message": "x", **fields}}
    (end,) = CLI_PROVIDERS["copilot"].record_parser_class().parse_record(record)
    assert end.error_kind == kind


@pytest.mark.parametrize(
    ("displayed_time", "expected"),
    [
        ("12:23 PM UTC", "2030-01-01T12:24:00+00:00"),
        ("11:59 AM UTC", "2030-01-01T12:00:00+00:00"),
        ("12:05 AM UTC", "2030-01-02T00:06:00+00:00"),
        ("6:00 PM GMT+5:30", "2030-01-01T12:31:00+00:00"),
        ("4:30\N{NARROW NO-BREAK SPACE}AM PST", "2030-01-01T12:31:00+00:00"),
        ("4:30 AM EST", None),
    ],
)
def test_geminis_reset_time_is_the_end_of_the_next_such_minute(displayed_time, expected):
    now = datetime(2030, 1, 1, 12, tzinfo=UTC).astimezone(timezone(timedelta(hours=-8), "PST"))
    reset_time = parse_reset_time(f"Access resets at {displayed_time}.", now)
    assert (reset_time and datetime.fromtimestamp(reset_time, UTC).isoformat()) == expected


def test_a_queued_prompt_that_replaces_claudes_request_joins_the_turn():
    queued = create_prompt(format_token("now"), "t2", promptSource="queued")
    tracker = track_turns("claude", [PROMPT, queued, create_response("42"), TURN_END])
    assert [
        (turn_result.opening_message_ids, turn_result.text) for turn_result in tracker.turn_results
    ] == [(("m",), "42")]
    assert tracker.joined_message_ids == {"now"}


def test_a_queued_prompt_after_a_complete_response_begins_a_task():
    queued = create_prompt(format_token("now"), "t2", promptSource="queued")
    records = [PROMPT, create_response("1", "end_turn"), queued, create_response("2"), TURN_END]
    turn_results = track_turns("claude", records).turn_results
    assert [
        (turn_result.opening_message_ids, turn_result.text) for turn_result in turn_results
    ] == [
        (("m",), "1"),
        (("now",), "2"),
    ]
