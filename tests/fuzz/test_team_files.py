"""Fuzz team files and profiles: each gives a specific error, or values that can be stored."""

import os
import tempfile
from pathlib import Path

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamlog.domain.errors import TeamlogError
from teamlog.infra.config.front_matter import FrontMatterDocument
from teamlog.infra.config.profiles import read_profile
from teamlog.infra.config.team_files import read_team
from tests.fuzz.strategies import generate_text

FIELDS = ["name", "role", "model", "effort", "tools", "directory", "profile", "worktree_copy"]
FIELDS += ["script", "max_panes", "provider_models", "startup_retry_sec", "worker_to_worker"]
SYNTAX_TOKENS = [*"[]{}:,-?|>#'\"\n\t ~", "&a ", "*a", "<<: ", "---", "\x85", "\u2028", "\r", "x"]
TAGS = ["!!int ", "!!bool ", "!!float ", "!!timestamp ", "!!binary ", "!!set ", "!!str ", "!x "]
EDGE_CASE_VALUES = [
    r'"\ud800"',
    r'"\0"',
    r'"\U99999999"',
    "2020-01-01",
    "2020-13-45",
    ".nan",
    "0x_",
    "=",
]
EDGE_CASE_VALUES += [
    "9" * 30,
    "9" * 5000,
    "1:" * 200 + "1.0",
    "x" * 300,
    "[" * 500,
    "&a [*a]",
    "{1: 2}",
    "''",
]
YAML_FRAGMENTS = st.one_of(
    generate_text([*SYNTAX_TOKENS, *TAGS, *EDGE_CASE_VALUES], max_size=5),
    st.tuples(st.sampled_from(["", *TAGS]), st.sampled_from(EDGE_CASE_VALUES)).map("".join),
)
VALUE_TEMPLATES = ["%s", "[%s]", "{rules: [{match: a, calls: [{tool: %s}]}]}"]
FIELD_LINES = st.builds(
    lambda field, template, value: f"{field}: {template % value}\n",
    st.sampled_from(FIELDS),
    st.sampled_from(VALUE_TEMPLATES),
    YAML_FRAGMENTS,
)


def parse_team(role_yaml, team_yaml=""):
    """Return the definition of a one-agent team whose files have this front matter."""
    with tempfile.TemporaryDirectory() as directory:
        team_directory = Path(directory, "team")
        role_path = team_directory / "agents/a.md"
        role_path.parent.mkdir(parents=True)
        role_path.write_text(f"---\nprovider: fake\n{role_yaml}---\nA prompt.")
        (team_directory / "TEAM.md").write_text(f"---\n{team_yaml}---\n")
        return read_team(team_directory)


def assert_rejected_or_storable(role_yaml, team_yaml=""):
    try:
        definition = parse_team(role_yaml, team_yaml)
    except TeamlogError as error:
        assert error.reason == "bad_team_file"
        assert orjson.dumps(error.to_reply())
    else:
        for event in (definition.settings, *definition.agents):
            stored = orjson.dumps(event.to_dict())
            assert orjson.loads(stored) == event.to_dict()
            assert rb"\u0000" not in stored
        assert orjson.dumps(definition.warnings)


@given(st.lists(FIELD_LINES | YAML_FRAGMENTS, max_size=2).map("".join))
def test_any_front_matter_is_rejected_or_storable(lines):
    assert_rejected_or_storable(f"{lines}\n")
    assert_rejected_or_storable("", team_yaml=f"{lines}\n")


@pytest.mark.parametrize("value", EDGE_CASE_VALUES, ids=range(len(EDGE_CASE_VALUES)))
def test_each_edge_case_value_is_rejected_or_storable_in_each_field_type(value):
    for tag in ("", *TAGS):
        assert_rejected_or_storable(f"script: {VALUE_TEMPLATES[-1] % (tag + value)}\n")
    for line in (f"model: {value}\n", f"directory: {value}\n", f"{value}: x\n"):
        assert_rejected_or_storable(line)
    assert_rejected_or_storable("", team_yaml=f"max_panes: {value}\n")


@pytest.mark.parametrize("template", ["[%s]", "{<<: [%s]}"])
def test_the_size_limit_applies_after_alias_expansion(template):
    def build_nested_aliases(depth):
        """Return YAML in which each of `depth` anchors refers twice to the previous one."""
        levels = []
        for index in range(depth):
            value = template % f"*a{index}, *a{index}"
            levels.append(f"a{index + 1}: &a{index + 1} {value}\n")
        return f"a0: &a0 {{x: y}}\n{''.join(levels)}script: {VALUE_TEMPLATES[-1] % f'*a{depth}'}\n"

    assert parse_team(build_nested_aliases(2)).agents[0].script
    with pytest.raises(TeamlogError, match="64 KiB"):
        parse_team(build_nested_aliases(16))


@pytest.mark.timeout(20)
@pytest.mark.parametrize("reader", [FrontMatterDocument, read_profile])
def test_a_fifo_is_rejected_without_being_read(tmp_path, reader):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(TeamlogError, match="not a regular file"):
        reader(tmp_path / "pipe")


PROFILE_TOKENS = [*"=#'\"\\\n\r\t \0", "API_KEY", "export ", "NAME=", "s3cret", "${HOME}", "\ufeff"]


@given(generate_text(PROFILE_TOKENS).map(str.encode) | st.binary())
def test_any_profile_gives_valid_variables_or_an_error_without_secrets(content):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(content)
        try:
            values = read_profile(file.name)
        except TeamlogError as error:
            assert error.reason == "bad_profile"
            assert "s3cret" not in str(error.to_reply())
        else:
            for name, value in values.items():
                assert name
                assert "=" not in name
                assert "\0" not in name + value
