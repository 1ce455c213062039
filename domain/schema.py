"""Validates plain data against type hints, and converts the hints to JSON Schema."""

from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from keyword import iskeyword
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from teamlog.domain.errors import create_argument_error

T = TypeVar("T")

_Validator = Callable[[Any], bool]

_JSON_TYPES: dict[Any, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    dict: "object",
    NoneType: "null",
}
_TYPE_DESCRIPTIONS: dict[Any, str] = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    dict: "a mapping",
    object: "anything",
    NoneType: "null",
}
_MAX_FLOAT = 1e9  # exclusive


def _list_union_members(hint: Any) -> list[Any]:
    """Return the members of `hint`, or an empty list if it is not a union."""
    if get_origin(hint) in (Union, UnionType):
        return list(get_args(hint))
    return []


def _get_scalar_types(hint: Any) -> set[type]:
    """Return the types of which every value matches `hint`, with no further validation."""
    members = _list_union_members(hint) or [hint]
    return {member for member in members if member in (str, int, bool, NoneType)}


def matches_type(value: object, hint: Any) -> bool:
    """Return whether `value` matches `hint`. A `float` must be at least 0 and less than 1e9."""
    return _build_validator(hint)(value)


@cache
def _build_validator(hint: Any) -> _Validator:
    if hint is float:
        return lambda value: type(value) in (int, float) and 0 <= value < _MAX_FLOAT
    if hint is object or hint is Any:
        return lambda _: True
    if isinstance(hint, type):
        return lambda value: type(value) is hint
    if get_origin(hint) is Literal:
        return get_args(hint).__contains__
    validators = [_build_validator(argument) for argument in get_args(hint)]
    if _list_union_members(hint):
        scalar_types = _get_scalar_types(hint)
        return lambda value: (
            type(value) in scalar_types or any(is_valid(value) for is_valid in validators)
        )
    if get_origin(hint) is list:
        is_valid_item = validators[0]
        return lambda value: isinstance(value, list) and all(map(is_valid_item, value))
    is_valid_key, is_valid_value = validators
    return lambda value: (
        isinstance(value, dict)
        and all(map(is_valid_key, value))
        and all(map(is_valid_value, value.values()))
    )


def describe_type(hint: Any) -> str:
    """Return a description of `hint` that completes the sentence "It must be ..."."""
    if members := _list_union_members(hint):
        return " or ".join(describe_type(member) for member in members if member is not NoneType)
    if get_origin(hint) is Literal:
        return "one of " + ", ".join(get_args(hint))
    if get_origin(hint) is list:
        return f"a list (each {describe_type(get_args(hint)[0])})"
    return _TYPE_DESCRIPTIONS[get_origin(hint) or hint]


def build_json_schema(hint: Any, include_null: bool = False) -> dict[str, Any]:
    """Return the JSON Schema of `hint`. A union's None is omitted unless `include_null` is set."""
    if members := _list_union_members(hint):
        schemas = [
            build_json_schema(member)
            for member in members
            if include_null or member is not NoneType
        ]
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    if get_origin(hint) is Literal:
        return {"type": "string", "enum": list(get_args(hint))}
    if get_origin(hint) is list:
        return {"type": "array", "items": build_json_schema(get_args(hint)[0])}
    if hint is object:
        return {}
    return {"type": _JSON_TYPES[get_origin(hint) or hint]}


def inspect_fields(record_type: type) -> tuple[dict[str, Any], list[str]]:
    """Return a dataclass's type hints by field name, and the names of the required fields.

    The trailing underscore of a field that is named after a Python keyword is removed.
    """
    assert is_dataclass(record_type)
    fields_by_name = {field.name.removesuffix("_"): field for field in fields(record_type)}
    hints = {name: field.type for name, field in fields_by_name.items()}
    required_names = [name for name, field in fields_by_name.items() if field.default is MISSING]
    return hints, required_names


@cache
def _build_field_validators(
    record_type: type,
) -> tuple[dict[str, _Validator], dict[str, set[type]], set[str]]:
    """Return the validators and the scalar types by field name, and the required fields' names."""
    hints, required_names = inspect_fields(record_type)
    validators = {name: _build_validator(hint) for name, hint in hints.items()}
    scalar_types = {name: _get_scalar_types(hint) for name, hint in hints.items()}
    return validators, scalar_types, set(required_names)


def list_field_errors(
    record_type: type, data: dict[str, Any], field_label: str = "an argument"
) -> list[str]:
    """Return an error message for each missing, unknown or mistyped field in `data`.

    `field_label` completes the message for an unknown field: "`name` is not ...".
    """
    validators, scalar_types, required_names = _build_field_validators(record_type)
    errors = []
    if not data.keys() >= required_names:
        errors = [f"`{name}` is missing" for name in sorted(required_names - data.keys())]
    for name, value in data.items():
        if name not in scalar_types:
            errors.append(f"`{name[:64]}` is not {field_label}")
        elif type(value) not in scalar_types[name] and not validators[name](value):
            hints, _ = inspect_fields(record_type)
            errors.append(f"`{name}` must be {describe_type(hints[name])}")
    return errors


def build_record(record_type: type[T], data: dict[str, Any]) -> T:
    """Construct a `record_type` from `data`. Raise `ValidationError` if `data` is invalid."""
    if errors := list_field_errors(record_type, data):
        raise create_argument_error("; ".join(errors))
    arguments = {f"{name}_" if iskeyword(name) else name: value for name, value in data.items()}
    return record_type(**arguments)
