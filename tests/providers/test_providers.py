"""The providers' screen parsers, transcript readers and launch specs.

`tests/agents/record_screens.py` recorded the screens from the tested version of each CLI.
"""

import json
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.events.messages import MessageAccepted
from teamlog.domain.observations import Screen, TrustDialog
from teamlog.infra.providers import CLI_PROVIDERS, PROVIDERS
from teamlog.infra.providers.base import LaunchRequest
from teamlog.infra.providers.codex.config import format_toml
from teamlog.infra.providers.screens import strip_escape_sequences
from teamlog.infra.providers.transcript import TranscriptReader
from teamlog.infra.providers.transcript_events import ContextCompacted, PromptAccepted
from teamlog.infra.tmux.panes import Capture

RECORDINGS = Path(__file__).with_name("screens")
SHORT_TEXT = "Team Agent message from operator:\n\n" + "wrap me " * 20 + "\n\n[team-agent-token:m]"
LONG_TEXT = "a line of text\n" * 100 + "the end"


@pytest.fixture(params=[name + suffix for name in CLI_PROVIDERS for suffix in ("", "-no-color")])
def recording(request):
    return request.param


@pytest.fixture
def provider(recording):
    return PROVIDERS[recording.partition("-")[0]]


@pytest.fixture
def parse_screen(recording, provider):
    """A function that parses the recorded screen with a given name."""
    screens = json.loads((RECORDINGS / f"{recording}.json").read_text())
    return lambda name: provider.read_screen(Capture(*screens[name]))


@pytest.mark.parametrize("name", ["idle", "narrow_idle"])
def test_an_idle_screen_has_an_empty_input_field(parse_screen, name):
    assert parse_screen(name) == Screen("box")


@pytest.mark.parametrize("name", ["busy", "narrow_busy"])
def test_a_running_turn_is_parsed_as_busy(parse_screen, name):
    assert parse_screen(name) == Screen("box", busy=True)


def test_one_character_under_the_cursor_is_a_draft(parse_screen):
    assert parse_screen("draft_at_home").draft.strip() == "x"


def test_a_permission_dialog_is_neither_an_input_field_nor_a_trust_dialog(parse_screen, provider):
    screen = parse_screen("permission")
    assert replace(screen, permission_dialog=None) == Screen("dialog")
    tools = {"codex": "Bash", "copilot": "run this command", "gemini": "Shell"}
    expected_tool = tools.get(provider.program_name)
    assert (screen.permission_dialog and screen.permission_dialog.tool) == expected_tool
    assert not screen.permission_dialog or "touch " in screen.permission_dialog.text


@pytest.mark.parametrize("header", [[], [" [Current]  Sessions", ""]])
@pytest.mark.parametrize("name", ["copilot", "gemini"])
def test_a_framed_dialog_without_its_top_border_is_not_a_permission_request(name, header):
    capture = Capture(*json.loads((RECORDINGS / f"{name}-no-color.json").read_text())["permission"])
    top_row = max(
        row
        for row, line in enumerate(capture.lines)
        if strip_escape_sequences([line]).lstrip()[:1] == "╭"
    )
    clipped_capture = replace(capture, lines=header + capture.lines[top_row + 1 :], cursor_y=0)
    assert PROVIDERS[name].read_screen(capture).permission_dialog
    assert PROVIDERS[name].read_screen(clipped_capture) == Screen("dialog")


def test_a_trust_dialog_gives_its_directory_and_the_next_key(parse_screen, provider):
    expected = {
        "claude": ("/srv/project", "No, exit", "Down"),
        "codex": ("/srv/project", "Trust and continue", "Enter"),
        "copilot": ("/srv/project", "Yes", "Enter"),
        "gemini": ("project", "Trust folder (project)", "Enter"),
    }
    expected_dialog = TrustDialog(*expected[provider.program_name])
    assert parse_screen("trust") == Screen("dialog", trust_dialog=expected_dialog)


@pytest.mark.parametrize(("name", "text"), [("short_paste", SHORT_TEXT), ("long_paste", LONG_TEXT)])
def test_an_unsubmitted_paste_matches_only_its_own_text(parse_screen, provider, name, text):
    screen = parse_screen(name)
    assert provider.is_text_in_input_field(screen, text)
    assert not provider.is_text_in_input_field(Screen("box", draft=screen.draft + "x"), text)
    assert not provider.is_text_in_input_field(screen, text + "\nmore")


SCREEN_TOKENS = [
    "────",
    "❯\xa0",
    "› ",
    "❯ ",
    "\x1b[2m",
    "\x1b[0m",
    "\x1b[38;5;2m",
    "x",
    " ",
    "esc",
    "\x1b",
]


@given(
    st.lists(st.lists(st.sampled_from(SCREEN_TOKENS)).map("".join), min_size=1, max_size=8),
    st.data(),
)
def test_an_input_field_is_empty_only_if_the_cursor_is_at_its_start(lines, data):
    cursor_x = data.draw(st.integers(0, 4))
    cursor_y = data.draw(st.integers(0, len(lines) - 1))
    for provider in PROVIDERS.values():
        screen = provider.read_screen(Capture(lines, cursor_x, cursor_y))
        assert screen.kind != "box" or screen.draft is not None or cursor_x == 2


def test_color_index_two_is_not_parsed_as_the_dim_attribute():
    lines = ["────", "❯\xa0\x1b[38;5;2mgreen draft", "────"]
    assert PROVIDERS["claude"].read_screen(Capture(lines, 2, 1)).draft == "green draft"


@given(st.text())
def test_any_text_round_trips_through_codex_toml_formatting(text):
    assert tomllib.loads(f"key={format_toml({text: [text]})}") == {"key": {text: [text]}}


def test_a_transcript_is_read_by_whole_lines_and_only_prompts_count(tmp_path):
    path = tmp_path / "transcript"
    prompt = json.dumps({"type": "user", "promptSource": "typed", "message": {"content": "hi"}})
    other_lines = ["not json", "[]", '{"type": "api-request-blob", "message": {"content": "blob"}}']
    path.write_text("\n".join([*other_lines, prompt[:20]]))
    reader = TranscriptReader(PROVIDERS["claude"], str(path), 0)
    assert list(reader.read_events()) == []
    path.write_text("\n".join([*other_lines, prompt, ""]))
    assert [event.text for event in reader.read_events()] == ["hi"]
    assert list(reader.read_events()) == []
    assert not reader.is_text_absent("blob", was_written=True)
    assert reader.is_text_absent("absent", was_written=True)
    path.unlink()
    assert not reader.is_text_absent("absent", was_written=True)


@pytest.mark.parametrize("name", ["copilot", "gemini"])
@pytest.mark.parametrize("batch_size", [1, 16])
def test_batched_messages_are_truncated_to_the_paste_limit(name, batch_size):
    message = MessageAccepted(
        message_id="m", sender="a", recipient="b", content="日本語 @x " * 20_000
    )
    text = PROVIDERS[name].render_message(message, None, batch_size)
    assert 16_000 < len(text.encode()) * batch_size < 20 * 1024 - 2 * batch_size
    assert "cut short" in text
    assert text.strip().endswith("[team-agent-token:m]")


def test_prompts_rewritten_by_a_gemini_compaction_open_no_turn(tmp_path):
    def create_record(kind, record_id, text):
        return {"id": record_id, "type": kind, "content": [{"text": text}]}

    records = [
        create_record("user", "1", "new"),
        {"$set": {"lastUpdated": "now"}},
        create_record("user", "2", "a summary"),
        create_record("gemini", "3", "Got it. Thanks for the additional context!"),
        create_record("user", "4", "new"),
        {"$patch": {"removeIds": ["1"]}},
        {"$set": {"lastUpdated": "now"}},
    ]
    path = tmp_path / "transcript"
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    prompt, compaction = TranscriptReader(PROVIDERS["gemini"], str(path), 0).read_events()
    assert prompt == PromptAccepted("1", "new")
    assert isinstance(compaction, ContextCompacted)


def build_launch_spec(name, home, asks_permission=False, **inherited_variables):
    (home / name).touch(mode=0o700)
    request = LaunchRequest(
        agent=AgentDefined("w", name, "w", "", asks_permission=asks_permission),
        system_prompt="",
        working_directory="/",
        is_trusted=False,
        environment={"HOME": str(home), "PATH": str(home), **inherited_variables},
        launch_directory="/w",
        relay_command=["relay", "workspace", "token"],
        session_id=None,
        is_resume=False,
    )
    return PROVIDERS[name].build_launch_spec(request)


def test_gemini_settings_merge_the_users_with_teamlogs(tmp_path):
    settings_path = tmp_path / ".gemini/settings.json"
    settings_path.parent.mkdir()
    settings_path.write_text('// mine\n{"ui": {"theme": "a//b /*c*/"} /* d\n */}')
    merged_settings = json.loads(
        build_launch_spec("gemini", tmp_path).files["home/.gemini/settings.json"]
    )
    assert merged_settings["ui"]["theme"] == "a//b /*c*/"
    assert not merged_settings["general"]["enableAutoUpdate"]
    settings_path.write_text("[]")
    with pytest.raises(TeamlogError, match="cannot be read"):
        build_launch_spec("gemini", tmp_path)


def test_a_copilot_launch_fails_if_user_settings_override_the_permission_mode(tmp_path):
    settings_path = tmp_path / ".copilot/settings.json"
    settings_path.parent.mkdir()
    settings_path.write_text('{"defaultPermissionMode": "assisted"}')
    assert build_launch_spec("copilot", tmp_path).argv
    with pytest.raises(TeamlogError, match="defaultPermissionMode"):
        build_launch_spec("copilot", tmp_path, asks_permission=True)


def test_a_worker_does_not_inherit_the_role_of_a_leader_with_the_same_provider(tmp_path):
    variable = "COPILOT_CUSTOM_INSTRUCTIONS_DIRS"
    inherited_variables = build_launch_spec("copilot", tmp_path, **{variable: "/mine"}).environment
    worker_spec = build_launch_spec("copilot", tmp_path, **inherited_variables)
    assert worker_spec.environment[variable] == "/mine,/w/teamlog-role"
    leader_spec = build_launch_spec("gemini", tmp_path)
    assert (
        build_launch_spec("gemini", tmp_path, **leader_spec.environment).links == leader_spec.links
    )


@pytest.mark.parametrize(
    ("name", "tools", "expected"),
    [
        ("claude", ["fs_read", "git_diff"], []),
        ("copilot", ["execute_bash", "fs_read"], ["fs_list", "fs_write", "network"]),
        ("gemini", ["git_diff"], ["fs_read", "fs_list"]),
        ("codex", ["fs_read"], ["fs_list", "execute_bash", "provider_builtin"]),
        ("codex", ["fs_write", "provider_builtin"], []),
    ],
)
def test_tools_that_a_provider_cannot_disable_are_listed(name, tools, expected):
    assert PROVIDERS[name].list_unenforced_tools(tools) == expected


@pytest.mark.parametrize("script", ["echo 99.0.1-beta.2.", "exit 1"])
def test_doctor_reports_another_cli_version_as_untested_and_succeeds(env, script):
    program = env.root / "gemini"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o700)
    search_path = f"{env.root}:{env.variables['PATH']}"
    checks = env.expect_success("doctor", env={"PATH": search_path})["checks"]
    (check,) = [check for check in checks if check["name"] == "gemini"]
    assert check["status"] == "untested"
    assert ("99.0.1-beta.2;" if "echo" in script else "no known version") in check["detail"]
