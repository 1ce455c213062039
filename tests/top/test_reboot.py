import pytest

from tests.reboot import kill_all_processes
from tests.scripts import build_rules

pytestmark = pytest.mark.anyio


async def test_after_a_reboot_the_agents_are_dead_and_their_requests_are_gone(env, open_dashboard):
    env.start_team({"w": build_rules(risky={"then": "permission"})})
    env.deliver_message("w", "risky")
    async with open_dashboard() as driver:
        await driver.wait_for_text("approve  w")
        kill_all_processes(env)
        await driver.wait_for_text("team dead: teamlog restart", "1 dead")
        assert "approve  w" not in driver.read_text()
        await driver.press_keys("t", *"20270101", "enter")
        await driver.wait_for_text("The log ends at position")
