"""Commands that read the log. They write nothing, and need no coordinator."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click
import orjson

from teamlog.domain.errors import TeamlogError
from teamlog.tools.cli.context import Context, ReplyT, define_command
from teamlog.tools.formatting.log import (
    format_event_line,
    print_diagnosis,
    print_replay,
    print_timeline,
)
from teamlog.tools.formatting.terminal import print_json, print_note
from teamlog.tools.time_arguments import parse_log_point

if TYPE_CHECKING:
    from teamlog.infra.log.reader import TeamReader
    from teamlog.infra.log.search import EventQuery
    from teamlog.infra.log.stream import Stream
    from teamlog.projections.replies.diagnostics import (
        DiagnosisReply,
        ExplanationReply,
        ReplayReply,
        StateDiffReply,
    )

_DEFAULT_TERMINAL_LIMIT = 50
_FOLLOW_INTERVAL_S = 0.05

SINCE_OPTION = click.option(
    "--since",
    metavar="WHEN",
    help="The start of the range: a position, 2h, yesterday 14:00, or ISO 8601.",
)
UNTIL_OPTION = click.option("--until", metavar="WHEN", help="The end of the range.")


def _query_stream(context: Context, build_reply: Callable[[Stream], ReplyT]) -> ReplyT:
    """Apply `build_reply` to the team's stream, retrying if the projections must be rebuilt."""
    repository = context.open_repository()
    return repository.retry_after_rebuild(
        lambda: build_reply(repository.select_stream(context.team_id, must_be_started=False))
    )


@define_command("events")
@click.option(
    "--type", "types", multiple=True, metavar="GLOB", help="An event type, such as 'message.*'."
)
@click.option("--agent", "agents", multiple=True)
@click.option("--message", "messages", multiple=True, metavar="ID")
@click.option("--route", "routes", multiple=True, metavar="ID")
@SINCE_OPTION
@UNTIL_OPTION
@click.option(
    "--limit",
    type=click.IntRange(0, 1 << 62),
    help=f"Print the last N events. Default: {_DEFAULT_TERMINAL_LIMIT}, or all when piped.",
)
@click.option("--follow", "-f", is_flag=True, help="Keep printing events as they are stored.")
@click.option(
    "--schema", "show_schemas", is_flag=True, help="Print each event type's JSON Schema instead."
)
def show_events(
    context: Context, follow: bool, limit: int | None, show_schemas: bool, **filter_options: Any
) -> None:
    """Print the log's events, oldest first. With --json, one object per line."""
    if show_schemas:
        _print_schemas(filter_options["types"])
        return
    from teamlog.infra.log.reader import TeamReader

    reader = TeamReader(context.workspace, context.team_id, must_be_started=False)
    stream = reader.stream
    query = reader.repository.retry_after_rebuild(
        lambda: _build_query(stream, follow=follow, **filter_options)
    )
    if limit is None and sys.stdout.isatty() and query.since is None:
        limit = _DEFAULT_TERMINAL_LIMIT
    printed_version = _print_events(context, reader, query, after_position=0, limit=limit)
    while follow:
        time.sleep(_FOLLOW_INTERVAL_S)
        version = reader.run_query(lambda: stream.team.version)
        if version == printed_version:
            continue
        was_purged = version < printed_version
        printed_version = _print_events(
            context, reader, query, after_position=0 if was_purged else printed_version, limit=None
        )


def _build_query(
    stream: Stream,
    follow: bool,
    types: Sequence[str],
    agents: Sequence[str],
    messages: Sequence[str],
    routes: Sequence[str],
    since: str | None,
    until: str | None,
) -> EventQuery:
    """Return the query for the filter options. Raise if a filter names nothing in the log.

    With `follow`, only warn, because the name can appear later.
    """
    from teamlog.infra.log import filters
    from teamlog.infra.log.search import EventQuery

    def resolve_values(resolve: Callable[[Stream, str], str], values: Sequence[str]) -> list[str]:
        resolved_values = []
        for value in values:
            try:
                resolved_values.append(resolve(stream, value))
            except TeamlogError as error:
                if not follow:
                    raise
                print_note(f"{error.message} Waiting for it to appear.")
                resolved_values.append(value)
        return resolved_values

    start = parse_log_point(since)
    end = parse_log_point(until, end_of_day=True)
    filters.check_range(stream, since=start, until=None if follow else end)
    return EventQuery(
        types=resolve_values(filters.resolve_event_type, [pattern.lower() for pattern in types]),
        agents=resolve_values(filters.resolve_agent, agents),
        messages=resolve_values(filters.resolve_message, messages),
        routes=resolve_values(filters.resolve_route, routes),
        since=start,
        until=end,
    )


def _print_events(
    context: Context,
    reader: TeamReader,
    query: EventQuery,
    after_position: int,
    limit: int | None,
) -> int:
    """Print the events that match `query`, and return the version of the stream."""
    from teamlog.infra.log import search
    from teamlog.projections.views.log import build_event_view

    stream = reader.stream
    use_color = sys.stdout.isatty()
    records = reader.repository.retry_after_rebuild(
        lambda: search.find_records(stream, query, limit, after_position)
    )
    for record in records:
        view = build_event_view(record)
        if context.as_json:
            sys.stdout.buffer.write(orjson.dumps(view, option=orjson.OPT_APPEND_NEWLINE))
        else:
            print(format_event_line(view, use_color))
    sys.stdout.flush()
    return stream.team.version


def _print_schemas(patterns: tuple[str, ...]) -> None:
    """Print the schemas of the event types that match any of `patterns`, or by default all."""
    from fnmatch import fnmatchcase

    from teamlog.domain.events.base import EVENT_TYPES
    from teamlog.infra.log.filters import create_unknown_event_error
    from teamlog.tools import event_docs

    schemas = {}
    for pattern in patterns or ("*",):
        matching_names = [name for name in EVENT_TYPES if fnmatchcase(name, pattern.lower())]
        if not matching_names:
            raise create_unknown_event_error(pattern)
        for name in matching_names:
            schemas[name] = event_docs.build_event_schema(EVENT_TYPES[name])
    print_json(schemas)


@define_command("replay", print_replay)
@click.option("--at", metavar="WHEN", help="A position or a time. Default: now.")
@click.option(
    "--diff", "diff_start", metavar="WHEN", help="Show the changes since this position or time."
)
@click.argument("diff_end", required=False, metavar="[WHEN]")
def replay_log(
    context: Context, at: str | None, diff_start: str | None, diff_end: str | None
) -> ReplayReply | StateDiffReply:
    """Show the team's past state, or the changes between two points. Affects no pane."""
    from teamlog.infra.queries import diagnostics

    start = parse_log_point(diff_start)
    end = parse_log_point(at or diff_end, end_of_day=True)
    if start is None:
        return _query_stream(context, lambda stream: diagnostics.replay_team(stream, end))
    return _query_stream(context, lambda stream: diagnostics.diff_states(stream, start, end))


@define_command("why", print_timeline)
@click.argument("name", metavar="MESSAGE|ROUTE|AGENT|EPOCH|COMMIT")
def show_timeline(context: Context, name: str) -> ExplanationReply:
    """Show an item's events, what blocks it, and how to unblock it; or a commit's origin."""
    from teamlog.infra.queries import diagnostics

    def find_commit(revision: str) -> str | None:
        from teamlog.infra.git.repository import GitError

        try:
            return context.open_git().find_commit(revision)
        except GitError:  # the workspace need not be a repository
            return None

    def explain_subject(stream: Stream) -> ExplanationReply:
        corrected_stream = context.correct_liveness(stream)
        return diagnostics.explain_subject(corrected_stream, name, find_commit=find_commit)

    return _query_stream(context, explain_subject)


@define_command("diagnose", print_diagnosis)
def diagnose_team(context: Context) -> DiagnosisReply:
    """Explain everything in the team that is stuck."""
    from teamlog.infra.queries import diagnostics

    has_coordinator = context.query_coordinator("stuck-list") is not None
    return _query_stream(
        context,
        lambda stream: diagnostics.diagnose_team(context.correct_liveness(stream), has_coordinator),
    )
