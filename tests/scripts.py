"""Helpers that build scripts for the fake agent and send it tasks."""

FOREVER_MS = 600_000


def build_rules(**by_match):
    """Build a script with one rule per keyword. The keyword is the prompt text to match."""
    return {"rules": [{"match": match, **rule} for match, rule in by_match.items()]}


def build_task_call(to, content):
    """Build a `send_message` tool call that assigns the task `content` to `to`."""
    return {"tool": "send_message", "to": to, "content": content, "kind": "task"}


def send_and_wait(env, to, text, *options):
    """Send the task `text` to `to`, and return the JSON reply once the task is answered."""
    return env.run_json("send", to, text, "--until", "answered", "--timeout", "40", *options)
