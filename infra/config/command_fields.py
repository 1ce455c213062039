"""Reads the shell commands of TEAM.md, role files and plans."""

from teamlog.domain import limits
from teamlog.domain.changes.checks import validate_command
from teamlog.domain.errors import TeamlogError
from teamlog.infra.config.yaml_fields import YamlMapping

_NO_COMMAND = "none"


def read_command(mapping: YamlMapping, field: str, default: str | None = None) -> str | None:
    """Return the command in `field`, `default` if it is missing, or None if it is `none`."""
    command: str | None = mapping.get_text(field)
    if command is None:
        return default
    if command.lower() == _NO_COMMAND:
        return None
    if command.lower() in ("true", "false", "yes", "no", "on", "off"):
        problem = f"it is a shell command, and not a switch; write one, or `{_NO_COMMAND}`"
        raise mapping.create_error(field, problem)
    _validate_command(mapping, field, command)
    return command


def read_named_commands(mapping: YamlMapping, field: str) -> dict[str, str] | None:
    commands: dict[str, str] | None = mapping.get(field, dict[str, str])
    for command in (commands or {}).values():
        _validate_command(mapping, field, command)
    return commands


def _validate_command(mapping: YamlMapping, field: str, command: str) -> None:
    try:
        validate_command(command, field)
    except TeamlogError as error:
        raise mapping.create_error(field, error.message) from None


def read_retries(mapping: YamlMapping, default: int | None = None) -> int | None:
    retries: int | None = mapping.get("retries", int, default=default)
    if retries is not None and not 0 <= retries <= limits.MAX_CHECK_RETRIES:
        raise mapping.create_error("retries", f"it must be from 0 to {limits.MAX_CHECK_RETRIES}")
    return retries
