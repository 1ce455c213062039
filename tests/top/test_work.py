"""Plans and schedules in the dashboard."""

import json

import pytest

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
async def test_a_plan_and_a_schedule_are_displayed_and_a_review_is_accepted(
    env, open_dashboard, size
):
    env.start_team({"a": {}})
    env.expect_success("schedule add", "Check the build", "--cron", "@daily")
    nodes = [
        {"id": "draft", "task": "do draft", "agent": "a", "review": True},
        {"id": "publish", "task": "do publish", "agent": "a", "after": ["draft"]},
    ]
    env.expect_success("plan run", "-", stdin=json.dumps({"nodes": nodes}).encode())
    async with open_dashboard(size) as driver:
        await driver.press_keys("7")
        await driver.wait_for_text(
            "0 of 2 settled", "◆", "publish", "Check the build", "j1 draft: Done"
        )
        await driver.press_keys("1", "a")
        await driver.wait_for_text("Accept draft?")
        await driver.press_keys("y")
        await driver.wait_until_dialog_closes()
        await driver.press_keys("7")
        await driver.wait_until_absent("publish  ")
    assert env.expect_success("plan show", "j1", "--wait")["status"] == "done"
