"""The user's own tmux server, with shells and leaders in its panes."""

import json
import os
import shlex
import signal
from itertools import count
from pathlib import Path

import libtmux
import psutil

from teamlog.infra.processes.isolated_python import build_isolated_python_command
from tests.environment import is_running, parse_message_id, wait_until
from tests.probes import read_json_lines

SETTINGS = """\
set -g base-index 5
set -g pane-base-index 3
set -g remain-on-exit on
set -g default-shell /bin/bash
"""
SHELL = "bash --norc --noprofile"

_file_numbers = count()


class UserTmux:
    """A tmux server that teamlog does not own, at the socket `env.root / NAME.sock`."""

    def __init__(self, env, name="user"):
        self.env = env
        self.socket = str(env.root / f"{name}.sock")
        self.tmux = libtmux.Server(socket_path=self.socket)
        config_path = env.root / f"{name}.conf"
        config_path.write_text(SETTINGS)
        path = f"{os.path.dirname(env.executable)}:{env.variables['PATH']}"
        server_argv = ["tmux", "-f", str(config_path), "-S", self.socket]
        session_arguments = ["new-session", "-d", "-s", "mine", "-x", "140", "-y", "40", "cat"]
        psutil.Popen([*server_argv, *session_arguments], env={**env.variables, "PATH": path}).wait()
        env.user_tmux_servers.append(self)

    def cmd(self, *arguments):
        result = self.tmux.cmd(*arguments)
        assert not result.stderr, result.stderr
        return result.stdout

    def open_pane(self, *argv, cwd=None, **env):
        path = f"{os.path.dirname(self.env.executable)}:{self.env.variables['PATH']}"
        variables = {"PATH": path, **env}
        command = ["env", *(f"{name}={value}" for name, value in variables.items()), *argv]
        directory = str(cwd or self.env.directory)
        (pane_id,) = self.cmd(
            "new-window", "-d", "-P", "-F", "#{pane_id}", "-c", directory, *command
        )
        return UserPane(self, pane_id)

    def open_shell(self, **options):
        pane = self.open_pane(*SHELL.split(), **options, PS1="ready$ ")
        pane.wait_for_text("ready$")
        return pane

    def launch_leader(self, **script):
        """Run `teamlog fake` with `script` in a new shell, and return its pane."""
        pane = self.open_shell()
        pane.launch_leader(**script)
        return pane

    def start_unmanaged_cli(self, behind_shell=False, script=None, **options):
        """Start a fake agent CLI that teamlog did not launch, and return its pane."""
        number = next(_file_numbers)
        transcript = self.env.root / f"unmanaged-{number}.jsonl"
        setup = {"name": "unmanaged", "script": script or {}, "session_id": f"s{number}"}
        setup_path = self.env.root / f"unmanaged-{number}.json"
        setup_path.write_text(json.dumps({**setup, "transcript": str(transcript)}))
        argv = build_isolated_python_command("teamlog.tools.fake.agent", str(setup_path))
        pane = self.open_shell(**options) if behind_shell else self.open_pane(*argv, **options)
        pane.transcript_path = transcript
        pane.command = shlex.join(argv)
        if behind_shell:
            pane.type_line(pane.command)
        pane.wait_for_text("? for shortcuts")
        return pane

    def close(self):
        self.tmux.cmd("kill-server")


class UserPane:
    """A pane of a `UserTmux` server."""

    def __init__(self, user_tmux, pane_id):
        self.server = user_tmux
        self.id = pane_id

    def cmd(self, command, *arguments):
        return self.server.cmd(command, "-t", self.id, *arguments)

    def expand_format(self, name):
        return "".join(self.cmd("display", "-p", f"#{{{name}}}"))

    def read_text(self):
        return "\n".join(self.cmd("capture-pane", "-p", "-J", "-S", "-"))

    def wait_for_text(self, text):
        wait_until(lambda: text in self.read_text())

    def type_line(self, line):
        self.cmd("send-keys", "-l", line, ";", "send-keys", "-t", self.id, "Enter")

    def launch_leader(self, **script):
        self.type_line("printf '\\033c'; echo $((1 + 1))cleared")
        self.wait_for_text("2cleared")
        self.cmd("clear-history")
        script = self.server.env.add_script_defaults(script)
        self.type_line(f"teamlog fake {shlex.quote(json.dumps(script))}")
        self.wait_for_text("? for shortcuts")
        setup_path = Path(self.find_cli_process().cmdline()[-1])
        self.transcript_path = Path(json.loads(setup_path.read_text())["transcript"])

    def find_cli_process(self):
        pane_process = psutil.Process(int(self.expand_format("pane_pid")))
        processes = [pane_process, *pane_process.children(recursive=True)]
        return next(
            process for process in processes if "tools.fake.agent" in " ".join(process.cmdline())
        )

    def kill_cli(self):
        pid = self.find_cli_process().pid
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))

    def prepare_cli_command(self, *arguments, prefix="!"):
        """Return a line that runs teamlog in this pane, and a function that awaits the reply."""
        reply_path = self.server.env.root / f"reply-{next(_file_numbers)}"
        command = shlex.join([self.server.env.executable, *arguments])
        line = f"{prefix}{command} --json >{reply_path}.new; mv {reply_path}.new {reply_path}"

        def wait_for_reply():
            wait_until(reply_path.exists, timeout_s=60)
            return json.loads(reply_path.read_text())

        return line, wait_for_reply

    def run_cli(self, *arguments, **options):
        line, wait_for_reply = self.prepare_cli_command(*arguments, **options)
        self.type_line(line)
        return wait_for_reply()

    def get_variables(self):
        return {"TMUX": f"{self.server.socket},1,0", "TMUX_PANE": self.id}

    def list_prompts(self):
        return [record["message"]["content"] for record in self._read_prompt_records()]

    def list_bodies(self):
        """Return the message text of each prompt, whether it was pasted or fetched."""
        return [record["body"] for record in self._read_prompt_records()]

    def _read_prompt_records(self):
        records = read_json_lines(self.transcript_path)
        return [record for record in records if "promptSource" in record]

    def list_received_ids(self):
        return [parse_message_id(prompt) for prompt in self.list_prompts()]
