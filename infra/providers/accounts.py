"""The environment variables with which a CLI selects its model provider and credentials."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

KEY_NAMES = ("API_KEY", "AUTH_TOKEN")
ACCOUNT_NAMES = ("BASE_URL", *KEY_NAMES)
PROFILE_KEY_VARIABLE = "TEAMLOG_PROFILE_KEY"

_FALSE_VALUES = ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class AccountVariables:
    """The names of one CLI's account variables, grouped by their effect."""

    # Maps the CLI's own names to `ACCOUNT_NAMES`.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Each selects an account by itself: a cloud provider's switch, or a token of the vendor.
    selectors: tuple[str, ...] = ()
    # These only modify an account: headers, protocols and the credentials of a cloud provider.
    modifiers: tuple[str, ...] = ()
    # A regular expression for further modifiers, such as those of later CLI versions.
    modifier_pattern: str = ""
    # The variable that names the directory with the CLI's stored login.
    home_variable: str = ""
    # Other programs that the agent runs need these too, so the caller's values are kept.
    shared_variables: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.aliases, *self.selectors, *self.modifiers)

    def includes_variable(self, name: str) -> bool:
        """Return whether `name` is an alias, a selector or a modifier."""
        return name in self.names or bool(re.fullmatch(self.modifier_pattern, name))

    def list_selectors(self, variables: Mapping[str, str]) -> list[str]:
        """Return the `selectors` that are enabled in `variables`."""
        return [
            name for name in self.selectors if variables.get(name, "").lower() not in _FALSE_VALUES
        ]

    def has_account(self, profile: Mapping[str, str]) -> bool:
        """Return whether `profile` replaces the caller's account."""
        if any(profile.get(name) for name in ACCOUNT_NAMES):
            return True
        return bool(self.list_selectors(profile))
