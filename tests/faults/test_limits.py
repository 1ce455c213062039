"""A request within a limit succeeds. One over it stores nothing, and its error names the limit."""

import pytest

from tests.soak import limits


@pytest.mark.parametrize("limit", limits.FAST_LIMITS, ids=lambda limit: limit.name)
def test_a_limit_is_enforced_at_its_documented_size(env, limit):
    limits.start_team(env)
    send_valid_request = limit.prepare_request(env, limit.accepted_size)
    valid_reply = send_valid_request()
    assert valid_reply["ok"], valid_reply["error"]

    version = limits.wait_for_stable_version(env)
    send_oversized_request = limit.prepare_request(env, limit.rejected_size)
    oversized_reply = send_oversized_request()
    assert limit.is_named_in_error(oversized_reply), oversized_reply
    assert env.send_command("status")["version"] == version
