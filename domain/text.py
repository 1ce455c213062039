"""Parses the markers in a turn's final text, and shortens text for quoting."""

import re

from teamlog.domain import limits

# Matches a code block, or a marker outside one. Models often make a marker bold, and a marker in
# a code block is only an example. Fences follow CommonMark: a block is ended only by a bare fence
# that is no shorter than the opening one.
_MARKER_REGEX = re.compile(
    r"^ {0,3}(?P<fence>`{3,}+(?![^\n]*`)|~{3,}+).*?(?:^ {0,3}(?P=fence)[`~]*+[ \t\r]*+$|\Z)"
    r"|^(?P<bold>\*\*)?(?P<marker>RESULT|NEED|ARTIFACT)(?:\*\*)?:(?(bold)(?:\*\*)?)[ \t]*",
    re.MULTILINE | re.DOTALL,
)
_MARKER_REPLACEMENTS = {"RESULT": "", "NEED": "", "ARTIFACT": "Artifact: "}
_MAX_SUMMARY_CHARACTERS = 60
_MAX_LINE_CHARACTERS = 4096


def find_markers(text: str) -> set[str]:
    """Return the markers that occur in `text`: any of RESULT, NEED and ARTIFACT."""
    return {match["marker"] for match in _MARKER_REGEX.finditer(text) if match["marker"]}


def list_marker_values(text: str, marker: str) -> list[str]:
    """Return the first non-empty line after each occurrence of `marker` in `text`.

    The value may be on a later line than its marker. An occurrence with no value is omitted.
    """
    values = []
    for match in _MARKER_REGEX.finditer(text):
        if match["marker"] != marker:
            continue
        following_text = text[match.end() : match.end() + _MAX_LINE_CHARACTERS]
        line = following_text.strip().partition("\n")[0].strip()
        if line and not find_markers(line):
            values.append(line)
    return values


def is_quiet(text: str) -> bool:
    """Return whether `text` is the word QUIET, ignoring markers, case and punctuation."""
    return strip_markers(text).strip(" .*`").upper() == "QUIET"


def _replace_marker(match: re.Match[str]) -> str:
    return _MARKER_REPLACEMENTS.get(match["marker"], match[0])


def strip_markers(text: str) -> str:
    """Return `text` without its markers. An artifact's path keeps the label "Artifact: "."""
    return _MARKER_REGEX.sub(_replace_marker, text).strip()


def truncate_text(text: str, max_characters: int = limits.MAX_FINAL_TEXT_CHARACTERS) -> str:
    """Return the first `max_characters` of `text`, followed by a count of any that were removed."""
    excess_count = len(text) - max_characters
    if excess_count <= 0:
        return text
    return f"{text[:max_characters]}\n[cut: {excess_count:,} more characters]"


def get_text_tail(text: str) -> str:
    """Return the last `MAX_NOTE_CHARACTERS` characters of `text`."""
    return text[-limits.MAX_NOTE_CHARACTERS :]


def summarize_text(text: str) -> str:
    """Return the beginning of `text` as one line of at most 60 characters."""
    line = " ".join(text.strip()[: _MAX_SUMMARY_CHARACTERS * 4].split())
    if len(line) <= _MAX_SUMMARY_CHARACTERS:
        return line
    return line[: _MAX_SUMMARY_CHARACTERS - 1] + "…"
