"""Helpers for tests that run a team of fake agents in a real git repository."""

import subprocess

from tests.scripts import build_rules

GIT_CONFIG = "[user]\nname = Tester\nemail = tester@example.com\n"
# It fails if a file named BROKEN exists, or if both halves of an incompatible pair do.
CHECK = "echo checking; test ! -e BROKEN && { test ! -e left || test ! -e right; }"
RESOLVE_CONFLICT = "git merge main; echo resolved >shared; git add -A; git commit -m resolve"


def run_git(env, *arguments, cwd=None):
    result = subprocess.run(
        ["git", *arguments],
        cwd=cwd or env.directory,
        env=env.variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def commit_file(env, name, content="content", cwd=None):
    """Commit one file in the user's checkout, or in `cwd`, and return the commit's id."""
    ((cwd or env.directory) / name).write_text(f"{content}\n")
    run_git(env, "add", "--force", name, cwd=cwd)
    run_git(env, "commit", "-qm", f"Write {name}", cwd=cwd)
    return run_git(env, "rev-parse", "HEAD", cwd=cwd)


def create_repository(env):
    """Make the workspace a repository with the branch `main`, which has the file `shared`."""
    (env.home_directory / ".gitconfig").write_text(GIT_CONFIG)
    run_git(env, "init", "-q")
    run_git(env, "symbolic-ref", "HEAD", "refs/heads/main")
    commit_file(env, ".gitignore", ".team/\n*.log\n__pycache__/")
    commit_file(env, "shared", "original")


def build_commit_rule(name, content="content", **fields):
    """Build a rule with which a fake agent commits the file `name`."""
    return {"shell": f"echo {content} >{name}; git add -A; git commit -m 'Write {name}'", **fields}


def start_team_in_repository(env, rules_by_agent, **settings):
    """Start one fake agent with a worktree for each entry of `rules_by_agent`."""
    create_repository(env)
    scripts = {name: build_rules(**rules) for name, rules in rules_by_agent.items()}
    env.start_team(scripts, **{"worktree": True, **settings})


def get_worktree_path(env, name):
    return env.directory / ".team/worktrees/current" / name


def list_files(env, revision="main"):
    """Return the names of the files of `revision`, other than those of `create_repository`."""
    names = run_git(env, "ls-tree", "-r", "--name-only", revision).split()
    return sorted(set(names) - {".gitignore", "shared"})


def list_target_commits(env):
    """Return each commit that `main` has pointed to, newest first."""
    return run_git(env, "reflog", "--format=%H", "main").split()


def assert_target_never_failed_the_check(env):
    for commit in list_target_commits(env):
        names = set(list_files(env, commit))
        assert "BROKEN" not in names and not {"left", "right"} <= names, commit
