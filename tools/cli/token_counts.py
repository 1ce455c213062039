"""The type of a command-line argument that is a number of tokens."""

import click


def _convert_token_count(text: str) -> int:
    from teamlog.infra.config import token_counts  # it imports the YAML parser

    token_count = token_counts.parse_token_count(text)
    if not token_count:
        raise click.BadParameter(f"{text!r} is not {token_counts.TOKEN_COUNT_FORMAT}.")
    return token_count


TOKEN_COUNT = click.types.FuncParamType(_convert_token_count)
TOKEN_COUNT.name = "tokens"
