"""The dashboard's widgets. They render only the visible lines, and never parse markup."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from teamlog.tools.top.view_model import Cell, Row, Section

_COLUMN_GAP = "  "
_MIN_COLUMN_WIDTH = 6


def _fit_text(text: str, width: int) -> str:
    """Pad `text` to `width`, or truncate it with an ellipsis."""
    if cell_len(text) <= width:
        return set_cell_size(text, width)
    return set_cell_size(text, max(0, width - 1)) + "…"


def _build_strip(cells: Iterable[Cell], width: int) -> Strip:
    segments = (Segment(text, Style.parse(style)) for text, style in cells)
    return Strip(segments).adjust_cell_length(width, Style())


def _fit_column_widths(widths: list[int], total_width: int) -> list[int]:
    """Shrink the widest columns until all fit in `total_width`. An empty column has no gap."""
    visible_count = sum(1 for width in widths if width)
    available_width = total_width - len(_COLUMN_GAP) * (visible_count - 1)
    max_width = max(_MIN_COLUMN_WIDTH, min(available_width, max(widths, default=0)))
    while max_width > _MIN_COLUMN_WIDTH:
        if sum(min(width, max_width) for width in widths) <= available_width:
            break
        max_width -= 1
    return [min(width, max_width) for width in widths]


class StatusBar(Widget):
    """One line. Left-aligned cells that do not fit are omitted."""

    _left_cells: Sequence[Cell] = ()
    _right_cells: Sequence[Cell] = ()

    def show_cells(self, left_cells: Sequence[Cell], right_cells: Sequence[Cell] = ()) -> None:
        if (left_cells, right_cells) != (self._left_cells, self._right_cells):
            self._left_cells = left_cells
            self._right_cells = right_cells
            self.refresh()

    def render_line(self, y: int) -> Strip:
        right_width = min(self.size.width, sum(cell_len(cell.text) for cell in self._right_cells))
        left_width = self.size.width - right_width
        visible_cells = []
        used_width = 0
        for cell in self._left_cells:
            used_width += cell_len(cell.text)
            if used_width <= left_width:
                visible_cells.append(cell)
        return _build_strip(visible_cells, left_width) + _build_strip(
            self._right_cells, right_width
        )


class Panel(Widget):
    """A part of the dashboard with a border and a caption."""

    class Clicked(Message):
        """The operator clicked `panel`."""

        def __init__(self, panel: "Panel") -> None:
            super().__init__()
            self.panel = panel

    def __init__(self, panel_id: str, label: str) -> None:
        super().__init__(id=panel_id)
        self._label = label
        self.caption = ""
        self.set_caption_suffix("")

    def set_caption_suffix(self, suffix: str) -> None:
        caption = f"{self._label} {suffix}".strip()
        if caption != self.caption:
            self.caption = caption
            self.border_title = Content(caption)

    def on_click(self) -> None:
        self.post_message(self.Clicked(self))


class PanePreview(Panel):
    """The last lines of a pane."""

    _screen_lines: Sequence[str] = ()

    def show_screen(self, caption: str, screen: str) -> None:
        self.set_caption_suffix(caption)
        lines = [line.rstrip() for line in screen.expandtabs().strip("\n").split("\n")]
        # Collapse blank lines: a CLI can leave half a screen of them above its input field.
        lines = [line for index, line in enumerate(lines) if line or lines[index - 1]]
        if lines != self._screen_lines:
            self._screen_lines = lines
            self.refresh()

    def render_line(self, y: int) -> Strip:
        visible_lines = self._screen_lines[-self.size.height :]
        cells = [Cell(" " + line) for line in visible_lines[y : y + 1]]
        return _build_strip(cells, self.size.width)


class Table(Panel):
    """Rows, of which one can be selected.

    The selection is a row's key, and only the operator changes it. If that row disappears, nothing
    is selected, so that an action never applies to a row that moved under the cursor.
    """

    section = Section()
    _selected_key: str | None = None
    _selected_index = 0  # of the current selection, or of the last one
    _first_visible_index = 0
    _column_widths: Sequence[int] = ()

    @property
    def selected_row(self) -> Row | None:
        return next((row for row in self.section.rows if row.key == self._selected_key), None)

    def show_section(self, section: Section) -> None:
        if section == self.section:
            return
        previous_line_count = self._line_count
        self.section = section
        self.set_caption_suffix(f"({section.count_label})" if section.count_label else "")
        if row := self.selected_row:
            self._selected_index = section.rows.index(row)
        self.refresh(layout=previous_line_count != self._line_count)

    def move_selection(self, row_count: int) -> None:
        """With no selection, select the row at the index of the last one."""
        offset = row_count if self.selected_row else 0
        self.select_row(self._selected_index + offset)

    def select_row(self, index: int | None) -> None:
        rows = self.section.rows
        self._selected_index = max(0, min(index or 0, len(rows) - 1))
        if rows and index is not None:
            self._selected_key = rows[self._selected_index].key
        else:
            self._selected_key = None
        self.refresh()

    @property
    def _heading_height(self) -> int:
        return 1 if self.section.headings and self.section.rows else 0

    @property
    def _line_count(self) -> int:
        return max(1, len(self.section.rows) + self._heading_height)

    @property
    def page_size(self) -> int:
        return max(1, self.size.height - self._heading_height)

    def get_content_height(self, *_: object, **__: object) -> int:
        return self._line_count

    def on_click(self, event: events.Click) -> None:  # type: ignore[override]
        offset = event.get_content_offset(self)
        if offset and offset.y >= self._heading_height:
            self.select_row(self._first_visible_index + offset.y - self._heading_height)

    def render_lines(self, crop: Region) -> list[Strip]:
        self._update_viewport()
        return super().render_lines(crop)

    def _update_viewport(self) -> None:
        """Scroll to the selection, and size the columns for the visible rows."""
        rows = self.section.rows
        first_index = max(self._first_visible_index, self._selected_index - self.page_size + 1)
        first_index = max(0, min(first_index, self._selected_index, len(rows) - self.page_size))
        self._first_visible_index = first_index
        visible_rows = rows[first_index : first_index + self.page_size]
        self._column_widths = self._compute_column_widths(visible_rows)
        indicators = []
        if first_index:
            indicators.append(f"↑{first_index}")
        if remaining_count := len(rows) - first_index - len(visible_rows):
            indicators.append(f"↓{remaining_count}")
        subtitle = " ".join(indicators)
        if subtitle != (self.border_subtitle or ""):
            self.border_subtitle = subtitle

    def _compute_column_widths(self, rows: Sequence[Row]) -> list[int]:
        columns = zip(*(row.cells for row in rows), strict=True)
        widths = [max(cell_len(cell.text) for cell in column) for column in columns]
        if self._heading_height:
            for index, heading in enumerate(self.section.headings):
                if widths[index]:  # an empty column is hidden, with its heading
                    widths[index] = max(widths[index], len(heading))
        return _fit_column_widths(widths, self.size.width - 2)

    def render_line(self, y: int) -> Strip:
        section = self.section
        width = self.size.width
        index = self._first_visible_index + y - self._heading_height
        if not section.rows or index >= len(section.rows):
            cells = [Cell(f" {section.empty_text}", "dim")] if y == 0 else []
            return _build_strip(cells, width)
        if y < self._heading_height:
            headings = [Cell(heading, "dim") for heading in section.headings]
            return _build_strip(self._align_cells(" ", headings), width)
        row = section.rows[index]
        if row.key != self._selected_key:
            return _build_strip(self._align_cells(" ", row.cells), width)
        line = "".join(cell.text for cell in self._align_cells("▸", row.cells))
        return _build_strip([Cell(set_cell_size(line, width), "reverse bold")], width)

    def _align_cells(self, cursor: str, cells: Sequence[Cell]) -> list[Cell]:
        aligned_cells = [Cell(cursor)]
        for cell, width in zip(cells, self._column_widths, strict=True):
            if width:
                aligned_cells.append(Cell(_fit_text(cell.text, width) + _COLUMN_GAP, cell.style))
        return aligned_cells
