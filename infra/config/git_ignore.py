"""Keeps a team's profiles out of git."""

from contextlib import suppress
from pathlib import Path

# Profiles are found in any letter case.
_PROFILES_PATTERN = "/[Pp][Rr][Oo][Ff][Ii][Ll][Ee][Ss]/*.[Ee][Nn][Vv]"
PROFILES_RULE = f"# Profiles hold API keys.\n{_PROFILES_PATTERN}\n"


def ignore_profiles(team_directory: Path) -> None:
    """Add the rule to `team_directory`/.gitignore, unless that directory is read-only or missing.

    A new file also ignores itself, so that starting a team does not change `git status`.
    """
    path = team_directory / ".gitignore"
    with suppress(OSError):
        if not path.exists():
            path.write_text(f"{PROFILES_RULE}/.gitignore\n")
        elif _PROFILES_PATTERN.encode() not in path.read_bytes().splitlines():
            with path.open("a") as file:
                file.write(f"\n{PROFILES_RULE}")
