"""Formats agent statuses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from teamlog.tools.formatting.terminal import format_detail_and_action, join_nonempty, print_table

if TYPE_CHECKING:
    from teamlog.projections.views.changes import DivergenceView
    from teamlog.projections.views.teams import AgentView


def print_agents(agents_by_name: Mapping[str, AgentView]) -> None:
    rows = []
    for name, agent in agents_by_name.items():
        provider_and_host = join_nonempty(" on ", [agent["provider"], agent["host"]])
        explanation = format_detail_and_action(agent["detail"], agent["action"])
        description = explanation or _describe_activity(agent)
        rows.append((name, provider_and_host, agent["status"], description))
    print_table(rows, status_column=2)


def _describe_activity(agent: AgentView) -> str:
    parts: list[str | None] = [agent["role"]]
    if agent["serves"]:
        parts.append(f"on {agent['serves']}")
    if agent["reserved_by"]:
        parts.append(f"for {agent['reserved_by']}")
    if agent["handoff"]:
        parts.append(f"handing off ({agent['handoff']})")
    if agent["branch"]:
        parts.append(f"branch {agent['branch']}")
    if "git" in agent:
        parts.append(format_divergence(agent["git"]))
    parts.append(agent["note"])
    return join_nonempty("; ", parts)


def format_divergence(view: DivergenceView) -> str:
    """Return text such as "2 ahead, dirty, conflicts with main", or "" if there is nothing."""
    parts = []
    if view["ahead"]:
        parts.append(f"{view['ahead']:,} ahead")
    if view["behind"]:
        parts.append(f"{view['behind']:,} behind")
    if view["dirty"]:
        parts.append("dirty")
    conflicts = list(view["conflicts"])
    if view["conflicts_with_target"]:
        conflicts.insert(0, view["target"])
    if conflicts:
        parts.append(f"conflicts with {' and '.join(conflicts)}")
    return ", ".join(parts)
