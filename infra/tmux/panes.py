"""Operations on a pane. Every keystroke is guarded by a condition that tmux itself evaluates.

teamlog sets four pane options:

- `@birth` holds the id of the launch that owns the pane.
- `@fence` changes with every action, so an action that was decided on an older capture is rejected.
- `@try` and `@done` are the paste markers, which are set before and after a paste.

A leader's pane can serve several teams, so there each team prefixes every option but `@fence`.
"""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from teamlog.domain.delivery.evidence import PasteMarker
from teamlog.domain.state.agents import Pane
from teamlog.infra.processes.launcher import TOKEN_VARIABLE
from teamlog.infra.tmux.control_client import COLLECT_EXITS_COMMAND, quote_argument
from teamlog.infra.tmux.keys import DEFAULT_KEYMAP, Keymap
from teamlog.infra.tmux.server import (
    PLACEHOLDER_WINDOW_NAME,
    TmuxClient,
    TmuxError,
    TmuxUnreachableError,
)

# The tmux flags that keep keys from reaching the pane's process, and the reason reported for each.
_HOLD_REASONS = {
    "pane_in_mode": "copy_mode",
    "pane_input_off": "input_off",
    "pane_synchronized": "synchronized",
}
_STATUS_FIELDS = [
    "pane_pid",
    "pane_dead",
    "pane_dead_status",
    "remain-on-exit",
    "@fence",
    "cursor_x",
    "cursor_y",
    "cursor_flag",
    *_HOLD_REASONS,
    "pane_title",  # last, because it can contain the separator
]
_MAX_EXIT_POLLS = 20
_EXIT_POLL_INTERVAL_S = 0.05
_STATUS_FORMAT = "|".join(f"#{{{name}}}" for name in _STATUS_FIELDS)
_PANE_LIST_FORMAT = quote_argument("#{pane_id} #{pane_pid}")
_INVALID_OPTION_NAME = "teamlog-refused"

_FOCUS_IN = "\x1b[I"


@dataclass(frozen=True, slots=True)
class Capture:
    """The screen and the state of a pane at one moment."""

    lines: list[str]  # with their color escape sequences
    cursor_x: int
    cursor_y: int
    cursor_visible: bool = True
    title: str = ""
    hold_reason: str | None = None  # why keys would not reach the CLI
    fence: str = ""
    remains_on_exit: bool = False
    foreground_command: str | None = None  # set only where a shell could take the foreground


class PaneInspection(NamedTuple):
    """The result of `inspect_pane`."""

    launch_id: str  # the value of the pane's `@birth` option, which may be another launch's
    capture: Capture
    format_values: list[str]


class PaneNotFoundError(Exception):
    """The pane has closed, belongs to another launch, or its process has exited."""

    def __init__(
        self, reason: str = "its process ended", last_screen: list[str] | None = None
    ) -> None:
        super().__init__(reason)
        self.last_screen = last_screen


def get_option_name(pane: Pane, name: str) -> str:
    """Return the full name of the option `name` on `pane`, with the team's prefix if it has one."""
    if pane.leader_pane:
        return f"@{pane.leader_pane.marks}-{name}"
    return f"@{name}"


async def capture_pane(tmux: TmuxClient, pane: Pane) -> Capture:
    """Capture `pane`. Raise `PaneNotFoundError` if it is gone or belongs to another launch."""
    inspection = await inspect_pane(tmux, pane)
    if inspection.launch_id != pane.launch_id:
        raise PaneNotFoundError
    return inspection.capture


async def inspect_pane(tmux: TmuxClient, pane: Pane, *extra_formats: str) -> PaneInspection:
    """Capture `pane` and expand `extra_formats`, without checking which launch owns it.

    Raises `PaneNotFoundError` if the pane has closed or its process has exited or been replaced.
    """
    formats = (f"#{{{get_option_name(pane, 'birth')}}}|{_STATUS_FORMAT}", *extra_formats)
    commands = [f"display -p -t {pane.id} {quote_argument(text)}" for text in formats]
    commands.append(f"capture-pane -p -e -t {pane.id}")
    try:
        output = await tmux.run(" ; ".join(commands))
    except TmuxError:
        raise PaneNotFoundError from None
    launch_id, *values = output[0].split("|", len(_STATUS_FIELDS))
    status = dict(zip(_STATUS_FIELDS, values, strict=True))
    screen_lines = output[len(formats) :]
    if status["pane_pid"] != str(pane.pid):
        raise PaneNotFoundError
    if status["pane_dead"] == "1":
        if exit_status := status["pane_dead_status"]:
            raise PaneNotFoundError(f"it exited with status {exit_status}", screen_lines)
        raise PaneNotFoundError(last_screen=screen_lines)
    hold_reasons = (reason for flag, reason in _HOLD_REASONS.items() if status[flag] != "0")
    capture = Capture(
        lines=screen_lines,
        cursor_x=int(status["cursor_x"]),
        cursor_y=int(status["cursor_y"]),
        cursor_visible=status["cursor_flag"] == "1",
        title=status["pane_title"],
        hold_reason=next(hold_reasons, None),
        fence=status["@fence"],
        remains_on_exit=status["remain-on-exit"] in ("1", "on"),
    )
    return PaneInspection(
        launch_id=launch_id, capture=capture, format_values=output[1 : len(formats)]
    )


async def read_scrollback(tmux: TmuxClient, pane: Pane, above_row: int | None = None) -> list[str]:
    """Return the history and the screen above `above_row`, with wrapped lines joined."""
    end_row = "-" if above_row is None else above_row - 1
    return await tmux.run(f"capture-pane -p -J -t {pane.id} -S - -E {end_row}")


def _build_condition(expected: Mapping[str, object]) -> str:
    """Return a tmux format that is true if each variable in `expected` has its value."""
    comparisons = []
    for name, value in expected.items():
        escaped_value = re.sub("[#,}]", r"#\g<0>", str(value))
        comparisons.append(f"#{{==:#{{{name}}},{escaped_value}}}")
    condition = comparisons[0]
    for comparison in comparisons[1:]:
        condition = f"#{{&&:{condition},{comparison}}}"
    return condition


def _build_ownership_condition(pane: Pane) -> str:
    """Return a quoted condition that is true if `pane` still has its launch id and its pid."""
    expected = {get_option_name(pane, "birth"): pane.launch_id, "pane_pid": pane.pid}
    return quote_argument(_build_condition(expected))


async def _run_guarded_commands(
    tmux: TmuxClient, pane: Pane, capture: Capture, position: int, commands: str
) -> bool:
    """Set the fence to `position` and run `commands`, if the pane still matches `capture`.

    Returns whether it matched. `if-shell` is not used, because it leaks the branch that it takes.
    A command list stops at its first error, so the guard instead selects which option to set:
    `@fence` or an invalid one.
    """
    expected: dict[str, object] = {
        get_option_name(pane, "birth"): pane.launch_id,
        "pane_pid": pane.pid,
        "@fence": capture.fence,
        "cursor_x": capture.cursor_x,
        "cursor_y": capture.cursor_y,
        "pane_dead": 0,
        **dict.fromkeys(_HOLD_REASONS, 0),
    }
    if capture.foreground_command:
        expected["pane_current_command"] = capture.foreground_command
    option = quote_argument(f"#{{?{_build_condition(expected)},@fence,{_INVALID_OPTION_NAME}}}")
    try:
        await tmux.run(f"set -p -t {pane.id} {option} {position} ; {commands}")
    except TmuxError as error:
        if _INVALID_OPTION_NAME in str(error):
            return False
        raise
    return True


async def paste_text(
    tmux: TmuxClient,
    pane: Pane,
    capture: Capture,
    position: int,
    text: str,
    submit: bool = True,
    keymap: Keymap = DEFAULT_KEYMAP,
) -> bool:
    """Paste `text` if the pane still matches `capture`, and return whether it did.

    `position` is the log position of the intent. It is written to the fence and the paste markers.
    """
    buffer_name = f"teamlog-{os.urandom(6).hex()}"
    target = f"-t {pane.id}"
    commands = [
        f"set-buffer -b {buffer_name} -- {quote_argument(text)}",
        f"set -p {target} {get_option_name(pane, 'try')} {position}",
    ]
    if keymap.before_paste:
        commands.append(f"send-keys {target} {_format_bytes(keymap.before_paste)}")
    commands.append(f"paste-buffer -p -d -b {buffer_name} {target}")
    if submit:
        commands.append(f"send-keys {target} {_format_bytes(keymap.submit)}")
    commands.append(f"set -p {target} {get_option_name(pane, 'done')} {position}")
    return await _run_guarded_commands(tmux, pane, capture, position, " ; ".join(commands))


async def press_key(
    tmux: TmuxClient,
    pane: Pane,
    capture: Capture,
    position: int,
    key: str,
    keymap: Keymap = DEFAULT_KEYMAP,
) -> None:
    """Send `key` if the pane still matches `capture`. `position` becomes the fence."""
    await _run_guarded_commands(
        tmux, pane, capture, position, f"send-keys -t {pane.id} {format_key(key, keymap)}"
    )


def format_key(key: str, keymap: Keymap = DEFAULT_KEYMAP) -> str:
    """Return the `send-keys` arguments for a key of `KeyChosen`, `Submit`, or a tmux key name."""
    if key == "Submit":
        # A CLI can ignore Enter after a focus-out report, so a focus-in report precedes it.
        return _format_bytes(_FOCUS_IN + keymap.submit)
    if key == "Dismiss":
        return "Escape"
    if key == "Interrupt":
        return _format_bytes(keymap.interrupt)
    if key == "Clear":
        # Deletes line by line, for more lines than a screen shows. Ctrl-C is avoided because two
        # within a second exit Claude Code.
        return "-N 100 C-u BSpace"
    if key == "ClearAll":
        return "C-c"
    return key


def _format_bytes(sequence: str) -> str:
    return f"-H {sequence.encode().hex(' ')}"


async def read_paste_marker(tmux: TmuxClient, pane: Pane, position: int) -> PasteMarker:
    """Return the last paste marker that the paste at `position` set, or None if it never began.

    The fence is changed before the markers are read, so that a delayed paste cannot run afterward.
    Raises `PaneNotFoundError` if the pane is gone or belongs to another launch.
    """
    try_option = get_option_name(pane, "try")
    done_option = get_option_name(pane, "done")
    change_fence = f"set -p -t {pane.id} @fence {os.urandom(6).hex()}"
    read_markers = f'display -p -t {pane.id} "#{{{try_option}}}|#{{{done_option}}}"'
    command = (
        f"if -F -t {pane.id} {_build_ownership_condition(pane)} '{change_fence} ; {read_markers}'"
    )
    try:
        (markers,) = await tmux.run(command)
    except (TmuxError, ValueError):
        raise PaneNotFoundError from None
    try_position, done_position = markers.split("|")
    if done_position == str(position):
        return "done"
    if try_position == str(position):
        return "try"
    return None


async def set_options(tmux: TmuxClient, pane: Pane, options: Mapping[str, str | None]) -> None:
    """Set `options` on a leader's pane, if it still has its pid. A value of None unsets one."""
    commands = []
    for name, value in options.items():
        flags = "-pu" if value is None else "-p"
        option = get_option_name(pane, name)
        commands.append(f"set {flags} -t {pane.id} {option} {quote_argument(value or '')}")
    has_same_pid = quote_argument(_build_condition({"pane_pid": pane.pid}))
    with suppress(TmuxError):  # the next capture detects that the pane is gone
        await tmux.run(f"if -F -t {pane.id} {has_same_pid} {{ {' ; '.join(commands)} }}")


async def open_window(
    tmux: TmuxClient,
    session_name: str,
    window_name: str,
    launch_id: str,
    token: str,
    argv: list[str],
) -> Pane:
    """Return the pane of a launch: the one that was opened before a crash, or else a new one."""
    launch_panes = await list_launch_panes(tmux, session_name=session_name, launch_id=launch_id)
    if not launch_panes:
        # The launch id is the window's name until the `@birth` option is set.
        window = quote_argument(f"={session_name}:={launch_id}")
        pane_command = " ".join(quote_argument(argument) for argument in argv)
        session = quote_argument(f"={session_name}:")
        output = await tmux.run(
            f"new-window -d -P -F {_PANE_LIST_FORMAT} -t {session} -n {launch_id} "
            f"-e {quote_argument(f'{TOKEN_VARIABLE}={token}')} -- {pane_command} ; "
            f"set -p -t {window} @birth {launch_id} ; "
            f"rename-window -t {window} -- {quote_argument(window_name)}"
        )
        launch_panes = _parse_pane_list(output, launch_id)
    await close_placeholder(tmux, session_name)
    return launch_panes[0]


async def list_launch_panes(tmux: TmuxClient, session_name: str, launch_id: str) -> list[Pane]:
    """Return the panes of a session that belong to a launch."""
    target = quote_argument(f"={session_name}:")
    pane_filter = quote_argument(_build_condition({"@birth": launch_id}))
    output = await tmux.run(f"list-panes -s -t {target} -f {pane_filter} -F {_PANE_LIST_FORMAT}")
    return _parse_pane_list(output, launch_id)


def _parse_pane_list(lines: list[str], launch_id: str) -> list[Pane]:
    launch_panes = []
    for line in lines:
        pane_id, pid = line.split()
        launch_panes.append(Pane(id=pane_id, pid=int(pid), launch_id=launch_id))
    return launch_panes


async def keep_only_on_failure(tmux: TmuxClient, pane: Pane) -> None:
    """Let `pane` close when its process exits with status 0, so that one that remains has crashed.

    tmux 3.3 crashes when the focus moves to or from a dead pane that had requested focus reports,
    so a hook resets the terminal as the pane dies.
    """
    commands = (
        f'set-hook -p -t {pane.id} pane-died "send-keys -R -t {pane.id}"',
        f"set -p -t {pane.id} remain-on-exit failed",
    )
    await tmux.run(
        f"if -F -t {pane.id} {_build_ownership_condition(pane)} '{' ; '.join(commands)}'"
    )


async def has_failed(tmux: TmuxClient, pane: Pane) -> bool:
    """Return whether tmux keeps `pane` as a dead pane. Its process must have exited."""
    for _ in range(_MAX_EXIT_POLLS):
        await tmux.run(COLLECT_EXITS_COMMAND)
        try:
            await capture_pane(tmux, pane)
        except PaneNotFoundError as error:
            return error.last_screen is not None
        await asyncio.sleep(_EXIT_POLL_INTERVAL_S)  # tmux still reads the process's last output
    return False


async def close_pane(tmux: TmuxClient, pane: Pane) -> None:
    """Kill `pane`, unless it is gone or belongs to another launch."""
    reset_terminal = f"send-keys -R -t {pane.id}"  # disables its focus reports, and sends no key
    condition = _build_ownership_condition(pane)
    command = f"if -F -t {pane.id} {condition} '{reset_terminal} ; kill-pane -t {pane.id}'"
    # Closing the last pane ends the session, which disconnects the client.
    with suppress(TmuxError, TmuxUnreachableError):
        await tmux.run(command)


async def close_placeholder(tmux: TmuxClient, session_name: str) -> None:
    """Kill the placeholder window that `ensure_session` created, if it exists."""
    with suppress(TmuxError, TmuxUnreachableError):
        await tmux.run(
            f"kill-window -t {quote_argument(f'={session_name}:={PLACEHOLDER_WINDOW_NAME}')}"
        )
