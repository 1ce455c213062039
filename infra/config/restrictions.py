"""Reads a role file's restrictions, in the field and tool names of teamlog or of any CLI.

All of them are reduced to a list of teamlog's tool categories and a permission mode.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from teamlog.domain import names
from teamlog.infra.config.yaml_fields import YamlMapping
from teamlog.infra.providers import CLI_PROVIDERS
from teamlog.infra.providers.tool_names import RESTRICTABLE_TOOLS

_ALLOW_FIELDS = ("tools", "allowed_tools", "available_tools", "enabled_tools", "core_tools")
_DENY_FIELDS = (
    "disallowed_tools",
    "denied_tools",
    "deny_tools",
    "disabled_tools",
    "exclude_tools",
    "excluded_tools",
    "blocked_tools",
    "forbidden_tools",
)
_MODE_FIELDS = ("permission_mode", "approval_mode", "sandbox_mode")
_SKIP_FIELD = "dangerously_skip_permissions"
_RESTRICTION_FIELD = re.compile(
    r"tools?(_|$)|permis|sandbox|approv|(?<!sh)allow|deny|denied|forbid|restrict|read_?only"
    r"|^(shell|bash|network|network_access|write)$"
)
_APPROXIMATED_MODES = ("accept_edits", "auto_edit", "auto", "dont_ask")
_MODE_BY_NAME = {
    **dict.fromkeys(("plan", "read_only"), "read_only"),
    **dict.fromkeys(("default", "manual", "ask", "restricted", "workspace_write"), "ask"),
    **dict.fromkeys(_APPROXIMATED_MODES, "ask"),
    **dict.fromkeys(("bypass_permissions", "bypass", "yolo", "danger_full_access"), "skip"),
}
_READ_ONLY_TOOLS = {"fs_read", "fs_list", "git_diff", "network", "mcp_team"}

_CATEGORIES = (*RESTRICTABLE_TOOLS, "git_diff", "mcp_team")
_BUILTIN_TOOLS = (
    "agent",
    "task",
    "skill",
    "todo",
    "todowrite",
    "slashcommand",
    "askuserquestion",
    "enterplanmode",
    "exitplanmode",
    "lsp",
)


def _map_provider_tools() -> dict[str, list[str]]:
    """Map the lowercase name of each CLI's tool to a list of its category."""
    categories_by_name = {}
    toolkits = [provider.toolkit for provider in CLI_PROVIDERS.values() if provider.toolkit]
    for toolkit in toolkits:
        for category in RESTRICTABLE_TOOLS:
            for name in toolkit.list_allowed_names([category]):
                categories_by_name[name.lower()] = [category]
    return categories_by_name


_TOOL_CATEGORIES = {
    **_map_provider_tools(),
    **{name: ["provider_builtin"] for name in _BUILTIN_TOOLS},
    **{name: ["execute_bash"] for name in ("shell", "execute", "bashoutput", "killshell")},
    **{category: [category] for category in _CATEGORIES},
    "search": ["fs_read", "fs_list"],
    "ls": ["fs_list"],
    "multiedit": ["fs_write"],
    "notebookread": ["fs_read"],
    "web": ["network"],
    "*": list(RESTRICTABLE_TOOLS),
}
# These tools can do less than their category, so allowing one does not allow the category.
_PARTIAL_TOOL = re.compile(
    r"notebook\w+|enterworktree|(google_)?web_?search|bashoutput|kill\w+|\w+_bash(?<!execute_bash)"
    r"|\w+_background_\w+"
)
_LIST_ITEM = re.compile(r"[^\s,;()]+(?:\([^)]*\))?")
_GIT_DIFF = re.compile(r"(bash|shell|run_shell_command)\(git diff([: ]\*)?\)")


@dataclass(frozen=True)
class Restrictions:
    """The combined tool and permission settings of a role."""

    tools: list[str] | None  # the allowed categories; None if there is no restriction
    skip_permissions: bool
    asks_permission: bool
    denied_tools: set[str]  # the categories that a deny list names
    tools_field: str  # for error messages
    warnings: list[str]


def read_restrictions(role: YamlMapping, skip_by_default: bool) -> Restrictions:
    """Return the intersection of every restriction in `role`."""
    warnings: list[str] = []
    allowed_sets: dict[str, set[str]] = {}
    denied_tools: set[str] = set()
    for field in _ALLOW_FIELDS:
        tool_names = _read_tool_names(role, field)
        if tool_names is not None:
            allowed_sets[field] = _map_allowed_tools(role, field, tool_names, warnings)
    for field in _DENY_FIELDS:
        if tool_names := _read_tool_names(role, field):
            for name in tool_names:
                denied_tools.update(_get_categories(role, field, name))
            if "mcp_team" in denied_tools:
                raise role.create_error(field, "the team's own tools cannot be withheld")
            allowed_sets[field] = set(_CATEGORIES) - denied_tools
            if denied_tools & {"execute_bash", "fs_read", "fs_list"}:
                allowed_sets[field].discard("git_diff")

    modes = _read_modes(role, warnings)
    for field, mode in modes.items():
        if mode == "read_only":
            allowed_sets[field] = _READ_ONLY_TOOLS
    skip_values = {mode == "skip" for mode in modes.values()}
    skip_permissions = role.get(_SKIP_FIELD, bool)
    if skip_permissions is not None:
        skip_values.add(skip_permissions)
    if len(skip_values) > 1:
        field = next(iter(modes))
        raise role.create_error(field, "another field says the opposite about skipping permissions")

    tools = None
    if allowed_sets:
        allowed_tools = set.intersection(*allowed_sets.values())
        if not allowed_sets.keys() & _ALLOW_FIELDS:
            allowed_tools -= {"git_diff", "mcp_team"}  # neither is granted unless a list names it
        tools = sorted(allowed_tools)
    return Restrictions(
        tools=tools,
        skip_permissions=next(iter(skip_values), skip_by_default),
        asks_permission=bool(modes) and skip_values == {False},
        denied_tools=denied_tools,
        tools_field=next(reversed(allowed_sets), "tools"),
        warnings=warnings,
    )


def reject_unread_restrictions(mapping: YamlMapping) -> None:
    """Raise `ValidationError` for a field that looks like a restriction, and has not been read."""
    known_fields = ("allow", "deny", *_ALLOW_FIELDS, *_DENY_FIELDS, *_MODE_FIELDS)
    for field in mapping.list_unread_fields():
        is_anagram_of_tools = sorted(field) == sorted("tools")  # a likely typo
        if _RESTRICTION_FIELD.search(field) or is_anagram_of_tools:
            suggestion = names.format_suggestion(field, known_fields)
            problem = (
                "this restriction would not be enforced; in a role file, use `deny`, `tools`, "
                f"`disallowed_tools` or `permission_mode`.{suggestion}"
            )
            raise mapping.create_error(field, problem)


def _read_tool_names(role: YamlMapping, field: str) -> list[str] | None:
    """Return the lowercase tool names in `field`, a list or a string, or None if it is unset."""
    value = role.get(field, list[str] | str)
    if value is None:
        if field in _ALLOW_FIELDS and role.has_field(field):
            raise role.create_error(
                field, "it is empty; write [] for no tools, or remove it for all"
            )
        return None
    text = value if isinstance(value, str) else ",".join(value)
    return _LIST_ITEM.findall(text.lower())


def _map_allowed_tools(
    role: YamlMapping, field: str, tool_names: Iterable[str], warnings: list[str]
) -> set[str]:
    """Return the categories that `tool_names` allows. Add withheld tools to `warnings`."""
    allowed: set[str] = set()
    partial_tools: dict[str, str] = {}
    for name in tool_names:
        if _GIT_DIFF.fullmatch(name):
            categories = ["git_diff"]
        else:
            categories = _get_categories(role, field, name)
        is_builtin = categories == ["provider_builtin"] and name != "provider_builtin"
        if is_builtin or _PARTIAL_TOOL.fullmatch(name):
            partial_tools[name] = categories[0]
        else:
            allowed.update(categories)
    for name, category in partial_tools.items():
        if category not in allowed:
            warnings.append(f"`{field}`: {name} is withheld, since it comes only with {category}.")
    return allowed


def _get_categories(role: YamlMapping, field: str, name: str) -> list[str]:
    """Return the categories of the tool `name`, which is an item of `field`."""
    name = name.removesuffix("(*)")
    if name.startswith("mcp__"):
        return ["mcp_team" if name.startswith("mcp__team_orchestrator") else "provider_builtin"]
    if "(" in name:
        problem = f"{name[:64]!r} cannot be enforced for some arguments only; name the whole tool"
        raise role.create_error(field, problem)
    if name not in _TOOL_CATEGORIES:
        suggestion = names.format_suggestion(name, _TOOL_CATEGORIES)
        problem = f"{name[:64]!r} is not one of {', '.join(_CATEGORIES)}, nor a tool of a CLI."
        raise role.create_error(field, problem + suggestion)
    return _TOOL_CATEGORIES[name]


def _read_modes(role: YamlMapping, warnings: list[str]) -> dict[str, str]:
    """Map each mode field of `role` to `read_only`, `ask` or `skip`."""
    spellings = {mode.replace("_", ""): mode for mode in _MODE_BY_NAME}
    modes = {}
    for field in _MODE_FIELDS:
        if value := role.get(field, str):
            mode = spellings.get(re.sub("[-_ ]", "", value.lower()))
            if mode is None:
                expected = "plan, default, acceptEdits, auto, dontAsk or bypassPermissions"
                raise role.create_error(field, f"{value[:64]!r} is not one of {expected}")
            if mode in _APPROXIMATED_MODES:
                warnings.append(f"`{field}`: {value} is applied as default, which asks you.")
            modes[field] = _MODE_BY_NAME[mode]
    for field in ("read_only", "readonly"):
        if role.get(field, bool):
            modes[field] = "read_only"
    return modes
