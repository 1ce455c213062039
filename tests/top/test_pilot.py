"""The dashboard of a real team of fake agents, driven by Textual's pilot."""

import json

import pytest

from teamlog.tools.top.data_source import DataSource
from tests.chat.chat_user import ChatUser
from tests.chat.servers import SERVERS
from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules, build_task_call

pytestmark = pytest.mark.anyio

PERMISSION_SCRIPT = build_rules(risky={"then": "permission"})
BUSY_SCRIPT = {"turn_ms": FOREVER_MS}


def request_approval(env, agent, text="risky"):
    """Make `agent` request a permission, and return the request's id."""
    env.send_command("send", to=agent, content=text)
    return wait_until(lambda: env.expect_success("approvals", agent)["approvals"])[0]["id"]


def list_decisions(env):
    return [(event["agent_id"], event["choice"]) for event in env.list_events("approval.decided")]


def append_events(env, count, prefix):
    events = [{"event": "x.mark", "n": f"{prefix}{index}"} for index in range(count)]
    path = env.root / "events.jsonl"
    path.write_text("\n".join(json.dumps(event) for event in events))
    assert env.send_command("append", path=str(path))["ok"]


async def test_it_shows_agents_routes_messages_events_and_the_pane_as_they_change(
    env, open_dashboard
):
    boss_script = build_rules(
        plan={"calls": [build_task_call("w", "dig the hole")], "tokens": 100_000}
    )
    env.start_team({"boss": boss_script, "w": BUSY_SCRIPT})
    async with open_dashboard() as driver:
        await driver.wait_for_text("Nothing needs you.", "○ 2 idle", "fake agent boss")
        env.send_command("send", to="boss", content="plan it")
        await driver.wait_for_text("└ r1.1", "● 1 busy", "50%", "100.0k")
        assert "r1.1 dig the hole" in driver.find_line("● busy")
        env.send_command("send", to="w", content="and fill it")
        await driver.wait_for_text("w is in a turn  and fill it", "send.deferred_busy")
        await driver.press_keys("home")
        await driver.wait_for_text("fake agent w")


async def test_every_panel_can_be_reached_at_80_by_24(env, open_dashboard):
    env.start_team({"w": BUSY_SCRIPT, "asker": PERMISSION_SCRIPT})
    env.deliver_message("w", "first job")
    env.send_message("w", "second job")
    request_approval(env, "asker")
    async with open_dashboard((80, 24)) as driver:
        await driver.wait_for_text("▸approve  asker", "▲ blocked", "● busy", "approval.requested")
        for keys, text in (("3", "▸r1  operator → w"), ("4", "w is in a turn  second job")):
            await driver.press_keys(*keys)
            await driver.wait_for_text(text, "approve  asker")
        await driver.press_keys("6")
        await driver.wait_for_text("fake agent w")
        await driver.press_keys("z")
        await driver.wait_until_absent("Agents")


async def test_a_multiline_message_is_sent_and_an_error_keeps_the_text(env, open_dashboard):
    env.start_team({"w": {}, "gone": {}})
    async with open_dashboard() as driver:
        await driver.wait_for_text("▸gone")
        await driver.press_keys("s", *"quit")
        env.expect_success("remove-agent", "gone", "--force")
        await driver.press_keys("enter")
        await driver.wait_until(lambda: driver.app.screen.query_one(".error").display)
        assert driver.app.screen.query_one("TextArea").text == "quit"
        await driver.press_keys("escape", "down", "s", *"a", "ctrl+j", *"b", "enter")
        await driver.wait_until_dialog_closes()
    assert [message["content"] for message in env.list_inbox("w")] == ["a\nb"]


async def test_a_request_is_allowed_only_once_all_of_it_has_been_shown(env, open_dashboard):
    env.start_team({"w": PERMISSION_SCRIPT})
    request_approval(env, "w", "risky\n" + "harmless\n" * 20 + "last line")
    async with open_dashboard((80, 24)) as driver:
        await driver.press_keys("a", "y")
        await driver.wait_for_text("Read to the end first")
        assert "last line" not in driver.read_text() and not list_decisions(env)
        await driver.press_keys("pagedown")
        await driver.wait_for_text("last line")
        await driver.press_keys("y")
        await driver.wait_until_dialog_closes()
    assert list_decisions(env) == [("w", "allow")]


async def test_a_working_agent_is_interrupted_with_a_correction(env, open_dashboard):
    env.start_team({"w": build_rules(long={"turn_ms": FOREVER_MS}, trie={"reply": "Corrected."})})
    env.deliver_message("w", "long job")
    async with open_dashboard() as driver:
        await driver.wait_for_text("▸w", "interrupt")
        await driver.press_keys("i", *"trie", "enter")
        await driver.wait_until_dialog_closes()
    assert env.expect_success("wait", "r1")["results"][0]["body"] == "Corrected."


async def test_a_denial_includes_its_reason(env, open_dashboard):
    env.start_team({"w": PERMISSION_SCRIPT})
    request_approval(env, "w")
    async with open_dashboard() as driver:
        await driver.press_keys("d", *"later", "enter")
        await driver.wait_until_dialog_closes()
    assert "later" in env.expect_success("wait", "r1")["results"][0]["body"]
    assert list_decisions(env) == [("w", "deny")]


async def test_the_selection_is_cleared_when_its_request_is_removed(env, open_dashboard):
    env.start_team({"one": PERMISSION_SCRIPT, "two": PERMISSION_SCRIPT})
    first_id = request_approval(env, "one")
    request_approval(env, "two")
    async with open_dashboard() as driver:
        await driver.wait_for_text("▸approve  one")
        env.expect_success("deny", first_id)
        await driver.wait_until_absent("approve  one")
        await driver.press_keys("a", "y")
        await driver.wait_for_text("Nothing is selected.")
    assert list_decisions(env) == [("one", "deny")]


async def test_the_selection_follows_its_request_when_the_rows_shift(env, open_dashboard):
    env.start_team({"one": PERMISSION_SCRIPT, "two": PERMISSION_SCRIPT, "three": PERMISSION_SCRIPT})
    first_id = request_approval(env, "one")
    request_approval(env, "two")
    request_approval(env, "three")
    async with open_dashboard() as driver:
        await driver.press_keys("down")
        env.expect_success("deny", first_id)
        await driver.wait_until_absent("approve  one")
        await driver.press_keys("a", "y")
        await driver.wait_until_dialog_closes()
    assert list_decisions(env) == [("one", "deny"), ("two", "allow")]


async def test_an_open_dialog_cannot_allow_the_same_agents_next_request(env, open_dashboard):
    env.start_team({"w": PERMISSION_SCRIPT})
    first_id = request_approval(env, "w", "risky but small")
    async with open_dashboard() as driver:
        await driver.press_keys("a")
        env.expect_success("deny", first_id)
        request_approval(env, "w", "risky and large")
        await driver.press_keys("y")
        await driver.wait_for_text("was denied already")
    assert list_decisions(env) == [("w", "deny")]


async def test_both_kinds_of_question_are_answered(env, open_dashboard):
    question_rule = {"calls": [{"tool": "request_human", "question": "Which colour?"}]}
    env.start_team(
        {"a": build_rules(paint=question_rule), "n": build_rules(size={"reply": "NEED: How big?"})}
    )
    env.send_command("send", to="a", content="paint it")
    async with open_dashboard() as driver:
        await driver.wait_until(lambda: "Which colour?" in driver.find_line(" ask  "))
        await driver.press_keys("1", "s", *"teal", "enter")
        await driver.wait_for_text("Nothing needs you.")
        env.send_command("send", to="n", content="size it")
        await driver.wait_until(lambda: "How big?" in driver.find_line(" need  "))
        await driver.press_keys("1", "s", *"huge", "enter")
        await driver.wait_until_dialog_closes()
    wait_until(lambda: any("teal" in prompt for prompt in env.list_prompts("a")))
    assert env.expect_success("wait", "r2")["results"][0]["body"] == "Done: huge"


async def test_a_queued_message_and_a_route_are_canceled(env, open_dashboard):
    env.start_team({"w": BUSY_SCRIPT})
    env.deliver_message("w", "first job")
    queued_id = env.send_message("w", "second job")
    async with open_dashboard() as driver:
        await driver.press_keys("4", "c", "y")
        await driver.wait_for_text("No mail waits.")
        await driver.press_keys("3", "c", "escape", "c", "y")
        await driver.wait_until_dialog_closes()
    assert env.expect_success("why", queued_id)["status"] == "canceled"
    assert env.expect_success("why", "r1")["status"] == "canceled"


async def test_an_uncertain_message_comes_first_and_is_explained_and_released(env, open_dashboard):
    env.start_team({"w": build_rules(lost={"then": "swallow"})})
    message_id = env.send_message("w", "lost text")
    async with open_dashboard() as driver:
        await driver.wait_for_text("uncertain  w")
        await driver.press_keys("1", "w")
        await driver.wait_for_text(f"Message {message_id}: uncertain", "now:  it was pasted")
        await driver.press_keys("escape", "r", "x")
        await driver.wait_for_text("Nothing needs you.")
    assert env.expect_success("why", message_id)["status"] == "canceled"


async def test_the_history_view_shows_earlier_states_and_is_read_only(env, open_dashboard):
    env.start_team({"w": PERMISSION_SCRIPT})
    earlier_version = env.get_status()["version"]
    request_approval(env, "w")
    append_events(env, 1, "later")
    async with open_dashboard() as driver:
        await driver.press_keys("left_square_bracket")
        await driver.wait_for_text("HISTORY", "▸approve", "The log keeps no screens.")
        await driver.press_keys("a", "y", "d", "enter")
        assert not driver.is_dialog_open and not list_decisions(env)
        await driver.press_keys("t", *str(earlier_version), "enter")
        await driver.wait_for_text(f"HISTORY {earlier_version} of", "Nothing needs you.", "○ idle")
        await driver.press_keys("escape")
        await driver.wait_for_text("live ·", "approve  w")
        await driver.press_keys("5", "end", "enter")
        await driver.wait_for_text("HISTORY 1 of")
        await driver.press_keys("t", *"never", "enter")
        await driver.wait_for_text("is not a position or a time")


async def test_markup_and_escape_sequences_in_agent_text_are_not_interpreted(env, open_dashboard):
    env.start_team(
        {"w": build_rules(job={"reply": "NEED: [b]x[/i] [@click=app.quit]y"}), "s": BUSY_SCRIPT}
    )
    env.send_command("send", to="w", content="job", until="answered")
    env.deliver_message("s", "first")
    env.send_message("s", "\x1b[31mred\x1b]0;title\x07 [/]")
    async with open_dashboard() as driver:
        await driver.wait_for_text("[b]x[/i] [@click=app.quit]y", "␛[31mred␛]0;title␇ [/]")
        for keys, text in (("s", "[b]x[/i]"), ("w", "[b]x[/i]"), ("4c", "␛[31mred")):
            await driver.press_keys(*keys)
            await driver.wait_until(
                lambda text=text: text in driver.read_text() and driver.is_dialog_open
            )
            assert "\x1b" not in driver.read_text()
            await driver.press_keys("escape")


async def test_a_click_selects_its_row(env, open_dashboard):
    env.start_team({"a": {}, "b": {}})
    async with open_dashboard() as driver:
        await driver.press_keys("5")
        await driver.pilot.click("#agents", offset=(5, 3))
        await driver.wait_for_text("▸b", "fake agent b", "s send")


async def test_it_follows_a_team_through_a_shutdown_and_starts_no_coordinator(env, open_dashboard):
    env.start_team({"w": {}})
    async with open_dashboard() as driver:
        env.expect_success("shutdown")
        await driver.wait_for_text("team stopped", "■ stopped")
        await driver.wait_until(
            lambda: (
                not env.list_coordinator_pids()
                and not driver.app.dashboard.refresher.has_coordinator
            )
        )
        env.expect_success("restart", "--allow-fresh")
        await driver.wait_for_text("live ·", "○ idle")


def test_a_long_queue_does_not_hide_another_agents_messages_or_routes(env):
    env.start_team({"a": BUSY_SCRIPT, "b": BUSY_SCRIPT})
    for name in ["a"] * 150 + ["b"] * 2:
        env.send_command("send", to=name, content="job")
    env.wait_for_status("b", "busy")
    sections = DataSource(env.workspace, None).read_view(None, {}).sections
    assert sections["routes"].count_label == "52 of 152"
    for name in ("routes", "waiting"):
        assert len(sections[name].rows) < 60 and sections[name].rows[-1].agent_id == "b"


def test_a_reader_bounds_its_in_memory_index_as_the_log_grows(env):
    env.start_team({"w": {}})
    data_source = DataSource(env.workspace, None)
    for batch in range(4):
        append_events(env, 12_000, f"b{batch}_")
        newest_row = data_source.read_view(None, {}).sections["timeline"].rows[0]
        assert newest_row.cells[-1].text.startswith(f"n=b{batch}_11999")
    assert data_source._stream.team.version - data_source._stream.index.saved_version < 24_000


async def test_a_failed_chat_post_is_resent(env, open_dashboard):
    with SERVERS["telegram"]() as server:
        chat_user = ChatUser(env, "telegram", server)
        chat_user.start({"w": {}})
        server.send_failures.append("forbid")
        chat_user.send_message(".w hello")
        async with open_dashboard() as driver:
            await driver.wait_for_text("failed  telegram:7")
            await driver.press_keys("1", "r", "y")
            await driver.wait_for_text("Nothing needs you.")
        assert chat_user.wait_for_message("Done: hello") and len(chat_user.bot_messages) == 1
