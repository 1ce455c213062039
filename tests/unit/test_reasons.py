"""The CLI's copy of the reason codes that need no action matches the domain's table."""

from teamlog.domain.messages.reasons import REASONS
from teamlog.tools.formatting.messages import _REASONS_WITHOUT_ACTION


def test_reasons_without_action_are_the_codes_whose_action_is_teamlog_status():
    status_codes = {
        code for code, (_, action) in REASONS.items() if action.startswith("teamlog status")
    }
    assert status_codes == _REASONS_WITHOUT_ACTION
