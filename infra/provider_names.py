"""The table of providers. To add a provider, write its module and add one entry here.

The CLI reads this table on every start, so this module must import nothing.
"""


class ProviderEntry:
    """The facts about a provider that are needed without importing its module."""

    def __init__(
        self,
        *,
        name: str,
        module: str,
        class_name: str,
        aliases: tuple[str, ...] = (),
        is_real_cli: bool = True,
        has_leader_command: bool = True,
    ) -> None:
        self.name = name  # the value of `provider` in a role file
        self.module = module  # relative to `teamlog.infra.providers`
        self.class_name = class_name  # the `Provider` subclass in `module`
        self.aliases = aliases  # other spellings that a role file may use
        # A vendor's CLI: `doctor` checks it, and `teamlog --help` lists its leader command.
        self.is_real_cli = is_real_cli
        # `teamlog NAME` starts it as the leader, and `teamlog init --provider` accepts it.
        self.has_leader_command = has_leader_command


PROVIDER_ENTRIES = (
    ProviderEntry(
        name="claude",
        module="claude.provider",
        class_name="ClaudeProvider",
        aliases=("claude_code", "claude-code"),
    ),
    ProviderEntry(name="codex", module="codex.provider", class_name="CodexProvider"),
    ProviderEntry(name="copilot", module="copilot.provider", class_name="CopilotProvider"),
    ProviderEntry(
        name="gemini",
        module="gemini.provider",
        class_name="GeminiProvider",
        aliases=("gemini_cli",),
    ),
    ProviderEntry(
        name="command",
        module="command",
        class_name="CommandProvider",
        is_real_cli=False,
        has_leader_command=False,
    ),
    ProviderEntry(name="fake", module="fake", class_name="FakeProvider", is_real_cli=False),
)

REAL_CLI_NAMES = tuple(entry.name for entry in PROVIDER_ENTRIES if entry.is_real_cli)
LEADER_PROVIDER_NAMES = tuple(entry.name for entry in PROVIDER_ENTRIES if entry.has_leader_command)
