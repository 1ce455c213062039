"""Reads a plan from YAML. Each error names its line, and is raised before anything starts."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from pathlib import Path
from unicodedata import normalize

from teamlog.domain import limits, names
from teamlog.domain.errors import TeamlogError
from teamlog.domain.plans.creation import PlanDefinition, Step
from teamlog.infra.config.command_fields import read_command, read_retries
from teamlog.infra.config.role_files import read_model, read_provider
from teamlog.infra.config.text_files import read_text
from teamlog.infra.config.token_counts import read_token_count
from teamlog.infra.config.yaml_fields import YamlMapping

_MAX_ID_CHARACTERS = 64


class PlanMapping(YamlMapping):
    """The fields of a plan, or of one of its nodes."""

    description = "the plan"
    max_characters = limits.MAX_PROMPT_BYTES
    error_reason = "bad_plan"


def parse_plan(path: Path, text: str | None) -> PlanMapping:
    """Parse `text`, or the file at `path` if `text` is None. Errors name `path` in either case."""
    plan = PlanMapping(path)
    if text is None:
        text = read_text(path, partial(plan.create_error, None))
    if not text.strip():
        raise plan.create_error(None, "the plan is empty; it needs a list of `nodes`")
    plan.parse_source(text)
    return plan


def read_plan(plan: PlanMapping, resolve_step: Callable[[Step], Step]) -> PlanDefinition:
    """Validate `plan`, and return it with its steps in topological order.

    `resolve_step` returns a step with the team's spelling of its agent names, or raises
    `TeamlogError` to reject it.
    """
    default_title = plan.get_text("name", default=plan.path.stem)
    title = plan.get_text("title", default=default_title)
    limit = _read_positive_number(plan, "limit", int)
    budget = _read_positive_number(plan, "budget", int)
    token_budget = read_token_count(plan, "token_budget")
    merge = plan.get("merge", bool, default=False)
    nodes = plan.get_mappings("nodes")
    plan.reject_unread_fields()
    if not 1 <= len(nodes) <= limits.MAX_PLAN_NODES:
        raise plan.create_error("nodes", f"it must list 1 to {limits.MAX_PLAN_NODES:,} nodes")
    if budget is not None and budget < len(nodes):
        raise plan.create_error("budget", f"{len(nodes)} nodes exceed a budget of {budget}")

    id_by_folded_id: dict[str, str] = {}
    for node in nodes:
        node_id = _read_node_id(node)
        if names.normalize_name(node_id) in id_by_folded_id:
            raise node.create_error("id", f"another node has the id {node_id}")
        id_by_folded_id[names.normalize_name(node_id)] = node_id
    steps = [_read_step(node, id_by_folded_id) for node in nodes]

    resolved_steps = []
    for node, step in zip(nodes, steps, strict=True):
        try:
            resolved_steps.append(resolve_step(step))
        except TeamlogError as error:
            raise node.create_error(_get_agent_field(step), error.message) from None
    sorted_steps = _sort_topologically(resolved_steps, nodes)
    return PlanDefinition(
        title=title,
        steps=sorted_steps,
        limit=limit,
        budget=budget,
        token_budget=token_budget,
        merge=merge,
    )


def _get_agent_field(step: Step) -> str:
    """Return the field at which to report an error about the agent of `step`."""
    if step.run:
        return "run"
    if step.agent:
        return "agent"
    if step.like:
        return "like"
    return "id"


def _read_positive_number(mapping: PlanMapping, field: str, expected_type: type) -> int | None:
    value: int | None = mapping.get(field, expected_type)
    if value is not None and value < 1:
        raise mapping.create_error(field, "it must be at least 1")
    return value


def _read_node_id(node: PlanMapping) -> str:
    node_id: str = node.get_text("id", default="")
    if not node_id.isprintable() or not 1 <= len(node_id) <= _MAX_ID_CHARACTERS or "," in node_id:
        problem = f"each node needs one, of up to {_MAX_ID_CHARACTERS} characters and no comma"
        raise node.create_error("id", problem)
    return node_id


def _suggest_node_id(unknown_id: str, id_by_folded_id: dict[str, str]) -> str:
    """Return a sentence that names the closest id, or "". Full-width letters match ASCII ones."""
    id_by_normalized_id = {
        normalize("NFKC", folded_id): node_id for folded_id, node_id in id_by_folded_id.items()
    }
    normalized_id = normalize("NFKC", names.normalize_name(unknown_id[:_MAX_ID_CHARACTERS]))
    matches = get_close_matches(normalized_id, id_by_normalized_id, n=1)
    return f" Did you mean {id_by_normalized_id[matches[0]]}?" if matches else ""


def _read_prerequisites(node: PlanMapping, id_by_folded_id: dict[str, str]) -> list[str]:
    """Return the distinct node ids in `after`, whose items may be comma-separated lists."""
    prerequisite_ids = []
    for item in node.get_names("after"):
        for name in re.split(r"\s*,\s*", item):
            if not name:
                continue
            if names.normalize_name(name) not in id_by_folded_id:
                suggestion_text = _suggest_node_id(name, id_by_folded_id)
                problem = f"there is no node {name[:64]!r}.{suggestion_text}"
                raise node.create_error("after", problem)
            prerequisite_ids.append(id_by_folded_id[names.normalize_name(name)])
    return list(dict.fromkeys(prerequisite_ids))


def _read_step(node: PlanMapping, id_by_folded_id: dict[str, str]) -> Step:
    prerequisite_ids = _read_prerequisites(node, id_by_folded_id)
    step = Step(
        id=_read_node_id(node),
        task=node.get_text("task", default=""),
        after=prerequisite_ids,
        agent=node.get("agent", str),
        like=node.get("like", str),
        provider=read_provider(node) if node.get("provider", str) else None,
        model=read_model(node, "model"),
        review=node.get("review", bool, default=False),
        deadline_s=_read_positive_number(node, "deadline_sec", float),
        run=read_command(node, "run"),
        check=read_command(node, "check"),
        retries=read_retries(node),
    )
    node.reject_unread_fields()
    if step.run:
        for field in ("task", "agent", "like", "provider", "model", "check", "retries"):
            if node.has_field(field):
                raise node.create_error(field, "a node that has `run` has no agent and no task")
    elif not step.task:
        raise node.create_error("task", f"the node {step.id} needs one, or a `run`")
    if len(step.after) > limits.MAX_PREREQUISITES:
        problem = f"it names more than {limits.MAX_PREREQUISITES}, which is the limit"
        raise node.create_error("after", problem)
    agent_selectors = [value for value in (step.agent, step.like, step.provider) if value]
    if len(agent_selectors) > 1 or (step.agent and step.model):
        problem = "give an `agent`, or a `like` or `provider` for an executor"
        raise node.create_error("agent", problem)
    if step.provider == "command":
        raise node.create_error("provider", "use `like`, and name an agent that has a `command`")
    return step


def _sort_topologically(steps: list[Step], nodes: list[PlanMapping]) -> list[Step]:
    """Return `steps` in file order, except that each follows its prerequisites.

    `nodes` has the source of each step, for the error about a cycle.
    """
    index_by_id = {step.id: index for index, step in enumerate(steps)}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for index, step in enumerate(steps):
        prerequisite_indexes = [index_by_id[prerequisite_id] for prerequisite_id in step.after]
        sorter.add(index, *prerequisite_indexes)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle_indexes = error.args[1]
        cycle = " → ".join(steps[index].id for index in cycle_indexes)
        first_node = nodes[cycle_indexes[0]]
        raise first_node.create_error("after", f"these wait for each other: {cycle}") from None

    sorted_steps = []
    ready_heap: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heappush(ready_heap, index)
        next_index = heappop(ready_heap)
        sorted_steps.append(steps[next_index])
        sorter.done(next_index)
    return sorted_steps
