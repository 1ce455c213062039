"""The keys, instructions and screens that result from a user's own CLI settings."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

from teamlog.domain.observations import Screen
from teamlog.infra.providers import CLI_PROVIDERS
from teamlog.infra.providers.arguments import extract_option
from teamlog.infra.providers.claude import config
from teamlog.infra.providers.codex.config import get_keymap, load_config
from teamlog.infra.providers.gemini.config import load_keymap
from teamlog.infra.tmux.keys import CTRL_C, DEFAULT_KEYMAP, Keymap, encode_binding
from teamlog.infra.tmux.panes import Capture
from tests.providers.test_providers import RECORDINGS

CTRL_ENTER = "\x1b[13;5u"


def load_capture(provider, name):
    return Capture(*json.loads((RECORDINGS / f"leaders/{provider}.json").read_text())[name])


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("provider", CLI_PROVIDERS)
def test_a_narrow_decorated_screen_in_vim_mode_is_parsed(provider):
    def read_screen(name):
        return CLI_PROVIDERS[provider].read_screen(load_capture(provider, name))

    assert read_screen("insert_idle") == read_screen("normal_idle") == Screen("box")
    assert read_screen("busy") == read_screen("wide_busy") == Screen("box", busy=True)
    text = "a draft that wraps in this pane <<slow 5>>"
    assert CLI_PROVIDERS[provider].is_text_in_input_field(read_screen("draft"), text)


@pytest.mark.parametrize("name", ["busy", "wide_busy"])
def test_codex_is_busy_by_its_status_line_under_any_interrupt_key(name):
    assert CLI_PROVIDERS["codex"].read_screen(replace(load_capture("codex", name), title="")).busy


def test_a_wrapped_placeholder_is_recognized():
    assert CLI_PROVIDERS["claude"].is_text_in_input_field(
        Screen("box", draft="[Pasted text #12 +100\nlines]"), "\n" * 100
    )


def test_copilots_keys_follow_its_vim_mode():
    def read_keymap(name):
        return CLI_PROVIDERS["copilot"].get_keymap(load_capture("copilot", name), os.getpid())

    assert read_keymap("wide_busy") == Keymap(interrupt=CTRL_C + CTRL_C)
    assert read_keymap("normal_idle") == Keymap(interrupt=CTRL_C, before_paste="i")


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        ("Enter", "\r"),
        ("ctrl+enter", CTRL_ENTER),
        ("ctrl-shift-y", "\x1b[121;6u"),
        ("alt--", "\x1b[45;3u"),
        ("ctrl+x enter", "\x1b[120;5u\r"),
        ("f12", "\x1b[24~"),
        ("ctrl-f1", "\x1b[11;5~"),
        ("hyper+x", None),
        ("leader s", None),
        ("", None),
    ],
)
def test_a_binding_is_encoded(binding, expected):
    assert encode_binding(binding) == expected


@pytest.mark.parametrize(
    ("bindings", "expected"),
    [
        ({"ctrl+enter": "chat:submit"}, DEFAULT_KEYMAP),
        ({"enter": "chat:newline"}, Keymap(submit="\x1b[120;5u\r")),
        ({"Esc": None}, Keymap(interrupt=CTRL_C)),
    ],
)
def test_claudes_keybindings_are_applied(tmp_path, bindings, expected):
    blocks = [
        {"context": "Chat", "bindings": bindings},
        {"context": "Select", "bindings": {"enter": None}},
    ]
    write_file(tmp_path / "keybindings.json", json.dumps({"bindings": blocks}))
    assert config.load_keymap({"CLAUDE_CONFIG_DIR": str(tmp_path)}) == expected


def test_geminis_submit_key_is_one_that_inserts_no_newline(tmp_path):
    entries = [
        {"command": "-input.submit", "key": "enter"},
        {"command": "input.submit", "keys": ["ctrl+j", "ctrl+enter"]},
        {"command": "-input.newline", "key": "ctrl+enter"},
    ]
    write_file(tmp_path / ".gemini/keybindings.json", f"// comment\n{json.dumps(entries)}")
    assert load_keymap({"HOME": str(tmp_path)}) == Keymap(submit=CTRL_ENTER)


@pytest.mark.parametrize(
    ("contexts", "expected"),
    [
        ({}, DEFAULT_KEYMAP),
        ({"global": {"submit": "ctrl-enter"}}, Keymap(submit=CTRL_ENTER)),
        ({"composer": {"submit": ["leader s", "ctrl-enter"]}}, Keymap(submit=CTRL_ENTER)),
        ({"composer": {"submit": []}}, Keymap(submit="\t")),
        ({"chat": {"interrupt_turn": []}}, Keymap(interrupt=CTRL_C)),
    ],
)
def test_codexs_keymap_is_applied(contexts, expected):
    assert get_keymap({"tui": {"keymap": contexts}}) == expected


@pytest.mark.parametrize("text", ["", "[1]", '{"bindings": [{"context": "Chat", "bindings": 1}]}'])
def test_invalid_keybindings_give_the_default_keys(tmp_path, text):
    write_file(tmp_path / ".claude/keybindings.json", text)
    write_file(tmp_path / ".gemini/keybindings.json", text)
    write_file(tmp_path / ".codex/config.toml", f"tui = {text}")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"HOME": str(tmp_path)}) as process:
        for provider in ("claude", "codex", "gemini"):
            keymap = CLI_PROVIDERS[provider].get_keymap(Capture([""], 0, 0), process.pid)
            assert keymap == DEFAULT_KEYMAP


@pytest.mark.parametrize(
    ("cwd", "trusted", "arguments", "expected"),
    [
        ("repo", "other", [], "user"),
        ("repo", "other", ["resume", "-p", "mine"], "profile"),
        ("repo", "repo", ["--profile=mine"], "repo"),
        ("repo/a/b", "repo", [], "repo/a"),
        ("repo/a/b", "repo/a/b", [], "user"),
        ("repo", "repo", ["-C", "a"], "repo/a"),
        ("linked", "repo", [], "linked"),
        ("repo", "repo", ["-c", "developer_instructions=not TOML"], "not TOML"),
    ],
)
def test_codex_config_layers_are_merged_in_precedence_order(
    root, cwd, trusted, arguments, expected
):
    trust = f'projects."{root / trusted}".trust_level = "trusted"'
    write_file(root / ".codex/config.toml", f'developer_instructions = "user"\n{trust}')
    write_file(root / ".codex/mine.config.toml", 'developer_instructions = "profile"')
    for name in ("repo", "repo/a", "linked"):
        write_file(root / name / ".codex/config.toml", f'developer_instructions = "{name}"')
    (root / "repo/.git").mkdir()
    write_file(root / "linked/.git", f"gitdir: {root}/repo/.git/worktrees/linked\n")
    codex_config = load_config({"HOME": str(root)}, str(root / cwd), arguments)
    assert codex_config["developer_instructions"] == expected


def test_extracting_an_option_keeps_the_other_arguments_in_order():
    arguments = ["resume", "-c", "a=1", "--last", "--config=b=2", "-m", "x", "--", "-c", "text"]
    remaining = ["resume", "--last", "-m", "x", "--", "-c", "text"]
    assert extract_option(arguments, "-c", "--config") == (["a=1", "b=2"], remaining)
    assert extract_option(["x", "-c"], "-c") == ([], ["x", "-c"])
