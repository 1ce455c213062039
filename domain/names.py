"""Validation and lookup of agent names, which are unique in a team regardless of letter case."""

import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

from teamlog.domain.errors import ValidationError
from teamlog.domain.state.agents import COORDINATOR, LEADER, OPERATOR
from teamlog.domain.state.teams import Team

RESERVED_NAMES = (LEADER, OPERATOR, COORDINATOR)

_MAX_NAME_CHARACTERS = 32


def normalize_name(name: str) -> str:
    """Return the form in which names are compared: NFC-normalized and case-folded."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_name_character(character: str) -> bool:
    # Combining marks (category M) count as letters: many scripts cannot be written without them.
    return character in "_-" or unicodedata.category(character)[0] in "LMN"


def find_name_error(name: str) -> str | None:
    """Return why `name` is not a valid agent name, or None if it is valid."""
    has_valid_length = 1 <= len(name) <= _MAX_NAME_CHARACTERS
    if not (has_valid_length and all(map(_is_name_character, name))):
        return f"{name[:64]!r} is not 1 to {_MAX_NAME_CHARACTERS} letters, digits, _ or -"
    if normalize_name(name) in RESERVED_NAMES:
        return f"{name} is reserved"
    return None


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean X?" for the candidate closest to `name`, or "" if none is close."""
    matches = get_close_matches(name[:64], list(candidates), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def resolve_name(team: Team, name: str, extra_names: Iterable[str] = ()) -> str:
    """Return the canonical spelling of `name` among the team's members and `extra_names`.

    Raise `ValidationError` if none of them matches.
    """
    if name in team.agents and not team.agents[name].removed:
        return name
    known_names = [agent.id for agent in team.list_members()]
    known_names.extend(extra_names)
    normalized_name = normalize_name(name.strip())
    for candidate in known_names:
        if normalize_name(candidate) == normalized_name:
            return candidate
    raise ValidationError(
        reason="target_not_in_team",
        message=f"There is no agent named {name[:64]!r}.{format_suggestion(name, known_names)}",
        action=f"Use one of: {', '.join(known_names)}.",
        to=name,
        agents=known_names,
    )
