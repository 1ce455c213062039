"""The registry of providers, built from `provider_names.PROVIDER_ENTRIES`.

A provider adapts one agent CLI to the `Provider` interface.
"""

from importlib import import_module

from teamlog.infra.provider_names import PROVIDER_ENTRIES, REAL_CLI_NAMES, ProviderEntry
from teamlog.infra.providers.base import Provider


def _create_provider(entry: ProviderEntry) -> Provider:
    module = import_module(f"{__name__}.{entry.module}")
    provider_class: type[Provider] = getattr(module, entry.class_name)
    return provider_class()


PROVIDERS: dict[str, Provider] = {entry.name: _create_provider(entry) for entry in PROVIDER_ENTRIES}
CLI_PROVIDERS: dict[str, Provider] = {name: PROVIDERS[name] for name in REAL_CLI_NAMES}
PROVIDER_ALIASES = {alias: entry.name for entry in PROVIDER_ENTRIES for alias in entry.aliases}

# A launch removes the session variables of every CLI, because any CLI can be the caller.
SESSION_VARIABLE_PATTERN = "|".join(
    provider.session_variable_pattern
    for provider in CLI_PROVIDERS.values()
    if provider.session_variable_pattern
)
