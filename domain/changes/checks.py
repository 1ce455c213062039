"""Which command checks a task. Commands run outside any sandbox, so each needs consent."""

from teamlog.domain import limits
from teamlog.domain.errors import AuthorizationError, create_argument_error
from teamlog.domain.events.routes import RouteOpened
from teamlog.domain.history import TeamHistory
from teamlog.domain.state.agents import COORDINATOR
from teamlog.domain.state.routes import Route
from teamlog.domain.teams import consent


def validate_command(command: str, field_name: str) -> None:
    """Raise `ValidationError` unless `command` can be passed to a shell."""
    if not command.strip() or "\0" in command:
        raise create_argument_error(f"`{field_name}` must be a shell command")
    if len(command) > limits.MAX_COMMAND_CHARACTERS:
        raise create_argument_error(
            f"`{field_name}` is over the limit of {limits.MAX_COMMAND_CHARACTERS:,} characters"
        )


def list_configured_checks(history: TeamHistory) -> dict[str, str]:
    """Return the commands of the team's files, by each name and text that selects one."""
    team = history.team
    named_checks = team.config.checks or {}
    commands = [team.config.check, *named_checks.values()]
    commands += [history.get_agent_definition(agent.id).check for agent in team.list_members()]
    return {command: command for command in commands if command} | named_checks


def resolve_check(history: TeamHistory, reference: str, is_from_operator: bool) -> str:
    """Return the configured command that `reference` selects, or else the operator's own command.

    Raise `AuthorizationError` if any other caller names a command that is not configured.
    """
    configured_checks = list_configured_checks(history)
    if reference.strip() in configured_checks:
        return configured_checks[reference.strip()]
    if is_from_operator:
        validate_command(reference, "check")
        return reference
    choices = ", ".join(f"`{name}`" for name in configured_checks) or "none"
    raise AuthorizationError(
        reason="check_not_configured",
        message=f"Only the operator can supply a command, and {reference[:100]!r} is not a check "
        f"of the team's files. The configured checks are: {choices}.",
        action="Select one of those, or ask the person to add it to `checks` in TEAM.md.",
    )


def is_command_permitted(history: TeamHistory, route: Route, command: str) -> bool:
    """Return whether `command` has a grant, or was given for `route` since any import."""
    team = history.team
    if consent.is_command_granted(team, command):
        return True
    requested_position = route.opened_position
    parent = history.find_route(route.parent)
    if parent and parent.owner == COORDINATOR:  # a plan stores its commands when it starts
        requested_position = parent.opened_position
    return command == route.check and requested_position > team.imported_position


def get_retry_limit(history: TeamHistory, route: Route) -> int:
    """Return how often a failed check of `route` goes back to its owner."""
    retries = history.get_event(route.opened_position, RouteOpened).retries
    if retries is None and route.owner in history.team.agents:
        retries = history.get_agent_definition(route.owner).retries
    return limits.DEFAULT_CHECK_RETRIES if retries is None else retries
