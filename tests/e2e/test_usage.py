"""Token usage, computed from the fake agent's transcripts."""

import json
import shutil
from datetime import date
from pathlib import Path

from tests.environment import wait_until
from tests.scripts import send_and_wait

TOKEN_SCRIPT = {"tokens": 1000, "reply": "four" * 10}  # Each turn adds 1,000 context tokens.


def test_tokens_are_counted_once_by_agent_route_and_day(env):
    env.start_team({"a": TOKEN_SCRIPT, "idle": {}})
    assert env.run_cli("usage").stdout == "No tokens were spent.\n"
    send_and_wait(env, "a", "one")
    send_and_wait(env, "a", "two")
    start_position = env.get_status()["version"]
    env.expect_success("fork-agent", "a", "--as", "b")
    send_and_wait(env, "b", "three")
    env.expect_success("restart")
    env.run_pane_command("a", "send-keys", "typed by the user", "Enter")

    def get_complete_usage():
        reply = env.expect_success("usage")
        return reply if reply["total"]["responses"] == 4 else None

    usage = wait_until(get_complete_usage)
    tokens = {
        group: {name: counts["tokens"] for name, counts in usage[group].items()}
        for group in ("agents", "routes")
    }
    assert tokens == {
        "agents": {"a": 4030, "b": 1010},
        "routes": {"r1": 1010, "r2": 2010, "r3": 1010, "none": 1010},
    }
    assert sum(day["output"] for day in usage["days"].values()) == 40
    assert date.fromisoformat(next(iter(usage["days"])))
    assert usage["agents"]["b"]["context_tokens"] == 1010
    assert usage["agents"]["b"]["context_window"] == 200_000
    assert env.expect_success("usage", "--since", str(start_position))["total"]["tokens"] == 2020
    assert "5,040" in env.run_cli("usage").stdout


def test_subagent_tokens_are_counted_and_malformed_lines_are_ignored(env):
    env.start_team({"a": TOKEN_SCRIPT})
    send_and_wait(env, "a", "one")
    transcript_path = Path(env.get_agent("a")["transcript"])
    (assistant_record,) = (
        record for record in env.read_transcript("a") if record["type"] == "assistant"
    )

    def format_record(name, **usage):
        return json.dumps({**assistant_record, "message": {"id": name, "usage": usage}}) + "\n"

    subagent_directory = transcript_path.with_suffix("") / "subagents"
    subagent_directory.mkdir(parents=True)
    cumulative_lines = [
        format_record("s", input_tokens=5, cache_read_input_tokens=90, output_tokens=count)
        for count in (1, 5)
    ]
    malformed_lines = [
        "[1]\n",
        "{\n",
        format_record("t", input_tokens="many", output_tokens=1),
        format_record("u"),
    ]
    (subagent_directory / "agent-1.jsonl").write_text(
        "".join([*cumulative_lines, *malformed_lines])
    )
    usage = env.expect_success("usage")
    assert usage["routes"] == {
        "r1": {"input": 1005, "cached": 90, "output": 15, "tokens": 1110, "responses": 2}
        | {"estimated_cost_usd": None, "unpriced_tokens": 1110}
    }
    assert usage["agents"]["a"]["context_tokens"] == 1010

    send_and_wait(env, "a", "two")
    env.expect_success("shutdown")
    shutil.rmtree(transcript_path.parent)
    usage = env.expect_success("usage")
    assert usage["missing_transcripts"] == [str(transcript_path)]
    assert usage["total"]["tokens"] == 1110 + 2010
    assert env.expect_success("replay")["agents"]["a"]["tokens"] == 1110 + 2010
