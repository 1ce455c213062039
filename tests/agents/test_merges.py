"""Real CLIs, with their default permissions, take three tasks all the way to the target."""

from tests.environment import wait_until
from tests.repositories import (
    CHECK,
    assert_target_never_failed_the_check,
    create_repository,
    list_files,
)

# The first key that occurs in a prompt selects the command that the model runs.
COMMAND_BY_PROMPT = {
    "It conflicts": "git merge main; echo resolved >shared; git commit -am resolve",
    "is not done": "git mv BROKEN repaired && git commit -m repair",
    "task one": "echo one >shared && git commit -am one",
    "task two": "echo two >shared && git commit -am two",
    "task three": "touch BROKEN && git add BROKEN && git commit -m three",
}


def choose_response(request):
    if request.tool_results or not request.new_texts:
        return {}
    prompt = request.new_texts[-1]
    return {"run": next(command for key, command in COMMAND_BY_PROMPT.items() if key in prompt)}


def test_conflicting_and_broken_work_of_claude_and_codex_ends_up_checked_and_merged(env):
    create_repository(env)
    env.model.script = choose_response
    providers = {"one": "claude", "two": "codex", "three": "claude"}
    roles = {name: {"provider": provider} for name, provider in providers.items()}
    env.start_team(roles, worktree=True, check=CHECK)
    for name in providers:
        env.expect_success("send", name, f"task {name}")
    env.expect_success("merge", "r1")

    def approve_requests_until_merged():
        for approval in env.expect_success("approvals")["approvals"]:
            env.run_json("approve", approval["id"])
        return not env.get_status()["open_merges"]

    wait_until(approve_requests_until_merged, timeout_s=120)
    env.expect_success("merge", "r2", "r3")
    wait_until(approve_requests_until_merged, timeout_s=120)

    merges = env.expect_success("merges")["merges"]
    assert [merge["status"] for merge in merges] == ["landed"] * 3
    assert (list_files(env), (env.directory / "shared").read_text()) == (["repaired"], "resolved\n")
    assert_target_never_failed_the_check(env)
    for name, merge in zip(providers, merges, strict=True):
        commit = env.list_events("worktree.changed", route_id=merge["task"])[0]["commit"]
        origin = env.expect_success("why", commit)["origin"]
        assert (origin["agent"], origin["task"]["summary"]) == (name, f"task {name}")
        assert (origin["merge"]["id"], origin["merge"]["check"]["passed"]) == (merge["id"], True)
