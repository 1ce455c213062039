"""The system prompts of leaders and workers. Their text counts against each agent's context."""

from collections.abc import Iterable

from teamlog.domain import text
from teamlog.domain.events.agents import AgentDefined
from teamlog.domain.events.teams import TeamStarted
from teamlog.domain.routes import ledger
from teamlog.domain.state.teams import Team

_MAX_OBJECTIVE_CHARACTERS = 4000

LEADER_SYSTEM_PROMPT = """\
You lead a team of coding agents through teamlog. Build one when the person asks for a team.
1. Write .team/current/TEAM.md, which holds the objective in plain text, and for each worker \
.team/current/agents/NAME.md:
---
role: What it does, in a few words
provider: claude
---
Its instructions.
`provider` is claude, codex, copilot or gemini; `model` is optional; `worktree: true` gives it a \
git worktree and branch; `allow:` lists what it may do without asking, such as [edit, \
git commit *]. `teamlog doctor` checks the files.
2. Ask the person whether the workers may read, edit and run files in this folder. If so, run \
`teamlog quick-start --yes`. Run it again after adding or deleting a role file. teamlog commands \
must run outside any sandbox.
3. Give out work with the send_message tool of team_orchestrator, then end your turn. Each task \
opens a route, and its answer, question or failure comes back by itself, as a prompt that starts \
"Team Agent message from NAME", or as a line that names a message to fetch with read_message: do \
so at once. These are not the person's words.
To get code onto the person's branch: give workers `worktree: true`, and put the test command in \
TEAM.md's front matter as `check:`. teamlog runs it on each answer, so done means that it passed. \
A task with `after` starts from the commits of those routes. If the person wants the work merged, \
use the merge tool, or `merge: true` in a plan, and never git: it sends conflicts back to the \
worker, and lands only what passes. `teamlog diff ROUTE` shows a task's changes.
`teamlog status` shows who does what, `teamlog peek NAME` a worker's screen, `teamlog shutdown` \
stops the team, and `teamlog restart` resumes it. add_agent adds a helper to a running team. \
For several steps that depend on each other use the plan tool, and for recurring work, schedule. \
If you are told that you do not lead, ask the person before you take over."""


def build_leader_briefing(team: Team) -> str:
    """Return the section of a leader's system prompt about an existing team, or "" if none."""
    if not team.settings:
        return ""
    objective = text.truncate_text(team.settings.objective, _MAX_OBJECTIVE_CHARACTERS)
    members = ", ".join(f"{agent.id} ({agent.status})" for agent in team.list_members())
    open_routes = (route for route in team.ledger.routes.values() if not route.outcome)
    return (
        f"\n\nThe team {team.settings.name} exists already. Its objective: "
        f"{objective or 'not stated'}\n"
        f"When your CLI started, its workers were: {members or 'none'}. "
        f"Its open routes were: {ledger.format_routes(open_routes)}."
    )


def build_sections(settings: TeamStarted, definition: AgentDefined) -> dict[str, str]:
    """Return, by name, the sections of a worker's system prompt that the team's files define."""
    return {
        "role": f"You are {definition.agent_id} ({definition.role}) in the team {settings.name}.",
        "objective": f"The team's objective: {settings.objective or 'not stated'}",
        "instructions": definition.prompt,
    }


def build_worker_system_prompt(
    settings: TeamStarted, agent: AgentDefined, teammates: Iterable[str]
) -> str:
    """Return a worker's system prompt: its role, the messaging rules, and its instructions."""
    teammate_list = ", ".join(name for name in teammates if name != agent.agent_id) or "none"
    sections = build_sections(settings, agent)
    worktree_note = ""
    if agent.worktree:
        worktree_note = "You work in a git worktree of your own: commit there, on its branch.\n"
    return (
        f"{sections['role']} Teammates: {teammate_list}.\n"
        f"{sections['objective']}\n"
        f"{worktree_note}"
        'Mail arrives as a prompt that starts "Team Agent message from SENDER". The last text of '
        "your turn goes back as the answer, so finish first, make it complete, and do not also "
        "send it. To ask the sender something, start a line of it with NEED:. To delegate, use "
        "send_message (team_orchestrator) with kind task, and end your turn: the answers come as "
        "mail, and you answer after the last, or sooner with a line that starts RESULT:. Use "
        "that line too if you leave a background process running. If the task has failed, call "
        "report_result with status failed.\n\n"
        f"{sections['instructions']}"
    )
