"""An isolated test environment: home and project directories, and the `teamlog` command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import libtmux
import psutil

from teamlog.domain.delivery.rendering import extract_message_ids
from teamlog.domain.errors import TeamlogError
from teamlog.infra import client
from teamlog.infra.log_admin import verify
from teamlog.infra.version import BUILD_ID
from teamlog.infra.workspace import Workspace
from tests import probes

TEAMLOG = str(Path(sys.executable).with_name("teamlog"))

_POLL_INTERVAL_S = 0.05


def wait_until(probe, timeout_s=30):
    """Poll `probe` and return its first truthy result. Fail after `timeout_s` seconds."""
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout_s} s."
        time.sleep(_POLL_INTERVAL_S)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Environment:
    """Runs `teamlog` in `root / directory_name`, and keeps all state under `root`."""

    def __init__(self, root, directory_name="project", teamlog=TEAMLOG):
        self.root = root
        self.executable = teamlog
        self.build_id = BUILD_ID
        self._is_current_build = teamlog == TEAMLOG
        self.directory = root / directory_name
        self.home_directory = root / "home"
        self.team_directory = self.directory / ".team" / "current"
        self.user_tmux_servers = []
        self.has_damaged_log = False
        self.directory.mkdir()
        self.home_directory.mkdir(exist_ok=True)
        self.variables = {
            "HOME": str(self.home_directory),
            "PATH": os.pathsep.join([os.path.dirname(shutil.which("tmux")), os.defpath]),
            "LANG": "C.UTF-8",
            "TEAMLOG_HOME": str(root / "state"),
            "TMUX_TMPDIR": str(root),
        }

    def write_team(self, agents, **settings):
        """Write TEAM.md with `settings`, and a role file for each of `agents`.

        `agents` maps a name to role file fields. A value without `provider` is a fake's script.
        A killed agent stays dead unless `settings` has `crash_retry_sec`; None selects its default.
        """
        if self._is_current_build:
            settings.setdefault("crash_retry_sec", [])
        (self.team_directory / "agents").mkdir(parents=True, exist_ok=True)
        (self.team_directory / "TEAM.md").write_text(_format_document(settings, "Test teamlog."))
        for name, fields in agents.items():
            if "provider" not in fields:
                fields = {"provider": "fake", "script": self.add_script_defaults(fields)}
            role_file = self.team_directory / "agents" / f"{name}.md"
            role_file.write_text(_format_document(fields, f"ROLE-OF-{name}"))

    def add_script_defaults(self, script):
        """Loading the MCP SDK takes most of a short test's CPU time, so avoid it if possible."""
        calls_tools = any("calls" in rule or "send_to" in rule for rule in script.get("rules", ()))
        if calls_tools or not self._is_current_build:
            return script
        return {"lists_tools": False, **script}

    def start_team(self, agents, yes=True, **settings):
        self.write_team(agents, **settings)
        options = ["--yes"] if yes else []
        return self.expect_success("quick-start", *options)

    def run_cli(self, *arguments, stdin=b"", env=None, cwd=None):
        result = subprocess.run(
            [self.executable, *arguments],
            input=stdin,
            capture_output=True,
            cwd=cwd or self.directory,
            env={**self.variables, **(env or {})},
        )
        result.stdout = result.stdout.decode()
        result.stderr = result.stderr.decode()
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def run_json(self, command, *arguments, **options):
        result = self.run_cli(*command.split(), "--json", *arguments, **options)
        reply = json.loads(result.stdout)
        assert result.returncode == (0 if reply["ok"] else 1), result
        return reply

    def expect_success(self, *arguments, **options):
        reply = self.run_json(*arguments, **options)
        assert reply["ok"], reply
        return reply

    def expect_failure(self, *arguments, **options):
        reply = self.run_json(*arguments, **options)
        assert not reply["ok"], reply
        assert reply["error"], reply
        assert reply["action"], reply
        return reply

    def send_message(self, to, text):
        return self.expect_success("send", to, "-", stdin=text.encode())["message_id"]

    def deliver_message(self, to, text):
        reply = self.expect_success("send", "--until", "delivered", to, "-", stdin=text.encode())
        return reply["message_id"]

    def send_command(self, command, **arguments):
        """Send `command` directly to the coordinator, which avoids the CLI's startup time."""
        return client.send_command(self.workspace, None, command, arguments)

    @property
    def workspace(self):
        link = Path(f"{self.variables['TEAMLOG_HOME']}/links{self.directory}/@teamlog")
        return Workspace(str(link.resolve()))

    @property
    def tmux(self):
        return libtmux.Server(socket_path=self.workspace.get_tmux_socket_path("current"))

    def get_status(self):
        reply = probes.query_status(self.workspace, self.build_id)
        if reply and reply["ok"]:
            return reply
        return self.expect_success("status")

    def get_agent(self, name):
        status = self.get_status()
        return status["leader"] if name == "leader" else status["agents"][name]

    def wait_for_status(self, name, status):
        def get_matching_agent():
            agent = self.get_agent(name)
            return agent if agent["status"] == status else None

        return wait_until(get_matching_agent)

    def wait_for_reason(self, message_id, reason):
        def get_waiting_reasons():
            messages = self.get_status()["queued_messages"]
            return {message["message_id"]: message["waiting_for"] for message in messages}

        wait_until(lambda: get_waiting_reasons().get(message_id) == reason)

    def wait_until_idle(self, timeout_s=60):
        def is_team_idle():
            status = self.get_status()
            are_agents_idle = all(agent["status"] == "idle" for agent in status["agents"].values())
            return are_agents_idle and not status["queued_messages"]

        wait_until(is_team_idle, timeout_s)

    def list_events(self, name=None, **fields):
        events = None
        if not self.workspace.store_url:
            with suppress(TeamlogError):
                events = probes.read_events(self.workspace)
        if events is None:
            events = map(json.loads, self.run_cli("events", "--json").stdout.split("\n")[:-1])
        expected_fields = dict(fields)
        if name:
            expected_fields["event"] = name
        return [event for event in events if expected_fields.items() <= event.items()]

    def list_inbox(self, name):
        return self.expect_success("inbox", name, "--limit", "1000")["messages"]

    def list_windows(self):
        return sorted(self.tmux.cmd("list-windows", "-a", "-F", "#{window_name}").stdout)

    def get_agent_variables(self, name):
        return psutil.Process(self.get_agent(name)["pid"]).environ()

    def run_pane_command(self, name, command, *arguments):
        result = self.tmux.cmd(command, "-t", self.get_agent(name)["pane_id"], *arguments)
        assert not result.stderr, result.stderr
        return result.stdout

    def read_screen(self, name):
        return self.expect_success("peek", name)["text"]

    def read_transcript(self, name):
        return probes.read_json_lines(self.get_agent(name)["transcript"])

    def list_prompts(self, name):
        """Return the prompts that the fake agent `name` recorded in its transcript."""
        records = self.read_transcript(name)
        return [record["message"]["content"] for record in records if "promptSource" in record]

    def list_received_ids(self, name):
        """Return the result of `parse_message_id` for each prompt of the agent `name`."""
        return [parse_message_id(prompt) for prompt in self.list_prompts(name)]

    def get_coordinator_pid(self):
        return wait_until(lambda: self.get_status()["coordinator"]["pid"])

    def list_coordinator_pids(self):
        """Return this workspace's coordinator pids from the process table; no team is needed."""
        return [process.pid for process in _find_processes(self.workspace, "tools.coordinator")]

    def kill_coordinator(self, number=signal.SIGKILL):
        pid = self.get_coordinator_pid()
        os.kill(pid, number)
        wait_until(lambda: not is_running(pid))

    def close(self):
        for user_tmux in self.user_tmux_servers:
            user_tmux.close()
        for directory in Path(self.variables["TEAMLOG_HOME"]).glob("workspaces/*"):
            workspace = Workspace(str(directory))
            for team in ("current", "other"):
                socket = workspace.get_tmux_socket_path(team)
                if os.path.exists(socket):
                    self.run_cli("shutdown", "--team", team)
                    libtmux.Server(socket_path=socket).cmd("kill-server")
                    os.unlink(socket)
            _terminate_coordinator(workspace)

    def find_verification_error(self):
        """Return the error of a log that violates an invariant or differs from its projections."""
        files = Path(self.variables["TEAMLOG_HOME"]).glob("workspaces/*/*")
        for log_path in (file for file in files if file.name in ("log.db", "store")):
            try:
                verify.verify_log(Workspace(str(log_path.parent)), None, int)
            except TeamlogError as error:
                if error.reason not in ("no_team", "team_ambiguous"):
                    return error.message
        return None

    def read_coordinator_log(self):
        logs = Path(self.variables["TEAMLOG_HOME"]).glob("workspaces/*/coordinator.log")
        return "".join(log_path.read_text() for log_path in logs)


def _find_processes(workspace, module):
    """Return the processes whose command line names both `workspace` and `module`."""
    processes = []
    for process in psutil.process_iter(["cmdline"]):
        argv = process.info["cmdline"] or []
        if workspace.directory in argv and module in " ".join(argv):
            processes.append(process)
    return processes


def _terminate_coordinator(workspace):
    """Terminate the supervisor first, because it would restart the coordinator."""
    for module in ("infra.supervisor", "tools.coordinator"):
        for process in _find_processes(workspace, module):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
    with suppress(FileNotFoundError):
        os.unlink(workspace.socket_path)


def _format_document(fields, body):
    lines = [f"{key}: {json.dumps(value)}" for key, value in fields.items()]
    return "\n".join(["---", *lines, "---", body, ""])


def parse_message_id(prompt):
    """Return the id of the message in `prompt`, or `prompt` if it is not exactly one message."""
    lines = prompt.strip().split("\n")
    message_ids = extract_message_ids(prompt)
    is_full_message = lines[0].startswith("Team Agent message from ") and extract_message_ids(
        lines[-1]
    )
    is_pointer = len(lines) == 1 and lines[0].startswith(": Team Agent mail for you.")
    return message_ids[0] if (is_full_message or is_pointer) and len(message_ids) == 1 else prompt
