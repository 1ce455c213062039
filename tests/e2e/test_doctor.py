"""The CLI version check of `doctor`."""

import pytest


@pytest.mark.parametrize(
    ("version", "provider", "status"),
    [
        ("2.1.99", "claude", "failed"),
        ("2.1.99", "fake", "outdated"),
        ("2.1.358", "claude", "ok"),
        ("10.0.0-beta.1", "claude", "untested"),
    ],
)
def test_doctor_compares_a_cli_with_its_minimum_version(env, version, provider, status):
    program = env.root / "claude"
    program.write_text(f"#!/bin/sh\necho '{version} (Claude Code)'\n")
    program.chmod(0o755)
    env.write_team({"w": {"provider": provider}})
    reply = env.run_json("doctor", env={"PATH": f"{env.root}:{env.variables['PATH']}"})
    assert {check["name"]: check["status"] for check in reply["checks"]}["claude"] == status
    assert reply["ok"] == (status != "failed")
