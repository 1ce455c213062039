"""The dashboard's layout and key bindings."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical
from textual.screen import Screen

from teamlog.domain.errors import TeamlogError
from teamlog.infra.queries.screens import build_show_pane_command
from teamlog.tools.formatting.terminal import escape_control_characters
from teamlog.tools.time_arguments import parse_log_point
from teamlog.tools.top import status_bars
from teamlog.tools.top.actions import ACTION_KEYS
from teamlog.tools.top.background import run_in_daemon_thread
from teamlog.tools.top.data_source import DataSource
from teamlog.tools.top.dialogs import ConfirmationDialog, Dialog, ExplanationDialog, InputDialog
from teamlog.tools.top.refresh import Refresher
from teamlog.tools.top.view_model import Cell, Row, RowAction
from teamlog.tools.top.widgets import Panel, PanePreview, StatusBar, Table

_MIN_WIDE_COLUMNS = 120
_MIN_TALL_LINES = 36
_ALL_ROWS = 1 << 30
_PREVIEW_ID = "pane"
# By panel id, in the order of the keys 1 to 7.
_PANEL_LABELS = {
    "needs": "Needs you",
    "agents": "Agents",
    "routes": "Routes",
    "waiting": "Waiting",
    "timeline": "Timeline",
    _PREVIEW_ID: "Pane",
    "work": "Work",
}


def _create_binding(keys: str, action: str) -> Binding:
    # With priority, a key is handled before the next is read, which may be meant for its dialog.
    return Binding(keys, action, priority=True)


class Dashboard(Screen[None]):
    """The main screen: a header, the panels and a footer."""

    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (_MIN_WIDE_COLUMNS, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (_MIN_TALL_LINES, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        _create_binding("up,k", "move_rows(-1)"),
        _create_binding("down,j", "move_rows(1)"),
        _create_binding("pageup", "move_pages(-1)"),
        _create_binding("pagedown", "move_pages(1)"),
        _create_binding("home", f"move_rows({-_ALL_ROWS})"),
        _create_binding("end", f"move_rows({_ALL_ROWS})"),
        _create_binding("tab", "cycle_panels(1)"),
        _create_binding("shift+tab", "cycle_panels(-1)"),
        *(
            _create_binding(str(index + 1), f"open_panel({index})")
            for index in range(len(_PANEL_LABELS))
        ),
        _create_binding("z", "toggle_zoom"),
        *(_create_binding(key, f"start_row_action({key!r})") for key in ACTION_KEYS),
        _create_binding("w", "explain_row"),
        _create_binding("enter", "open_row"),
        _create_binding("left_square_bracket", "move_position(-1)"),
        _create_binding("right_square_bracket", "move_position(1)"),
        _create_binding("left_curly_bracket", "move_position(-100)"),
        _create_binding("right_curly_bracket", "move_position(100)"),
        _create_binding("t", "choose_position"),
        _create_binding("escape", "leave_history"),
        _create_binding("question_mark", "show_help"),
        _create_binding("q,ctrl+c", "app.quit"),
    ]

    def __init__(self, data_source: DataSource) -> None:
        super().__init__()
        self.tables: dict[str, Table] = {}
        self._panels: list[Panel] = []
        for number, (panel_id, label) in enumerate(_PANEL_LABELS.items(), 1):
            if panel_id == _PREVIEW_ID:
                self._preview = PanePreview(panel_id, f"{number} {label}")
                self._panels.append(self._preview)
            else:
                self.tables[panel_id] = Table(panel_id, f"{number} {label}")
                self._panels.append(self.tables[panel_id])
        self._lower_panels = self._panels[2:]  # on a small screen, they are tabs
        self._current_panel = self._panels[0]
        self._current_table = self.tables["needs"]  # the one that holds the selection
        self._header = StatusBar()
        self._tab_bar = StatusBar(id="tabs")
        self._footer = StatusBar()
        self._data_source = data_source
        self.refresher = Refresher(
            data_source, on_view=self._show_view, on_preview=self._show_preview
        )

    def compose(self) -> ComposeResult:
        needs, agents, routes, waiting, timeline, preview, work = self._panels
        yield self._header
        with Vertical(id="panels"):
            yield from (needs, agents, self._tab_bar)
            yield Container(routes, work, waiting, preview, timeline, id="lower")
        yield self._footer

    def on_mount(self) -> None:
        self._show_view()
        self.tables["timeline"].add_class("front")
        self.action_open_panel(0 if self.tables["needs"].section.rows else 1)
        for loop in self.refresher.create_loops():
            self.run_worker(loop)

    @property
    def selected_row(self) -> Row | None:
        return self._current_table.selected_row

    def _show_view(self) -> None:
        sections = self.refresher.view.sections
        for table_id, section in sections.items():
            self.tables[table_id].show_section(section)
        self.tables["needs"].set_class(bool(sections["needs"].rows), "has-rows")
        self._show_selection()

    def _show_preview(self, caption: str, screen: str) -> None:
        self._preview.show_screen(caption, screen)
        self._show_tabs()

    def _show_tabs(self) -> None:
        self._tab_bar.show_cells([_build_tab(panel) for panel in self._lower_panels])

    def _show_selection(self) -> None:
        work_table = self.tables["work"]
        shows_work = bool(work_table.section.rows) or work_table is self._current_panel
        self.set_class(shows_work, "shows-work")
        self._header.show_cells(*status_bars.build_header(self.refresher))
        self._show_tabs()
        self._footer.show_cells(*status_bars.build_footer(self.refresher, self.selected_row))
        if row := self.selected_row:  # if the row disappears, its preview stays
            self.refresher.preview_agent(row.agent_id)

    def action_move_rows(self, row_count: int) -> None:
        self._current_table.move_selection(row_count)
        self._show_selection()

    def action_move_pages(self, page_count: int) -> None:
        self.action_move_rows(page_count * self._current_table.page_size)

    def on_mouse_scroll_up(self) -> None:
        self.action_move_rows(-1)

    def on_mouse_scroll_down(self) -> None:
        self.action_move_rows(1)

    def action_cycle_panels(self, step: int) -> None:
        index = self._panels.index(self._current_panel)
        self.action_open_panel((index + step) % len(self._panels))

    def action_open_panel(self, index: int) -> None:
        panel = self._panels[index]
        if isinstance(panel, Table):
            panel.move_selection(0)
        self._activate_panel(panel)

    def on_panel_clicked(self, message: Panel.Clicked) -> None:
        self._activate_panel(message.panel)

    def _activate_panel(self, panel: Panel) -> None:
        if isinstance(panel, Table) and panel is not self._current_table:
            self._current_table.select_row(None)
            self._current_table = panel
        self._current_panel = panel
        is_lower_panel = panel in self._lower_panels
        for other_panel in self._panels:
            other_panel.set_class(other_panel is panel, "current")
            if is_lower_panel:
                other_panel.set_class(other_panel is panel, "front")
        self.set_class(is_lower_panel, "below")
        self._show_selection()

    def action_toggle_zoom(self) -> None:
        self.toggle_class("zoomed")

    def action_move_position(self, event_count: int) -> None:
        self.refresher.move_position(event_count)

    def action_leave_history(self) -> None:
        self.refresher.show_position(None)

    async def action_choose_position(self) -> None:
        async def show_position(text: str) -> None:
            position = await run_in_daemon_thread(
                self._data_source.resolve_position, parse_log_point(text)
            )
            self.refresher.show_position(position)

        examples = "A position or a time: 120, 2h, 14:05, yesterday 14:00"
        await self.app.push_screen(InputDialog("See the team as it was", examples, show_position))

    async def action_start_row_action(self, key: str) -> None:
        row = self.selected_row
        if self.refresher.is_in_history:
            self._show_notification("The past cannot be changed. Esc leaves it.")
        elif not row:
            self._show_notification("Nothing is selected.")
        elif key not in row.actions:
            self._show_notification("That key is not for this row.")
        else:
            await self.app.push_screen(self._create_dialog(row.actions[key]))

    def _create_dialog(self, action: RowAction) -> Dialog:
        async def run_command(dialog_arguments: Mapping[str, str]) -> None:
            arguments = {**action.arguments, **dialog_arguments}
            reply = await run_in_daemon_thread(
                self._data_source.run_command, action.command, arguments
            )
            if not reply["ok"]:
                raise TeamlogError.from_reply(reply)
            self._show_notification(f"{action.verb}: {reply.get('status', 'done')}")

        argument_name = action.input_argument
        if not argument_name:
            return ConfirmationDialog(action.title, action.body, action.choices, run_command)
        return InputDialog(
            title=action.title,
            body=action.body,
            on_submit=lambda text: run_command({argument_name: text} if text else {}),
            allows_blank_input=action.allows_blank_input,
        )

    async def action_explain_row(self) -> None:
        row = self.selected_row
        if not row or not row.subject:
            return
        with self._notify_on_error():
            reply = await run_in_daemon_thread(self._data_source.explain_subject, row.subject)
            title_suffix = " (in the present)" if self.refresher.is_in_history else ""
            await self.app.push_screen(ExplanationDialog(reply, title_suffix))

    async def action_open_row(self) -> None:
        """Show the position of an event's row, or attach to the pane of any other row's agent."""
        row = self.selected_row
        if not row:
            return
        if row.position:
            self.refresher.show_position(row.position)
            return
        agent = self._data_source.find_agent(row.agent_id)
        if self.refresher.is_in_history or not agent:
            return
        workspace = self._data_source.workspace
        team = self._data_source.current_team
        with self._notify_on_error():
            argv = await run_in_daemon_thread(build_show_pane_command, workspace, team, agent)
            with self.app.suspend():
                result = subprocess.run(argv, stderr=subprocess.PIPE, text=True)
            if result.returncode:
                self._show_notification(result.stderr.strip())

    async def action_show_help(self) -> None:
        await self.app.push_screen(Dialog("Keys", Text(status_bars.HELP_TEXT)))

    def _show_notification(self, text: str) -> None:
        self.notify(escape_control_characters(text), markup=False, timeout=3)

    @contextmanager
    def _notify_on_error(self) -> Iterator[None]:
        try:
            yield
        except TeamlogError as error:
            self._show_notification(f"{error.message} {error.action}")


def _build_tab(panel: Panel) -> Cell:
    return Cell(f" {panel.caption} ", "bold underline" if panel.has_class("front") else "dim")


class DashboardApp(App[None]):
    """`teamlog top`."""

    TITLE = "teamlog top"
    CSS_PATH = "top.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False

    def __init__(self, data_source: DataSource) -> None:
        super().__init__(ansi_color=True)  # the terminal's own palette, light or dark
        self.theme = "ansi-dark"
        self.animation_level = "none"
        self.dashboard = Dashboard(data_source)

    def get_default_screen(self) -> Dashboard:
        return self.dashboard
