"""Draws a plan as a text graph, with one row for each node.

A lane is a vertical line that runs from a node to its last dependent.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from teamlog.domain.jobs import NodeView

STATUS_SYMBOLS = {
    "waiting": "○",
    "running": "◐",
    "review": "◆",
    "done": "●",
    "failed": "✗",
    "canceled": "✗",
    "skipped": "·",
}

_MAX_LANES = 12


def draw_graph(nodes: Sequence[NodeView]) -> list[str] | None:
    """Return the graph's rows, or None if it needs more than `_MAX_LANES` lanes."""
    last_dependent_ids = {node_id: node["id"] for node in nodes for node_id in node["after"]}
    lanes: list[str | None] = []  # the id of the node that each starts at; None if it is free
    rows = []
    for node in nodes:
        source_indexes = [index for index, node_id in enumerate(lanes) if node_id in node["after"]]
        cells = ["│ " if node_id else "  " for node_id in lanes]
        for index, node_id in enumerate(lanes):
            if node_id and last_dependent_ids[node_id] == node["id"]:
                lanes[index] = None
        node_index = _find_free_lane(lanes, start_index=max(source_indexes, default=0))
        if node_index >= _MAX_LANES:
            return None
        for index in range(min(source_indexes, default=node_index), node_index):
            cells[index] = _choose_junction(index, source_indexes, bool(lanes[index])) + "─"
        cells[node_index : node_index + 1] = [STATUS_SYMBOLS[node["status"]] + " "]
        has_dependents = node["id"] in last_dependent_ids
        lanes[node_index : node_index + 1] = [node["id"] if has_dependents else None]
        rows.append("".join(cells).rstrip())
    return rows


def _find_free_lane(lanes: list[str | None], start_index: int) -> int:
    for index in range(start_index, len(lanes)):
        if not lanes[index]:
            return index
    return len(lanes)


def _choose_junction(index: int, source_indexes: list[int], lane_continues: bool) -> str:
    """Return the character where the horizontal line to a node meets the lane `index`."""
    if index not in source_indexes:
        return "│" if lane_continues else "─"
    if index == source_indexes[0]:
        return "├" if lane_continues else "╰"
    return "┼" if lane_continues else "┴"
