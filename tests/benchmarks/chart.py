"""An SVG bar chart of every measurement that has a target, as a fraction of that target."""

from collections.abc import Iterator
from html import escape
from textwrap import shorten
from typing import NamedTuple

_CHART_WIDTH = 940
_HEADER_HEIGHT = 72
_ROW_HEIGHT = 20
_BAR_X = 450
_LIMIT_WIDTH = 180  # the width of a bar that exactly meets its target
_MAX_LIMIT_FRACTION = 1.5  # longer bars are clipped
_CAPTION_X = _BAR_X + _LIMIT_WIDTH * _MAX_LIMIT_FRACTION + 10
_MET_COLOR = "#2f6fb0"
_MISSED_COLOR = "#c8412f"
_MUTED_COLOR = "#59636e"


class Bar(NamedTuple):
    section: str
    label: str
    caption: str
    limit_fraction: float  # above 1 is a miss, for both upper and lower limits
    is_met: bool


def _parse_bars(tables: dict[str, str]) -> Iterator[Bar]:
    for section, table in tables.items():
        for line in table.replace("`", "").splitlines()[2:]:
            cells = [cell.strip() for cell in line.split("|")[1:-1]]
            label, _, baseline, ratio, target, verdict = cells
            if not target or not ratio:
                continue
            fraction = float(ratio) / float(target[1:])
            yield Bar(
                section=section,
                label=label,
                caption=f"{ratio}× {baseline.partition(':')[0]} ({target})",
                limit_fraction=fraction if "≤" in target else 1 / fraction,
                is_met=verdict == "yes",
            )


def _render_text(left: float, top: float, text: str, attributes: str = "") -> str:
    return f'<text x="{left:g}" y="{top:g}" {attributes}>{escape(text)}</text>'


def _render_bar(bar: Bar, top: int) -> list[str]:
    label = shorten(bar.label, 60, placeholder="…")
    width = max(1, min(bar.limit_fraction, _MAX_LIMIT_FRACTION) * _LIMIT_WIDTH)
    bar_color = _MET_COLOR if bar.is_met else _MISSED_COLOR
    caption_color = _MUTED_COLOR if bar.is_met else _MISSED_COLOR
    return [
        _render_text(_BAR_X - 10, top + 14, label, 'text-anchor="end"'),
        f'<rect x="{_BAR_X}" y="{top + 4}" width="{width:.0f}" height="12" fill="{bar_color}"/>',
        _render_text(_CAPTION_X, top + 14, bar.caption, f'fill="{caption_color}"'),
    ]


def render_chart(tables: dict[str, str]) -> str:
    """Return the SVG for `tables`, which maps section names to Markdown tables."""
    bars = list(_parse_bars(tables))
    elements = []
    section = ""
    top = _HEADER_HEIGHT
    for bar in bars:
        if bar.section != section:
            section = bar.section
            elements.append(f'<path d="M16 {top}H{_CHART_WIDTH - 16}" stroke="#e4e7eb"/>')
            elements.append(_render_text(16, top + 14, section, f'fill="{_MUTED_COLOR}"'))
        elements.extend(_render_bar(bar, top))
        top += _ROW_HEIGHT
    limit_x = _BAR_X + _LIMIT_WIDTH
    title = f"{sum(bar.is_met for bar in bars)} of {len(bars)} targets met"
    subtitle = "Each bar is a figure as a share of its limit. Shorter is better."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_CHART_WIDTH} {top + 16}" '
            'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="white"/>',
            _render_text(16, 28, title, 'font-size="16" font-weight="bold"'),
            _render_text(16, 46, subtitle, f'fill="{_MUTED_COLOR}"'),
            *elements,
            f'<path d="M{limit_x} {_HEADER_HEIGHT - 4}V{top + 4}" '
            'stroke="#1f2328" stroke-dasharray="4 3"/>',
            _render_text(limit_x, _HEADER_HEIGHT - 9, "limit", 'text-anchor="middle"'),
            _render_text(_CAPTION_X, _HEADER_HEIGHT - 9, "ratio (target)"),
            "</svg>\n",
        ]
    )
