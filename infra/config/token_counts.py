"""Reads a number of tokens, as people write one."""

import re
from decimal import Decimal

from teamlog.infra.config.yaml_fields import YamlMapping

TOKEN_COUNT_FORMAT = "a number of tokens, such as 2000000, 2,000,000, 500k or 2.5M"

_GROUPED_DIGITS = re.compile(r"\d{1,15}|\d{1,3}([,_ ]\d{3}){1,4}")
_SCALED_NUMBER = re.compile(r"(\d{1,6}(?:\.\d{1,3})?) ?([kmb])")
_FACTOR_BY_SUFFIX = {"k": 10**3, "m": 10**6, "b": 10**9}


def parse_token_count(text: str) -> int | None:
    """Return the positive number in `text`, or None if it is not in `TOKEN_COUNT_FORMAT`."""
    text = text.strip().lower()
    if _GROUPED_DIGITS.fullmatch(text):
        return int(re.sub(r"\D", "", text)) or None
    if match := _SCALED_NUMBER.fullmatch(text):
        return int(Decimal(match[1]) * _FACTOR_BY_SUFFIX[match[2]]) or None
    return None


def read_token_count(mapping: YamlMapping, field: str) -> int | None:
    text = mapping.get(field, str)
    if text is None:
        return None
    token_count = parse_token_count(text)
    if not token_count:
        raise mapping.create_error(field, f"it must be {TOKEN_COUNT_FORMAT}")
    return token_count
