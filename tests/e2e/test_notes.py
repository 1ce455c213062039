"""Notes, and the advice that an agent receives as its context usage grows."""

import json

from teamlog.domain.commands.notes import AddNote
from teamlog.domain.notes import add_note, format_notes_for_prompt
from tests.environment import wait_until
from tests.in_memory_team import InMemoryTeam
from tests.scripts import build_rules, send_and_wait

BRIEF = "All that the next conversation has to know about the work so far."


def build_note_rule(text, **arguments):
    return {"calls": [{"tool": "note", "action": "add", "text": text, **arguments}]}


def test_notes_are_private_until_a_proposal_is_accepted_and_survive_a_handoff(env):
    env.start_team(
        {
            "a": build_rules(
                keep=build_note_rule("MINE"), share=build_note_rule("OURS", shared=True)
            ),
            "b": {},
        }
    )
    send_and_wait(env, "a", "keep")
    send_and_wait(env, "a", "share")
    agent_b_variables = {"TEAMLOG_TOKEN": env.get_agent_variables("b")["TEAMLOG_TOKEN"]}
    (proposal,) = env.expect_success("approvals")["reviews"]
    assert not env.expect_success("note list", "a", env=agent_b_variables)["notes"]
    failure = env.expect_failure("note accept", proposal["id"], env=agent_b_variables)
    assert failure["reason"] == "team_owner_mismatch"
    env.expect_success("note accept", proposal["id"])
    send_and_wait(env, "b", "hello")
    assert "A new shared note: OURS" in env.list_prompts("b")[0]
    assert "MINE" not in env.list_prompts("b")[0]
    env.expect_success("handoff", "a", "--brief", BRIEF)
    assert "The team's notes:\n- OURS\n\nYour own notes:\n- MINE" in env.list_prompts("a")[0]
    assert env.expect_success("note episodes", "a")["episodes"][0]["text"] == BRIEF
    env.expect_success("fork-agent", "a", "--as", "twin")
    inherited_notes = env.expect_success("note list", "twin")["notes"]
    assert [note["text"] for note in inherited_notes] == ["OURS", "MINE"]


def test_agent_is_advised_once_to_save_notes_and_once_to_hand_off(env):
    env.start_team({"a": build_rules(big={"tokens": 121_000}, more={"tokens": 20_000})})
    for text in ("big", "small", "more", "small", "small"):
        send_and_wait(env, "a", text)
        env.wait_until_idle()
    advice = [("note tool" in prompt, "call handoff" in prompt) for prompt in env.list_prompts("a")]
    assert advice == [(False, False), (True, False), (False, False), (True, True), (False, False)]
    env.expect_success("handoff", "a", "--brief", BRIEF)
    send_and_wait(env, "a", "big")
    wait_until(lambda: len(env.list_events("agent.advised")) == 3)


def test_note_over_the_limit_reports_the_evicted_note(env):
    env.start_team({"a": build_rules(keep={**build_note_rule("newest"), "reply": "{results}"})})
    replies = [env.send_command("note-add", text=f"fact {index}", agent="a") for index in range(60)]
    assert not any("warning" in reply for reply in replies)
    warning = env.run_cli("note", "add", "another", "--agent", "a").stderr
    assert 'was removed. Its text: "fact 0"' in warning
    result = json.loads(send_and_wait(env, "a", "keep")["outcome"]["body"])
    assert result["removed"] == replies[1]["id"]
    assert '"fact 1"' in result["warning"]
    assert f"the oldest, {replies[0]['id']}, was removed" in env.list_prompts("a")[0]
    notes = env.expect_success("note list", "a")["notes"]
    assert (len(notes), notes[0]["text"], notes[-1]["id"]) == (60, "fact 2", result["id"])


def test_prompt_reports_the_count_of_omitted_notes():
    memory_team = InMemoryTeam()
    for _ in range(25):
        memory_team.apply_events(add_note(memory_team.team, AddNote("\N{SNOWMAN}" * 600), "a"))
    assert "(3 older notes are omitted" in format_notes_for_prompt(memory_team, "a")
