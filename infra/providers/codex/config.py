"""Reads the user's Codex configuration, and formats values for it."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from teamlog.infra.providers.arguments import extract_option
from teamlog.infra.tmux.keys import CTRL_C, ENTER, Keymap, encode_binding

Config = dict[str, Any]

_SYSTEM_CONFIG_PATH = Path("/etc/codex/config.toml")


def get_config_directory(environment: dict[str, str]) -> str:
    return environment.get("CODEX_HOME") or f"{environment.get('HOME')}/.codex"


def load_config(
    environment: dict[str, str], working_directory: str, arguments: Sequence[str]
) -> Config:
    """Return the configuration of a Codex that starts in `working_directory` with `arguments`.

    The layers, from lowest precedence: system, user, profile, trusted projects, `-c` overrides.
    """
    config_directory = Path(get_config_directory(environment))
    overrides, arguments = extract_option(arguments, "-c", "--config")
    profiles, arguments = extract_option(arguments, "-p", "--profile")
    directories, _ = extract_option(arguments, "-C", "--cd")
    paths = [_SYSTEM_CONFIG_PATH, config_directory / "config.toml"]
    paths += [config_directory / f"{profile}.config.toml" for profile in profiles]
    user_layer = _merge_layers(*[_read_layer(path) for path in paths])
    override_layer = _merge_layers(*[_parse_override(override) for override in overrides])
    project_paths = _find_project_configs(
        Path(working_directory, *directories).resolve(), _merge_layers(user_layer, override_layer)
    )
    project_layers = [
        _read_layer(path) for path in project_paths if path.parent != config_directory.resolve()
    ]
    return _merge_layers(user_layer, *project_layers, override_layer)


def get_keymap(config: Config) -> Keymap:
    """Return the keys that submit and interrupt under the `tui.keymap` table of `config`."""
    contexts = config.get("tui", {}).get("keymap", {})
    composer = contexts.get("global", {}) | contexts.get("composer", {})
    submit_key = _encode_first_binding(composer.get("submit", "enter"))
    # The queue key also submits while no turn is running.
    queue_key = _encode_first_binding(composer.get("queue", "tab"))
    interrupt_key = _encode_first_binding(contexts.get("chat", {}).get("interrupt_turn", "esc"))
    # Ctrl-C is only the fallback, because it exits Codex if the turn has just ended.
    return Keymap(submit=submit_key or queue_key or ENTER, interrupt=interrupt_key or CTRL_C)


def _encode_first_binding(bindings: str | list[str]) -> str | None:
    """Return the key sequence of the first of `bindings` that can be encoded."""
    if isinstance(bindings, str):
        return encode_binding(bindings)
    for binding in bindings:
        if key := encode_binding(binding):
            return key
    return None


def _read_layer(path: Path) -> Config:
    """A missing or invalid file is an empty layer. Codex itself reports an invalid one."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


def _parse_override(override: str) -> Config:
    """Parse `dotted.key=value`. A value that is not TOML is a literal string."""
    dotted_key, _, text = override.partition("=")
    try:
        value = tomllib.loads(f"value={text}")["value"]
    except ValueError:
        value = text.strip()
    first_key, *nested_keys = dotted_key.strip().split(".")
    for key in reversed(nested_keys):
        value = {key: value}
    return {first_key: value}


def _merge_layers(*layers: Config) -> Config:
    merged: Config = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict) and isinstance(merged.get(key), dict):
                merged[key] = _merge_layers(merged[key], value)
            else:
                merged[key] = value
    return merged


def _find_project_configs(working_directory: Path, config: Config) -> list[Path]:
    """Return the config path of each trusted directory from the project root downward."""
    markers = config.get("project_root_markers", [".git"])
    ancestors = [working_directory, *working_directory.parents]
    roots = (path for path in ancestors if any((path / marker).exists() for marker in markers))
    root = next(roots, working_directory)
    main_worktree = _find_main_worktree(root)
    return [
        directory / ".codex/config.toml"
        for directory in reversed(ancestors)
        if directory.is_relative_to(root) and _is_trusted(config, [directory, root, main_worktree])
    ]


def _find_main_worktree(root: Path) -> Path:
    """Return the main worktree of `root`, or `root` itself if it is not a linked worktree.

    A linked worktree's `.git` is a file that holds `gitdir: MAIN/.git/worktrees/NAME`.
    """
    try:
        git_directory = (root / ".git").read_text().removeprefix("gitdir:").strip()
    except (OSError, ValueError):
        return root
    worktrees = (root / git_directory).resolve().parent
    return worktrees.parent.parent if worktrees.name == "worktrees" else root


def _is_trusted(config: Config, directories: list[Path]) -> bool:
    """Return whether the first of `directories` that has a `trust_level` is trusted."""
    for directory in directories:
        match config.get("projects", {}).get(str(directory)):
            case {"trust_level": trust_level}:
                return bool(trust_level == "trusted")
    return False


def format_toml(value: Any) -> str:
    """Return `value` as an inline TOML value."""
    if isinstance(value, dict):
        return (
            "{"
            + ",".join(f"{format_toml(key)}={format_toml(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(format_toml(item) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
