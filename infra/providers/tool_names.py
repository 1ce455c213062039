"""Maps the tool categories in a role file's `tools` to the tool names of a CLI."""

from teamlog.domain.records import Frozen

# The tool categories that a role file's `tools` can withhold. Every agent has teamlog's own tools.
RESTRICTABLE_TOOLS = (
    "fs_read",
    "fs_list",
    "fs_write",
    "execute_bash",
    "network",
    "provider_builtin",
)
_CATEGORIES_REACHABLE_BY_SHELL = ("fs_read", "fs_list", "fs_write", "network")


class Toolkit(Frozen):
    """Each field is named after a tool category, and holds the CLI's space-separated tool names."""

    fs_read: str
    fs_list: str
    fs_write: str
    execute_bash: str
    network: str
    provider_builtin: str = ""  # needed only for a CLI that accepts no allowlist of tools

    def list_allowed_names(self, tools: list[str]) -> list[str]:
        """Return the CLI's tool names for the categories in `tools`."""
        names: list[str] = []
        for category in RESTRICTABLE_TOOLS:
            if category in tools:
                names += getattr(self, category).split()
        return names

    def list_withheld_names(self, tools: list[str]) -> list[str]:
        """Return the CLI's tool names for the categories that are not in `tools`."""
        return self.list_allowed_names(list_missing_categories(RESTRICTABLE_TOOLS, tools))


def list_missing_categories(categories: tuple[str, ...], tools: list[str]) -> list[str]:
    """Return the `categories` that are not in `tools`."""
    return [category for category in categories if category not in tools]


def list_reachable_by_shell(tools: list[str]) -> list[str]:
    """Return the withheld categories that an agent with `tools` can still use through its shell."""
    if "execute_bash" not in tools:
        return []
    return list_missing_categories(_CATEGORIES_REACHABLE_BY_SHELL, tools)
