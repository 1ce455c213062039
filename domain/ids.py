"""Derivation and validation of ids.

An id that teamlog generates is a hash of what it identifies, so a decision that is repeated
produces the same id and is stored only once. The seeds are part of the stored format.
"""

import re
from hashlib import sha256

from teamlog.domain.errors import ValidationError
from teamlog.domain.limits import ID_PATTERN

_ID_REGEX = re.compile(ID_PATTERN)


def derive_message_id(seed: str) -> str:
    """Return the message id that is determined by `seed`."""
    return "msg_" + sha256(seed.encode()).hexdigest()[:16]


def derive_receipt_id(route_id: str, revision: int) -> str:
    """Return the message id of the receipt for one revision of a route's outcome."""
    return derive_message_id(f"receipt {route_id} {revision}")


def derive_successor_id(message_id: str) -> str:
    """Return the id of the message that replaces `message_id` when it is rerouted."""
    return derive_message_id(f"rerouted {message_id}")


def derive_handoff_message_id(handoff_id: str, step: str) -> str:
    """Return the id of the message that a handoff sends at `step`."""
    return derive_message_id(f"handoff {handoff_id} {step}")


def derive_result_id(route_id: str, revision: int) -> str:
    """Return the result id of one revision of a route's outcome."""
    return "res_" + derive_receipt_id(route_id, revision)[-12:]


def is_valid_id(value: object) -> bool:
    return isinstance(value, str) and _ID_REGEX.fullmatch(value) is not None


def check_id(value: str | None, label: str = "id") -> None:
    """Raise `ValidationError` unless `value` is None or a valid id. `label` names it there."""
    if value is not None and not is_valid_id(value):
        raise ValidationError(
            reason="bad_id",
            message=f"{value[:140]!r} is not a valid {label}.",
            action="Use 1 to 128 of A-Z, a-z, 0-9 and _ . : -",
        )
