"""Turns the responses in a transcript into `UsageRecorded` events, counting each response once.

A resumed or forked conversation repeats earlier responses, and a transcript is read again after a
crash. Each response id is therefore a lookup key of the log, which needs no memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from teamlog.domain import key_prefixes
from teamlog.domain.events.base import Event
from teamlog.domain.events.usage import UsageRecorded
from teamlog.domain.history import TeamHistory
from teamlog.domain.records import Frozen
from teamlog.domain.state.usage import UsageCursor
from teamlog.domain.usage import budgets

_MAX_RESPONSES_PER_EVENT = 1000
_CONTINUATION_SUFFIX = "+"


class Response(Frozen):
    """The tokens of one model response. See `UsageRecorded` for the fields."""

    id: str
    route_id: str | None
    model: str | None
    at: str
    day_ends_at: str
    input: int
    cached: int
    cache_written: int
    output: int
    is_continuation: bool = False  # it has only the output that a recorded response has gained


def list_unrecorded_responses(
    history: TeamHistory, responses: Iterable[Response]
) -> list[Response]:
    """Return the part of `responses` that the log does not have."""
    unrecorded = []
    for response in responses:
        key = response.id
        recorded_output = 0
        while position := history.find_position(f"{key_prefixes.RESPONSE}{key}"):
            recorded_output += history.get_event(position, UsageRecorded).output_by_response[key]
            key += _CONTINUATION_SUFFIX
        if key == response.id:
            unrecorded.append(response)
        elif response.output > recorded_output:
            continuation = replace(
                response,
                id=key,
                input=0,
                cached=0,
                cache_written=0,
                output=response.output - recorded_output,
                is_continuation=True,
            )
            unrecorded.append(continuation)
    return unrecorded


def create_usage_events(
    agent_id: str, responses: list[Response], cursor: UsageCursor
) -> Iterator[UsageRecorded]:
    """Yield one event for each route, model and day of `responses`, which end at `cursor`."""
    groups: dict[tuple[str | None, str | None, str], list[Response]] = {}
    for response in sorted(responses, key=lambda response: response.at):
        group_key = (response.route_id, response.model, response.day_ends_at)
        groups.setdefault(group_key, []).append(response)
    for group in sorted(groups.values(), key=lambda group: group[-1].at):
        for start in range(0, len(group), _MAX_RESPONSES_PER_EVENT):
            yield _sum_responses(agent_id, group[start : start + _MAX_RESPONSES_PER_EVENT], cursor)


def _sum_responses(agent_id: str, responses: list[Response], cursor: UsageCursor) -> UsageRecorded:
    last_response = responses[-1]
    return UsageRecorded(
        agent_id=agent_id,
        route_id=last_response.route_id,
        job_id=None,
        model=last_response.model,
        at=last_response.at,
        day_ends_at=last_response.day_ends_at,
        input=sum(response.input for response in responses),
        cached=sum(response.cached for response in responses),
        cache_written=sum(response.cache_written for response in responses),
        output=sum(response.output for response in responses),
        response_count=sum(not response.is_continuation for response in responses),
        output_by_response={response.id: response.output for response in responses},
        transcript=cursor.transcript,
        offset=cursor.offset,
        context_tokens=cursor.context_tokens,
        context_window=cursor.context_window,
    )


def _get_storable_model(history: TeamHistory, usage: UsageRecorded) -> str | None:
    """A profile can name the model, and none of its values may be stored."""
    if usage.agent_id not in history.team.agents:
        return usage.model
    definition = history.get_agent_definition(usage.agent_id)
    return definition.model if definition.profile else usage.model


def record_usage(
    history: TeamHistory, agent_id: str, responses: Iterable[Response], cursor: UsageCursor
) -> Iterator[Event]:
    """Store the new ones of `responses`, and report each budget that they take past a threshold."""
    unrecorded = list_unrecorded_responses(history, responses)
    for usage in create_usage_events(agent_id, unrecorded, cursor):
        job_id = budgets.find_charged_job_id(history, usage.route_id)
        previous_budgets = budgets.list_budgets_of_work(history.team, agent_id, job_id, usage.at)
        yield replace(usage, job_id=job_id, model=_get_storable_model(history, usage))
        current_budgets = budgets.list_budgets_of_work(history.team, agent_id, job_id, usage.at)
        for previous, current in zip(previous_budgets, current_budgets, strict=True):
            yield from budgets.report_threshold(history.team, previous.spent, current)
