"""Commands that list, wait for, answer and cancel routes."""

from __future__ import annotations

from typing import IO, TYPE_CHECKING

import click
import orjson

from teamlog.domain.errors import create_argument_error
from teamlog.tools.cli.commands.messages import read_text, split_comma_separated
from teamlog.tools.cli.context import SECONDS, Context, define_command, ignore_options
from teamlog.tools.formatting.routes import (
    print_changed_routes,
    print_collected_results,
    print_route_tree,
    print_stuck_list,
    print_wait_results,
)

if TYPE_CHECKING:
    from teamlog.projections.replies.routes import (
        AcknowledgeIdleReply,
        CancelRouteReply,
        CollectReply,
        MuteStuckReply,
        ReportResultReply,
        RouteListReply,
        StuckListReply,
        WaitReply,
    )


@define_command("routes", print_route_tree)
@click.option("--all", "include_settled", is_flag=True, help="Include settled routes.")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    default=1000,
    help="Show the newest N routes. Default: 1,000.",
)
def show_routes(context: Context, include_settled: bool, limit: int) -> RouteListReply:
    """Show the open routes, and what each is waiting for."""

    def read_from_log() -> RouteListReply:
        from teamlog.domain.commands.routes import ListRoutes
        from teamlog.infra.queries import teams

        repository = context.open_repository()
        stream = context.correct_liveness(repository.select_stream(context.team_id))
        command = ListRoutes(all=include_settled, limit=limit)
        return teams.list_routes(repository, stream, command, "operator")

    return context.run_query("routes", read_from_log, all=include_settled, limit=limit)


@define_command("wait", print_wait_results)
@click.argument("targets", nargs=-1, metavar="[ROUTE|AGENT]...")
@click.option("--task", "task_ids", multiple=True, help="Wait for the route of this task id.")
@click.option(
    "--need", type=click.IntRange(1, 10**9), help="The number of answers to wait for. Default: all."
)
@click.option("--timeout", "timeout_s", type=SECONDS, default=900, show_default=True)
def wait_for_answers(
    context: Context, targets: tuple[str, ...], task_ids: tuple[str, ...], **options: object
) -> WaitReply:
    """Wait for answers, and print them. Default: all of your pending routes."""
    target_names = split_comma_separated(targets)
    target_names += [_get_task_route_id(context, task_id) for task_id in task_ids]
    return context.send_command("wait", on=target_names, **options)


def _get_task_route_id(context: Context, task_id: str) -> str:
    from teamlog.infra.queries import teams

    repository = context.open_repository()
    return teams.find_task_route_id(repository, repository.select_stream(context.team_id), task_id)


@define_command("collect", print_collected_results)
@click.option(
    "--result-file", type=click.File("rb"), help="First report the result envelope in this file."
)
def collect_answers(context: Context, result_file: IO[bytes] | None) -> CollectReply:
    """Print the answers that you have not yet received."""
    if result_file:
        try:
            envelope = orjson.loads(read_text(result_file))
        except ValueError as error:
            raise create_argument_error(f"{result_file.name} is not JSON: {error}") from None
        report_reply = context.send_command("report_result", envelope=envelope)
        if not report_reply["ok"]:
            return report_reply
    return context.send_command("collect")


@define_command("cancel", print_changed_routes)
@click.argument("route", metavar="ROUTE|AGENT|MESSAGE")
@click.option(
    "--detach", is_flag=True, help="Keep the task running, but stop it from blocking its parent."
)
def cancel_route(context: Context, **options: object) -> CancelRouteReply:
    """Cancel a task and all tasks delegated from it."""
    return context.send_command("cancel", **options)


def _print_answer_result(reply: ReportResultReply) -> None:
    click.echo(f"answered {reply['route_id']} → {reply['receiver']}")


@define_command("answer", _print_answer_result)
@click.argument("route")
@click.argument("text_parts", nargs=-1, required=True, metavar="TEXT...")
def answer_question(context: Context, route: str, text_parts: tuple[str, ...]) -> ReportResultReply:
    """Answer a question from an agent."""
    return context.send_command("report_result", route=route, summary=" ".join(text_parts))


@define_command("stuck-list", print_stuck_list)
def show_stuck_list(context: Context) -> StuckListReply:
    """Show the routes and agents that cannot progress without intervention."""

    def read_from_log() -> StuckListReply:
        from teamlog.infra.queries import teams

        return teams.list_stuck_work(context.read_corrected_stream().team, "operator")

    return context.run_query("stuck-list", read_from_log)


def _print_muted_routes(reply: MuteStuckReply) -> None:
    print_changed_routes({"ok": reply["ok"], "status": "muted", "routes": reply["routes"]})


@define_command("stuck-cancel", _print_muted_routes)
@click.argument("agent")
@ignore_options("--alert-type", takes_value=True)
def mute_agent_routes(context: Context, agent: str) -> MuteStuckReply:
    """Mute nudges and reports for the routes currently assigned to an agent."""
    return context.send_command("stuck-cancel", agent_id=agent)


def _print_idle_acknowledgement(_: AcknowledgeIdleReply) -> None:
    click.echo("No idle reminder for 30 minutes.")


@define_command("acknowledge-idle", _print_idle_acknowledgement)
def acknowledge_idle(context: Context) -> AcknowledgeIdleReply:
    """Mute the leader's idle reminder for 30 minutes."""
    return context.send_command("acknowledge-idle")
