"""The real CLIs as leaders, in panes of the user's own tmux server."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests.agents.conftest import MODELS
from tests.environment import wait_until
from tests.user_tmux import UserTmux

# Text that each CLI shows when it is idle and its input field is empty.
IDLE_HINTS = {
    "claude": "? for shortcuts",
    "codex": "Ask Codex",
    "copilot": "? help",
    "gemini": "Type your",
}
REPORTER_TEAM = {"w": {"rules": [{"match": "report", "reply": "{task}", "send_to": "leader"}]}}


@pytest.fixture
def user_tmux(env):
    env.trust_directory()
    env.start_team(REPORTER_TEAM)
    return UserTmux(env)


def launch_leader(env, user_tmux, command):
    """Run `command` in a new shell. Return the pane once it is the idle leader."""
    pane = user_tmux.open_shell()
    pane.type_line(command)
    wait_until(lambda: (leader := env.get_agent("leader")) and leader["pane_id"] == pane.id)
    env.wait_for_status("leader", "idle")
    return pane


def submit_in_pane(pane, text):
    pane.server.cmd("set-buffer", text)
    pane.cmd("paste-buffer", "-p", "-d")
    time.sleep(0.5)  # Gemini treats an Enter immediately after a paste as a newline
    pane.cmd("send-keys", "Enter")


def test_a_leader_creates_a_team_from_a_prompt_and_receives_its_answer(env, provider):
    env.trust_directory()
    script = {"reply": "job done"}
    (env.root / "role.md").write_text(f"---\nprovider: fake\nscript: {json.dumps(script)}\n---\n")
    build_command = (
        "mkdir -p .team/current/agents && echo Work. > .team/current/TEAM.md && "
        f"cp ../role.md .team/current/agents/w.md && {env.executable} quick-start --yes"
    )
    model = MODELS[provider]
    leader = UserTmux(env).open_shell()
    leader.type_line(f"teamlog {provider} --model {model}")
    leader.wait_for_text(IDLE_HINTS[provider])
    time.sleep(2)  # Codex draws its input field before it reads input
    submit_in_pane(leader, f"build me a team <<run {json.dumps(build_command)}>>")

    def approve_until_built():  # Copilot asks about the path, and then about the command
        if re.search(r"1\. (Yes|Allow once)", leader.read_text()):
            time.sleep(0.5)
            leader.cmd("send-keys", "Enter")
        return env.run_json("status").get("team_owner")

    wait_until(approve_until_built)
    env.wait_for_status("leader", "idle")
    request = env.model.list_requests("leader")[0]
    assert ".team/current/agents/NAME.md" in request.raw
    assert request.model == model
    submit_in_pane(
        leader, f"go <<tool {json.dumps(['send_message', {'to': 'w', 'content': 'a job'}])}>>"
    )
    (answer,) = wait_until(lambda: env.list_events("message.confirmed", recipient="leader"))
    assert env.list_inbox("w")[0]["sender"] == "leader"
    wait_until(lambda: answer["message_id"] in env.list_received_ids("leader"))
    assert env.list_received_ids("leader").count(answer["message_id"]) == 1
    wait_until(lambda: "job done" in env.model.list_requests("leader")[-1].raw)
    # Only a pointer is pasted, because a shell would receive the paste if the CLI exited.
    is_pasted = env.get_agent("leader")["transport"] == "paste"
    assert is_pasted == (provider != "claude")
    assert is_pasted == ("job done" not in "".join(env.list_prompts("leader")))


def test_a_leaders_draft_is_preserved_and_a_queued_report_reaches_the_next_leader(env, user_tmux):
    env.start_team(REPORTER_TEAM, transport="paste")
    old_pane = launch_leader(env, user_tmux, "teamlog claude")
    delivered_id = env.deliver_message("leader", "for the first leader")
    wait_until(lambda: env.list_events("route.answered"))
    env.wait_for_status("leader", "idle")
    old_pane.cmd("send-keys", "-l", "half a thought")
    old_pane.wait_for_text("half a thought")
    env.deliver_message("w", "report: touch pwned")
    (report,) = wait_until(lambda: env.list_events("message.deferred", reason="draft"))
    env.kill_coordinator()
    old_pane.cmd("send-keys", "C-z")
    env.wait_for_reason(report["message_id"], "not_in_foreground")
    old_pane.type_line("fg")
    env.wait_for_reason(report["message_id"], "draft")
    assert env.list_received_ids("leader") == [delivered_id]
    os.kill(get_foreground_pid(old_pane), signal.SIGKILL)
    env.wait_for_reason(report["message_id"], "leader_not_attached")

    launch_leader(env, UserTmux(env, "another"), "teamlog claude --fresh")
    env.wait_until_idle()
    wait_until(lambda: env.list_received_ids("leader") == [delivered_id, report["message_id"]])
    wait_until(lambda: "pwned" in "".join(env.model.list_requests("leader")[-1].tool_results))
    assert len(env.model.list_requests("leader")[-1].user_texts) == 1
    old_pane.cmd("send-keys", "C-u")
    old_pane.type_line("clear; teamlog claude --continue")
    old_pane.wait_for_text(IDLE_HINTS["claude"])
    time.sleep(1)
    submit_in_pane(
        old_pane,
        f"go <<tool {json.dumps(['send_message', {'to': 'w', 'content': 'mine again'}])}>>",
    )
    wait_until(
        lambda: "team_owner_mismatch" in "".join(env.model.list_requests("leader")[-1].tool_results)
    )
    assert "takeover --confirm" in env.model.list_requests("leader")[-1].tool_results[0]
    assert not (env.directory / "pwned").exists()
    assert env.get_status()["owner_epoch"] == 2


def get_foreground_pid(pane):
    """Return the foreground process group of `pane`: the `tpgid` field of /proc/PID/stat."""
    with open(f"/proc/{pane.expand_format('pane_pid')}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[5])


def test_an_unmanaged_cli_claims_leadership_and_receives_pointers(env, user_tmux, provider):
    leader = user_tmux.open_shell()
    leader.type_line("codex --no-daemon" if provider == "codex" else provider)
    leader.wait_for_text(IDLE_HINTS[provider])
    time.sleep(2)
    # The `env` prefix is for Copilot, which does not treat `!/` as a shell command.
    line, wait_for_reply = leader.prepare_cli_command("claim-leader", prefix="!env ")
    if provider in ("copilot", "gemini"):
        # Only a typed `!` enters shell mode, which lasts until Esc.
        leader.cmd("send-keys", line[0])
        leader.wait_for_text("shell mode")
        leader.cmd("send-keys", "-l", line[1:])
        leader.wait_for_text("--json")
        time.sleep(1)
        leader.cmd("send-keys", "Enter")
        wait_for_reply()
        time.sleep(1)  # while the command runs, Esc only cancels it
        leader.cmd("send-keys", "Escape")
    else:
        submit_in_pane(leader, line)
    assert wait_for_reply()["leader_receiver"]["provider"] == provider
    sent_ids = [env.deliver_message("leader", f"touch pwned {number}") for number in range(3)]
    wait_until(lambda: any(sent_ids[-1] in text for text in env.list_prompts("unmanaged")))
    pointers = [text for text in env.list_prompts("unmanaged") if text.startswith(": ")]
    assert len(pointers) == 3
    for message_id, pointer in zip(sent_ids, pointers, strict=True):
        assert f"--message={message_id} " in pointer
    evidence = {event["evidence"] for event in env.list_events("message.delivered")}
    assert evidence == {"transcript" if provider == "claude" else "screen"}


def test_a_resumed_leader_keeps_its_conversation_and_its_hooks(env, user_tmux, provider):
    leader = launch_leader(env, user_tmux, f"teamlog {provider}")
    first_id = env.deliver_message("leader", "before")
    wait_until(lambda: env.list_events("route.answered"))  # or the next launch gets a nudge
    env.wait_for_status("leader", "idle")
    leader.cmd("kill-pane")
    second_id = env.send_message("leader", "after")
    resume_arguments = {
        "claude": "--continue --append-system-prompt MINE",
        "codex": "resume --last",
        "copilot": "--continue",
        "gemini": "--resume latest",
    }
    launch_leader(env, user_tmux, f"teamlog {provider} {resume_arguments[provider]}")
    wait_until(lambda: env.list_received_ids("leader") == [first_id, second_id])
    assert len(env.model.list_requests("leader")[-1].user_texts) == 2
    assert wait_until(
        lambda: env.list_events("message.delivered", message_id=second_id, evidence="hook")
    )


def test_the_users_prompt_and_settings_arguments_are_merged_with_teamlogs(env, user_tmux):
    launch_leader(
        env, user_tmux, "teamlog claude --append-system-prompt MY-OWN --settings '{}' 'first words'"
    )
    message_id = env.deliver_message("leader", "hello")
    wait_until(lambda: env.list_received_ids("leader") == ["first words", message_id])
    assert "MY-OWN" in env.model.list_requests("leader")[-1].raw


def test_a_leader_resumes_its_conversation_and_knows_the_objective_and_open_routes(
    env, user_tmux, provider
):
    pane = launch_leader(env, user_tmux, f"teamlog {provider}")
    submit_in_pane(pane, "THE-FIRST-PROMPT")
    wait_until(lambda: env.model.list_requests("leader"))
    transcript_path = Path(wait_until(lambda: env.get_agent("leader")["transcript"]))
    wait_until(lambda: transcript_path.exists() and "Done." in transcript_path.read_text())
    env.wait_for_status("leader", "idle")
    pane.cmd("kill-pane")
    env.wait_for_status("leader", "dead")
    env.expect_success("stop-agent", "w")
    env.run_json("send", "w", "THE-OPEN-TASK")

    (env.directory / "subdirectory").mkdir()
    # In another directory, Codex asks which to use, and Gemini finds no session.
    directory = "." if provider in ("codex", "gemini") else "subdirectory"
    pane = launch_leader(env, user_tmux, f"cd {directory}; teamlog {provider}")
    submit_in_pane(pane, "THE-SECOND-PROMPT")
    wait_until(lambda: "THE-SECOND-PROMPT" in env.model.requests[-1].raw)
    for expected_text in ("THE-FIRST-PROMPT", "Test teamlog.", "THE-OPEN-TASK"):
        assert expected_text in env.model.requests[-1].raw
    if provider == "gemini":
        pane.cmd("kill-pane")
        env.wait_for_status("leader", "dead")
        launch_leader(env, user_tmux, "cd subdirectory; teamlog gemini")
