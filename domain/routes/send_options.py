"""Validation of the combination of options in a `SendMessage` command."""

from teamlog.domain import limits
from teamlog.domain.commands.messages import SendMessage
from teamlog.domain.errors import ValidationError, create_argument_error

_WORK_OPTIONS = ("check", "retries", "base")
_ROUTE_OPTIONS = ("re", "for", "after", "job", "until answered", *_WORK_OPTIONS)
# Option: the options that it excludes. The names appear in error messages.
_CONFLICTING_OPTIONS = {
    "re": ("for", "after", "deadline", "return detach", "several recipients", *_WORK_OPTIONS),
    "return transfer": (
        "re",
        "after",
        "deadline",
        "several recipients",
        "until answered",
        *_WORK_OPTIONS,
    ),
    "return detach": ("for",),
    "job": ("re", "return transfer", "kind ask"),
    "base": ("kind ask",),
    "return none": _ROUTE_OPTIONS,
    "kind fyi": (*_ROUTE_OPTIONS, "return self", "return detach", "return transfer"),
}


def check_send_options(command: SendMessage, is_fan_out: bool) -> None:
    """Raise `ValidationError` if options of `command` conflict or exceed a limit.

    `is_fan_out` is whether the command has several recipients.
    """
    is_set = {
        "re": command.re is not None,
        "for": command.for_ is not None,
        "after": bool(command.after),
        "deadline": command.deadline_s is not None,
        "job": command.job is not None,
        "check": command.check is not None,
        "retries": command.retries is not None,
        "base": command.base is not None,
        "several recipients": is_fan_out,
        "kind ask": command.kind == "ask",
        "kind fyi": command.kind == "fyi",
        "until answered": command.until == "answered",
        f"return {command.return_}": True,
    }
    for option, excluded_options in _CONFLICTING_OPTIONS.items():
        if not is_set.get(option):
            continue
        for excluded_option in excluded_options:
            if is_set.get(excluded_option):
                raise ValidationError(
                    reason="bad_arguments",
                    message=f"{option} cannot be combined with {excluded_option}.",
                    action="Leave one out.",
                )
    if command.role and not command.job:
        raise ValidationError(
            reason="bad_arguments", message="`role` requires `job`.", action="Name the job too."
        )
    if not 0 <= (command.retries or 0) <= limits.MAX_CHECK_RETRIES:
        raise create_argument_error(f"`retries` must be from 0 to {limits.MAX_CHECK_RETRIES}")
    if len(command.after or ()) > limits.MAX_PREREQUISITES:
        raise ValidationError(
            reason="too_many_prerequisites",
            message=(
                f"`after` names more than {limits.MAX_PREREQUISITES} routes, which is the limit."
            ),
            action="Join them in steps.",
        )
