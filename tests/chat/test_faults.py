"""Under failures, a message reaches its agent once, and the answer reaches the user once."""

import random
import re
import time

import pytest

from tests.environment import wait_until
from tests.scripts import FOREVER_MS, build_rules

LONG_REPLY = "\n".join(f"line {number} of the answer" for number in range(350))


def wait_for_pending_posts(env):
    """Wait for posts that need the operator's decision, and return them."""
    return wait_until(lambda: env.expect_success("approvals")["posts"])


def restart_coordinator(env, server):
    """Kill the coordinator, so that `server.is_connected` can only refer to its successor."""
    server.accepts_logins = False
    env.kill_coordinator()
    server.drop_connections()
    server.accepts_logins = True


def test_a_kill_before_and_after_each_commit_repeats_nothing(env, chat_user):
    """Each kill happens in a state that the coordinator cannot leave until the test allows it."""
    server = chat_user.server
    chat_user.start({"w": build_rules(occupy={"turn_ms": FOREVER_MS})})
    # Unlike a typed prompt, a message is an open turn for each later coordinator too.
    first_message = env.expect_success("send", "w", "occupy", "--kind", "fyi")
    env.wait_for_status("w", "busy")
    chat_user.send_message(".w hello", key="again")
    wait_until(lambda: env.list_events("chat.heard"))
    restart_coordinator(env, server)

    chat_user.wait_until_connected()
    chat_user.send_message(".w hello", key="again")
    chat_user.send_message("/status")
    chat_user.wait_for_message("w: busy")
    wait_until(lambda: not chat_user.get_status()["outbox"])
    server.accepts_logins = False
    server.drop_connections()
    wait_until(chat_user.get_connection_error)
    server.send_failures += ["suspend"] * 2
    env.run_pane_command("w", "send-keys", "Escape")
    wait_until(lambda: env.list_events("route.answered"))
    assert [post["status"] for post in chat_user.get_status()["outbox"]] == ["waiting"]
    restart_coordinator(env, server)

    for count in (1, 2):
        wait_until(lambda count=count: len(env.list_events("chat.unsent")) == count)
        restart_coordinator(env, server)

    wait_until(lambda: not chat_user.get_status()["outbox"])
    restart_coordinator(env, server)

    chat_user.wait_until_connected()
    chat_user.send_message("/status")
    chat_user.wait_for_message("w: idle")
    assert [event["status"] for event in env.list_events("chat.unsent")] == ["waiting"] * 2
    assert env.list_received_ids("w") == [
        first_message["message_id"],
        env.list_events("chat.heard")[0]["message_id"],
    ]
    assert len(chat_user.find_messages("Done: hello")) == 1


@pytest.mark.parametrize("failure", ["hang_before", "hang_after", "drop_before", "drop_after"])
def test_an_interrupted_send_is_uncertain_and_blocks_only_its_own_later_parts(
    env, chat_user, failure
):
    chat_user.start({"w": build_rules(long={"reply": LONG_REPLY})})
    chat_user.server.send_failures += [None, failure]
    chat_user.send_message(".w long")
    wait_until(lambda: chat_user.bot_messages and not chat_user.server.send_failures)
    if failure.startswith("hang"):
        env.kill_coordinator()
    assert "part 2 of 3" in wait_for_pending_posts(env)[0]["detail"]
    chat_user.wait_for_message("Part 2 of 3 of a message may not have reached you")
    chat_user.send_message(".w other")
    chat_user.wait_for_message("Done: other")
    has_arrived = failure.endswith("after")
    assert len(chat_user.find_messages("w · r1 (")) == (2 if has_arrived else 1)
    chat_user.send_message("/skip" if has_arrived else "/resend")
    chat_user.wait_for_message("(3/3)")
    parts = [message.text.split("\n", 1)[1] for message in chat_user.find_messages("w · r1 (")]
    assert "\n".join(parts) == LONG_REPLY


def test_a_permanent_rejection_waits_for_the_operator(env, chat_user):
    chat_user.start({"w": {}})
    chat_user.server.send_failures.append("forbid")
    chat_user.send_message(".w hello")
    (post,) = wait_for_pending_posts(env)
    assert post["status"] == "failed" and not chat_user.bot_messages
    env.expect_success("release", post["id"], "--resend")
    chat_user.wait_for_message("Done: hello")


def test_a_dropped_connection_is_reopened_every_time(env, chat_user):
    chat_user.start({"w": {"turn_ms": 300}})
    for number in range(3):
        chat_user.send_message(f".w task {number}")
        wait_until(lambda number=number: len(env.list_received_ids("w")) > number)
        chat_user.server.drop_connections()
        chat_user.wait_for_message(f"Done: task {number}")
        chat_user.wait_until_idle()
    assert len(chat_user.bot_messages) == len(env.list_received_ids("w")) == 3


def test_a_hanging_service_does_not_block_pane_delivery(env, chat_user):
    chat_user.start({"w": {}})
    chat_user.server.send_failures.append("hang_before")
    chat_user.send_message(".w hello")
    wait_until(lambda: not chat_user.server.send_failures)
    for number in range(3):
        env.deliver_message("w", f"meanwhile {number}")
    assert [post["status"] for post in chat_user.get_status()["outbox"]] == ["sending"]


@pytest.mark.parametrize("chat_user", ["telegram"], indirect=True)
def test_under_random_kills_each_answer_is_shown_once_or_marked_uncertain(env, chat_user):
    chat_user.start({"w": {"turn_ms": 50}})
    rng = random.Random(1)
    task_count = 12
    for number in range(task_count):
        chat_user.send_message(f".w task {number}.")
        time.sleep(rng.uniform(0, 1.5) ** 2 / 2)
        env.kill_coordinator()
    wait_until(lambda: len(env.list_events("route.answered")) == task_count)
    wait_until(
        lambda: all(post["status"] == "uncertain" for post in chat_user.get_status()["outbox"]), 60
    )
    task_numbers = [re.search(r"task (\d+)", prompt)[1] for prompt in env.list_prompts("w")]
    assert task_numbers == [str(number) for number in range(task_count)]
    uncertain_ids = {post["id"] for post in chat_user.get_status()["outbox"]}
    for number, receipt in enumerate(env.list_events("message.accepted", kind="receipt")):
        shown_count = len(chat_user.find_messages(f"task {number}."))
        assert shown_count == 1 or (shown_count == 0 and receipt["message_id"] in uncertain_ids)
