"""The team template that `teamlog init` writes."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from teamlog.domain.errors import StateError
from teamlog.infra.config.git_ignore import PROFILES_RULE
from teamlog.infra.providers import CLI_PROVIDERS

if TYPE_CHECKING:
    from teamlog.projections.replies.teams import InitReply

_ROLE_AND_PROMPT_BY_AGENT = {
    "coder": (
        "Writes the code",
        "Make the change you are asked for, in small steps, and run the tests.\n"
        "When it works, tell the sender what you changed.",
    ),
    "reviewer": (
        "Reviews changes",
        "Read the change you are pointed to. Edit nothing.\n"
        "Tell the sender what is wrong, most serious first, or that you found nothing.",
    ),
}


def write_team_template(directory: str, provider: str | None) -> InitReply:
    """Write the template to the workspace's `.team/current`, and return the reply to `init`.

    If `provider` is None, the agents use the first two installed CLIs, or else the fake provider.
    """
    team_directory = Path(directory, ".team", "current")
    if any(team_directory.rglob("*.md")):
        raise StateError(
            reason="team_exists",
            message=f"{team_directory} already contains a team.",
            action="teamlog quick-start",
        )
    available_providers = (
        [provider] if provider else [name for name in CLI_PROVIDERS if shutil.which(name)]
    )
    selected_providers = available_providers[:2] or ["fake"]
    provider_by_agent = {"coder": selected_providers[0], "reviewer": selected_providers[-1]}
    _write_team_files(team_directory, Path(directory).name or "team", provider_by_agent)

    agent_list = " and ".join(f"{agent} ({name})" for agent, name in provider_by_agent.items())
    summary_lines = [f"Wrote {team_directory} with {agent_list}."]
    if not available_providers:
        summary_lines.append("No agent CLI is on the PATH, so they are fakes.")
    summary_lines.append("Next: teamlog quick-start")
    return {
        "ok": True,
        "team_dir": str(team_directory),
        "agents": provider_by_agent,
        "summary": "\n".join(summary_lines),
    }


def _write_team_files(
    team_directory: Path, team_name: str, provider_by_agent: dict[str, str]
) -> None:
    quoted_name = json.dumps(team_name, ensure_ascii=False)
    text_by_path = {
        "TEAM.md": f"---\nname: {quoted_name}\n---\nWork on this project as the operator asks.\n"
    }
    for agent, (role, prompt) in _ROLE_AND_PROMPT_BY_AGENT.items():
        text_by_path[f"agents/{agent}.md"] = (
            f"---\nrole: {role}\nprovider: {provider_by_agent[agent]}\n---\n{prompt}\n"
        )
    (team_directory / "agents").mkdir(parents=True, exist_ok=True)
    for path, text in text_by_path.items():
        (team_directory / path).write_text(text, encoding="utf-8")
    # This file is meant to be committed, so that the rule applies in every clone.
    with open(team_directory / ".gitignore", "a") as gitignore:
        if gitignore.tell():
            gitignore.write("\n")
        gitignore.write(PROFILES_RULE)
