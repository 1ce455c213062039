"""Fuzz the screen parsers with recorded screens, mutated as input, redraws or replies would."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamlog.infra.providers import CLI_PROVIDERS, screens
from teamlog.infra.tmux.panes import Capture
from tests.fuzz.strategies import generate_text
from tests.providers.test_providers import RECORDINGS

SCREEN_TOKENS = [
    "────",
    "❯\xa0",
    "❯ ",
    "› ",
    " > ",
    "│",
    "╰",
    "● 1. ",
    "Yes",
    "esc",
    "enter",
    "  ",
    "x",
]
SCREEN_TOKENS += [
    "\x1b[2m",
    "\x1b[0m",
    "\x1b[38;5;2m",
    "\x1b]8;;",
    "\x1b\\",
    "\x07",
    "\x0e",
    "\x1b",
]
LINES = generate_text(SCREEN_TOKENS, max_size=6).map(lambda line: line.replace("\n", ""))
VISIBLE_CHARACTERS = st.characters(categories=["L", "N", "P", "S"])
DRAFTS = generate_text(["────", "❯", "›", ">", "esc", " ", "Type your message"], max_size=4).filter(
    lambda text: text.strip() and text.isprintable()
)

parametrize_cli = pytest.mark.parametrize("cli", CLI_PROVIDERS)


def sample_captures(cli, *names):
    """Return a strategy for the screens of `cli` that have these `names`, or for all of them."""
    recordings = [json.loads(path.read_text()) for path in sorted(RECORDINGS.glob(f"{cli}*.json"))]
    return st.sampled_from(
        [Capture(*recording[name]) for recording in recordings for name in names or recording]
    )


def replace_lines(capture, start_row, end_row, lines):
    return replace(capture, lines=[*capture.lines[:start_row], *lines, *capture.lines[end_row:]])


def has_empty_input_field(cli, capture):
    screen = CLI_PROVIDERS[cli].read_screen(capture)
    return screen.kind == "box" and screen.draft is None


@parametrize_cli
@given(data=st.data())
def test_any_screen_is_parsed(cli, data):
    capture = data.draw(sample_captures(cli))
    rows = st.integers(0, len(capture.lines) - 1)
    if data.draw(st.booleans()):  # a partly redrawn screen
        start_row = data.draw(rows)
        capture = replace_lines(
            capture, start_row, len(capture.lines), [""] * len(capture.lines[start_row:])
        )
    for row, line in data.draw(st.dictionaries(rows, LINES, max_size=5)).items():
        capture = replace_lines(capture, row, row + 1, [line])
    if data.draw(st.booleans()):
        capture = replace(capture, cursor_x=data.draw(st.integers(0, 4)), cursor_y=data.draw(rows))
    assert screens.strip_escape_sequences(capture.lines).count("\n") == len(capture.lines) - 1
    screen = CLI_PROVIDERS[cli].read_screen(capture)
    assert screen.kind == "box" or not (screen.draft or screen.busy)
    assert not CLI_PROVIDERS[cli].is_text_in_input_field(screen, "what no screen shows")


@parametrize_cli
@given(data=st.data(), draft=DRAFTS | VISIBLE_CHARACTERS, is_on_next_row=st.booleans())
def test_a_draft_is_never_parsed_as_empty_at_any_cursor_position(cli, data, draft, is_on_next_row):
    capture = data.draw(sample_captures(cli, "draft_at_home"))
    row = capture.cursor_y
    prompt = capture.lines[row].rpartition("x")[0]
    lines = [prompt, " " * capture.cursor_x + draft] if is_on_next_row else [prompt + draft]
    capture = replace_lines(capture, row, row + 1, lines)
    cursor_x = capture.cursor_x + data.draw(st.integers(0, len(draft)))
    cursor_y = row + data.draw(st.integers(0, len(lines) - 1))
    screen = CLI_PROVIDERS[cli].read_screen(replace(capture, cursor_x=cursor_x, cursor_y=cursor_y))
    assert screen.kind != "box" or screen.draft is not None


@parametrize_cli
@given(data=st.data(), name=st.sampled_from(["permission", "trust", "short_paste", "long_paste"]))
def test_an_empty_input_field_in_the_scrollback_is_ignored(cli, data, name):
    idle_capture = data.draw(sample_captures(cli, "idle"))
    capture = data.draw(sample_captures(cli, name))
    scrollback = [
        *idle_capture.lines[: idle_capture.cursor_y + data.draw(st.integers(1, 4))],
        data.draw(LINES),
        "",
    ]
    capture = replace_lines(capture, 0, 0, scrollback)
    assert not has_empty_input_field(
        cli, replace(capture, cursor_y=capture.cursor_y + len(scrollback))
    )


@parametrize_cli
@given(data=st.data())
def test_a_dialog_with_missing_rows_is_not_an_empty_input_field(cli, data):
    capture = data.draw(sample_captures(cli, "permission", "trust"))
    for row in data.draw(st.sets(st.integers(0, len(capture.lines) - 1))):
        capture = replace_lines(capture, row, row + 1, [""])
    assert not has_empty_input_field(cli, capture)


@parametrize_cli
@given(data=st.data())
def test_a_trust_dialog_above_a_permission_dialog_is_ignored(cli, data):
    trust_capture = data.draw(sample_captures(cli, "trust"))
    capture = data.draw(sample_captures(cli, "permission"))
    scrollback = trust_capture.lines[data.draw(st.integers(0, 5)) : data.draw(st.integers(5, 30))]
    capture = replace_lines(capture, 0, 0, [*scrollback, "● A reply"])
    capture = replace(capture, cursor_y=capture.cursor_y + len(scrollback) + 1)
    assert not CLI_PROVIDERS[cli].read_screen(capture).trust_dialog


@parametrize_cli
def test_a_blank_screen_is_unknown(cli):
    blank_capture = Capture([""] * 24, 0, 0)
    assert CLI_PROVIDERS[cli].read_screen(blank_capture).kind == "unknown"
