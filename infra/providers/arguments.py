"""Reads options from the command line of a CLI."""

from argparse import ArgumentError, ArgumentParser
from collections.abc import Sequence


def extract_option(arguments: Sequence[str], *names: str) -> tuple[list[str], list[str]]:
    """Return the values of the option that has these `names`, and the remaining `arguments`.

    If the option lacks its value, nothing is extracted, so that the CLI reports the error.
    """
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(*names, dest="values", action="append", default=[])
    try:
        parsed, remaining = parser.parse_known_args(arguments)
    except ArgumentError:
        return [], list(arguments)
    return parsed.values, remaining
