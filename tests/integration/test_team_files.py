"""Reading TEAM.md and the role files."""

import pytest

from teamlog.domain.errors import TeamlogError
from teamlog.infra.config.team_files import read_team

TEAM = "---\nname: The almanac\ndefault_model: m1\nprovider_models:\n  codex: m2\n---\nProof it.\n"
ROLE = "---\nname: editor\nrole: Copy editor\nprovider: claude\n---\nFlag unclear\nsentences.\n"


@pytest.fixture
def load_team(root):
    def write_and_read_team(role=ROLE, team=TEAM, **other_roles):
        """Write `team` to TEAM.md, `role` to a.md and each other role to NAME.md. Read them."""
        (root / "agents").mkdir(exist_ok=True)
        (root / "TEAM.md").write_bytes(team.encode())
        for name, text in {"a": role, **other_roles}.items():
            content = text if isinstance(text, bytes) else text.encode()
            (root / f"agents/{name}.md").write_bytes(content)
        return read_team(root)

    return write_and_read_team


def test_a_team_is_read_with_its_defaults(load_team):
    team = load_team(b="---\nprovider: codex\n---", c="---\nprovider: codex\nmodel: 5.10\n---")
    settings = team.settings
    assert (settings.session_name, settings.objective) == ("team-The-almanac", "Proof it.")
    assert [(agent.agent_id, agent.role, agent.model, agent.prompt) for agent in team.agents] == [
        ("editor", "Copy editor", "m1", "Flag unclear\nsentences."),
        ("b", "b", "m2", "b"),
        ("c", "c", "5.10", "c"),
    ]
    assert team.warnings == []


@pytest.mark.parametrize(
    "role_text",
    [
        ROLE.replace("\n", "\r\n"),
        ROLE.replace("\n", "\r"),
        "\ufeff" + ROLE,
        "\n\n" + ROLE.replace("---\n", "---  \n\n"),
        ROLE.replace("provider: claude", "Provider:   Claude_Code  # ours"),
        ROLE.replace("Copy editor", ">\n  Copy\n  editor"),
    ],
)
def test_line_endings_and_formatting_variants_are_equivalent(load_team, role_text):
    assert load_team(role_text) == load_team()


def test_an_unknown_field_produces_one_warning(load_team):
    (warning,) = load_team(ROLE.replace("role:", "modle: x\nrole:")).warnings
    assert warning.endswith("a.md:3: `modle` has no effect here. Did you mean model?")


@pytest.mark.parametrize(
    ("role", "expected_error"),
    [
        (ROLE.replace("claude", "cluade"), ":4: provider: 'cluade' is not one of"),
        ("Only a prompt.", ":1: provider: it is missing"),
        (ROLE.replace("editor\nrole", "two words\nrole"), ":2: name: 'two words' is not"),
        (ROLE.replace("editor\nrole", "Leader\nrole"), ":2: name: Leader is reserved"),
        (ROLE.replace("Copy editor", "Copy: editor"), ":3: role: this is not valid YAML"),
        (ROLE.replace("Copy editor", '"Copy editor'), ":3: role: this is not valid YAML"),
        (ROLE.replace("Copy editor", "[a]"), ":3: role: it must be text"),
        (ROLE.replace("role", "NAME"), ":3: name: it is given twice"),
        (ROLE.replace("role: Copy editor", "profile: work"), ":3: profile: there is no file"),
        (ROLE.replace("role", "dangerously_skip_permissions"), "it must be true or false"),
        ("---\nprovider: fake\nscript: {trun_ms: 1}\n---", ":3: script: `trun_ms` is not"),
        ("---\nprovider: fake\nscript: {rules: [{}]}\n---", ":3: script: `match` is missing"),
        ("---\nprovider: fake\nscript: !!python/object:os.system x\n---", ":3: script: it cannot"),
        ("---\nprovider: fake\n", ":1: the front matter has no closing"),
        ("# Title\n" + ROLE, ":3: the front matter must come first"),
        ("---\n- a list\n---", ":2: expected lines of `field: value`"),
        (ROLE.encode() + b"caf\xe9", ":8: it is not UTF-8"),
        (ROLE.encode("utf-16"), ":1: it is not UTF-8"),
        (ROLE + "x" * 2**20, ":1: the file is over the limit of 1 MiB"),
    ],
    ids=range(19),
)
def test_an_error_names_the_file_line_and_field(load_team, role, expected_error):
    with pytest.raises(TeamlogError) as raised:
        load_team(role)
    assert "agents/a.md:" in raised.value.message
    assert expected_error in raised.value.message


def test_names_are_unique_ignoring_case(load_team):
    with pytest.raises(TeamlogError, match=r"b\.md:2: name: another role file"):
        load_team(b=ROLE.replace("name: editor", "name: EDITOR"))


def test_a_team_has_at_most_256_agents(load_team):
    with pytest.raises(TeamlogError, match="257 agents"):
        load_team(**{f"w{index}": "" for index in range(256)})


def format_role(fields, provider="claude"):
    return f"---\nprovider: {provider}\n{fields}\n---\nBody."


def test_a_field_and_the_body_are_both_kept(load_team):
    team = load_team(format_role("instructions: First."), team="---\nobjective: Goal.\n---\nRules.")
    assert team.settings.objective == "Goal.\n\nRules."
    assert team.agents[0].prompt == "First.\n\nBody."


@pytest.mark.parametrize(
    "body",
    [
        "Intro\n\n---\nWarning: slow tests\n\n---\nOutro",
        "Objective: a faster parser.\n\nMore.",
        "Use this:\n```yaml\nname: ci\n```",
    ],
)
def test_prose_is_read_as_the_body(load_team, body):
    assert load_team(team=body).settings.objective == body


@pytest.mark.parametrize(
    ("team", "expected"),
    [
        ("max_panes: 2\n---\nGoal", ":1: the front matter must come first"),
        ("Max_Panes: 2\n---\nGoal", ":1: the front matter must come first"),
        ("max_panes: 2\n\nGoal", ":1: the front matter must come first"),
        ("\N{EM DASH}\nmax_panes: 2\n\N{EM DASH}\nGoal", ":2: the front matter must come first"),
        ("```\n---\nmax_panes: 2\n---\n```", ":3: the front matter must come first"),
        ("---\nname: a\n---\nmax_panes: 2\n---\n", ":4: the front matter must come first"),
        ("---\nprovider_models: {gemnii: m}\n---", "'gemnii' is not one of"),
        ("---\nprovider_models: {codex: a, codex: b}\n---", "'codex' is given twice"),
        ("---\nobjective: Close #7\n---", ":2: objective: YAML drops the text from the #"),
        ("---\nallowedTools: [Read]\n---", ":2: allowedTools: this restriction would not be"),
    ],
)
def test_a_team_setting_that_would_be_ignored_is_rejected(load_team, team, expected):
    with pytest.raises(TeamlogError) as raised:
        load_team(team=team)
    assert expected in raised.value.message


def test_the_model_inherit_is_the_default_model(load_team):
    assert load_team(format_role("model: inherit")).agents[0].model == "m1"
    assert load_team(format_role("model: inherit"), team="Goal").agents[0].model is None


def test_list_items_are_read_as_written(load_team):
    (agent,) = load_team(format_role("command: [tool, 010, no, 1.10]", "command")).agents
    assert agent.terminal["command"] == ["tool", "010", "no", "1.10"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("allowedTools: [fs_read]", "fs_read"),
        ("allowed-tools: Read, Glob, Bash(git diff:*)", "fs_list fs_read git_diff"),
        ("tools: [read_file, WebSearch, TodoWrite, mcp__db__query]", "fs_read"),
        ("tools: [read, search, edit]", "fs_list fs_read fs_write"),
        ("tools: []", ""),
        ("disallowedTools: Edit Bash", "fs_list fs_read network provider_builtin"),
        ("tools: [fs_read, shell]\nexcludeTools: [run_shell_command]", "fs_read"),
        ("permissionMode: plan", "fs_list fs_read network"),
        ("readonly: true\ntools: [fs_read, fs_write]", "fs_read"),
        ("sandbox_mode: read-only", "fs_list fs_read network"),
    ],
)
def test_a_restriction_in_any_spelling_limits_the_tools(load_team, fields, expected):
    assert load_team(format_role(fields)).agents[0].tools == expected.split()


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("default", False), ("plan", False), ("acceptEdits", False), ("bypassPermissions", True)],
)
def test_a_permission_mode_overrides_the_teams_default(load_team, mode, expected):
    team = f"---\ndangerous_auto_approve: {not expected}\n---"
    (agent,) = load_team(format_role(f"permissionMode: {mode}"), team=team).agents
    assert (agent.skip_permissions, agent.asks_permission) == (expected, not expected)


@pytest.mark.parametrize(
    ("provider", "fields", "expected"),
    [
        ("claude", "allowedTools: Bash(npm test)", "allowedTools: 'bash(npm test)' cannot be"),
        ("claude", "disallowedTools: [Wirte]", "Did you mean write?"),
        ("claude", "alowedTools: [Read]", "would not be enforced"),
        ("claude", "permissions: {deny: [Bash]}", "would not be enforced"),
        ("claude", "tools:", "write [] for no tools"),
        ("claude", "permissionMode: careful", "'careful' is not one of"),
        ("claude", "permissionMode: plan\ndangerously_skip_permissions: true", "the opposite"),
        ("codex", "disallowedTools: [Bash, Write]", "Codex cannot be kept from execute_bash"),
        ("codex", "tools: [fs_read, fs_write]", "allow execute_bash too"),
        ("command", "command: tool\ntools: [fs_read]", "cannot be withheld from a `command`"),
    ],
)
def test_a_restriction_that_cannot_be_enforced_is_rejected(load_team, provider, fields, expected):
    with pytest.raises(TeamlogError) as raised:
        load_team(format_role(fields, provider))
    assert expected in raised.value.message
