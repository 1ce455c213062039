"""Finds the transcripts of a Codex session's subagents."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import orjson

_SESSION_ID_CHARACTERS = 36


def find_subagent_transcripts(
    transcript_path: str, is_candidate: Callable[[str], bool]
) -> list[str]:
    """Search the transcripts that were created after `transcript_path`.

    Each is `sessions/YEAR/MONTH/DAY/rollout-TIME-ID.jsonl`, and only its first record shows that it
    is a subagent's.
    """
    root_path = Path(transcript_path)
    session_id = root_path.stem[-_SESSION_ID_CHARACTERS:]
    paths = []
    for directory in _list_directories_from(root_path.parent):
        for path in map(str, directory.glob("rollout-*.jsonl")):
            if path > transcript_path and is_candidate(path) and _is_in_session(path, session_id):
                paths.append(path)
    return paths


def _list_directories_from(day_directory: Path) -> list[Path]:
    """Return `day_directory`, and the directories of all later days."""
    month_directory = day_directory.parent
    year_directory = month_directory.parent
    years = [path for path in year_directory.parent.glob("[0-9]*") if path >= year_directory]
    months = [path for year in years for path in year.glob("[0-9]*") if path >= month_directory]
    return [path for month in months for path in month.glob("[0-9]*") if path >= day_directory]


def _is_in_session(path: str, session_id: str) -> bool:
    try:
        return _read_root_session_id(path) == session_id
    except (OSError, ValueError, LookupError, TypeError):  # its first record can be incomplete
        return False


@lru_cache(1024)
def _read_root_session_id(path: str) -> object:
    with open(path, "rb") as file:
        return orjson.loads(file.readline())["payload"]["session_id"]
