"""Modal dialogs: text to read, a choice to confirm, and text to type."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, ClassVar

from rich.console import Group
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static, TextArea

from teamlog.domain.errors import TeamlogError
from teamlog.tools.formatting.log import format_timeline
from teamlog.tools.formatting.terminal import escape_control_characters
from teamlog.tools.top.view_model import Choice

if TYPE_CHECKING:
    from teamlog.projections.replies.diagnostics import ExplanationReply


class Dialog(ModalScreen[None]):
    """A title, a scrollable body, and a line for an error message."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss"),
        Binding("pageup", "scroll_pages(-1)", priority=True),
        Binding("pagedown", "scroll_pages(1)", priority=True),
    ]

    def __init__(self, title: str, body: Text | Group, key_hints: str = "") -> None:
        super().__init__()
        self._body = VerticalScroll(Static(body))
        self._body.display = bool(body)
        self._error_line = Static(classes="error")
        self._error_line.display = False
        title_line = Static(Text(escape_control_characters(title), "bold"), classes="title")
        self._frame = Vertical(title_line, self._body)
        self._frame.border_subtitle = Content(f"{key_hints}  esc close".strip())
        self._is_submitting = False

    def compose(self) -> ComposeResult:
        with self._frame:
            yield from self.compose_inputs()
            yield self._error_line

    def compose_inputs(self) -> ComposeResult:
        return ()

    def action_scroll_pages(self, page_count: int) -> None:
        self._body.scroll_relative(y=page_count * self._body.size.height, animate=False)

    def show_error(self, message: str) -> None:
        self._error_line.update(Text(escape_control_characters(message)))
        self._error_line.display = True

    def start_submission(self, submit: Callable[[], Awaitable[None]]) -> None:
        """Run `submit` unless one is in progress. After an error, the dialog keeps its input."""

        async def submit_and_dismiss() -> None:
            try:
                await submit()
            except TeamlogError as error:
                self.show_error(f"{error.message} {error.action}")
                self._is_submitting = False
            else:
                self.dismiss()

        if not self._is_submitting:
            self._is_submitting = True
            self.run_worker(submit_and_dismiss())


class ExplanationDialog(Dialog):
    """The reply of `why`, one step a line. It opens scrolled to the newest step."""

    def __init__(self, reply: ExplanationReply, title_suffix: str) -> None:
        heading, *lines = map(Text.from_ansi, format_timeline(reply, elapsed_width=10))
        step_line_count = len(reply["steps"]) + reply["more"]
        for line in lines[:step_line_count]:
            line.no_wrap = True
            line.overflow = "ellipsis"
        super().__init__(heading.plain + title_suffix, Group(*lines))

    def on_mount(self) -> None:
        self.call_after_refresh(self._body.scroll_end, animate=False)


class ConfirmationDialog(Dialog):
    """Accepts one of `choices`, but only once the end of `body` is visible."""

    def __init__(
        self,
        title: str,
        body: str,
        choices: Mapping[str, Choice],
        on_confirm: Callable[[Mapping[str, str]], Awaitable[None]],
    ) -> None:
        key_hints = "  ".join(f"{key} {choice.label}" for key, choice in choices.items())
        super().__init__(title, Text(escape_control_characters(body)), key_hints)
        self._choices = choices
        self._confirm = on_confirm

    def on_key(self, event: events.Key) -> None:
        choice = self._choices.get(event.key)
        if not choice:
            return
        is_end_visible = self._body.size.height and self._body.is_vertical_scroll_end
        if self._body.display and not is_end_visible:
            self.show_error("Read to the end first: ↓, PgDn.")
        else:
            self.start_submission(lambda: self._confirm(choice.arguments))


class InputDialog(Dialog):
    """Passes the text that the operator types to `on_submit`."""

    AUTO_FOCUS = "TextArea"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+j", "insert_newline")]

    def __init__(
        self,
        title: str,
        body: str,
        on_submit: Callable[[str], Awaitable[None]],
        allows_blank_input: bool = False,
    ) -> None:
        key_hints = "enter submit  ctrl+j new line"
        super().__init__(title, Text(escape_control_characters(body)), key_hints)
        self._submit = on_submit
        self._allows_blank_input = allows_blank_input
        self._input_field = _InputField(self._submit_text)

    def compose_inputs(self) -> ComposeResult:
        yield self._input_field

    def action_insert_newline(self) -> None:
        self._input_field.insert("\n")

    def _submit_text(self, text: str) -> None:
        if text.strip() or self._allows_blank_input:
            self.start_submission(lambda: self._submit(text))


class _InputField(TextArea):
    """Handles Enter in order with the other keys. A binding would run before earlier keys."""

    def __init__(self, on_enter: Callable[[str], None]) -> None:
        super().__init__(highlight_cursor_line=False)
        self.cursor_blink = False
        self._submit = on_enter

    def on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            event.prevent_default()
            self._submit(self.text)
