"""The git state of the agents in the dashboard, and its key that merges."""

import pytest

from tests.repositories import commit_file, get_worktree_path, list_files, start_team_in_repository

pytestmark = pytest.mark.anyio


async def test_a_conflict_is_shown_and_a_branch_is_merged(env, open_dashboard):
    start_team_in_repository(env, {"a": {}, "b": {}})
    commit_file(env, "added", cwd=get_worktree_path(env, "a"))
    for name in "ab":
        commit_file(env, "shared", name, cwd=get_worktree_path(env, name))
    async with open_dashboard((200, 48)) as driver:
        await driver.wait_for_text("▸a", "2 ahead, conflicts with b", "1 ahead, conflicts with a")
        await driver.press_keys("m")
        await driver.wait_for_text("Merge the work of a?")
        await driver.press_keys("y")
        await driver.wait_for_text("conflicts with main")
    env.expect_success("wait", "r1")
    assert list_files(env) == ["added"]
