"""Runs cli-agent-orchestrator (CAO) with its defaults: a server, a supervisor agent and workers."""

import json
import os
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil

from teamlog.tools.fake.mcp_client import McpClient
from tests.benchmarks.measure import kill_process_tree
from tests.benchmarks.peers.environments import PEER_BIN_DIRECTORY, Orchestrator, create_environment
from tests.environment import Environment, wait_until

SERVER_HOST = "127.0.0.1"
SERVER_PORT = 9889


@dataclass
class CaoSession:
    env: Environment
    server: psutil.Process
    transcript_path: str  # shared by all agents
    agents: list[dict]  # the first is the supervisor

    def post_message(self, agent):
        """Make the HTTP request with which CAO's MCP server sends a message."""
        path = f"/terminals/{agent['id']}/inbox/messages"
        return post_request(path, sender_id=self.agents[0]["id"], message="hello")

    def run_cli(self, subcommand, *arguments):
        session_name = self.agents[0]["session_name"]
        command = [PEER_BIN_DIRECTORY / "cao", "session", subcommand, session_name, *arguments]
        subprocess.check_output(command, cwd=self.env.directory, env=self.env.variables)


@contextmanager
def start_cao_session(script, agent_count):
    """Start the supervisor, then the workers concurrently. Yield when all are ready."""
    with create_environment() as env:
        transcript_path = install_mock_cli(env, script)
        with run_server(env) as server, ThreadPoolExecutor(agent_count) as executor:
            supervisor = add_agent(env, "/sessions", agent_profile="code_supervisor")
            path = f"/sessions/{supervisor['session_name']}/terminals"
            fields = {"agent_profile": "developer", "caller_id": supervisor["id"]}
            workers = executor.map(lambda _: add_agent(env, path, **fields), range(agent_count - 1))
            yield CaoSession(env, server, transcript_path, [supervisor, *workers])


@contextmanager
def start_cao_orchestrator(script):
    with start_cao_session(script, agent_count=2) as session:
        supervisor, worker = session.agents
        with closing(create_mcp_client(session.env, supervisor)) as client:

            def send_message(text):
                reply = client.call_tool("send_message", receiver_id=worker["id"], message=text)
                assert reply["result"]["structuredContent"]["success"], reply

            yield Orchestrator(
                send_message=send_message,
                transcript_path=session.transcript_path,
                server_processes=[session.server],
                mcp_server=psutil.Process(client.pid),
            )


def install_mock_cli(env, script):
    """Install the `mock_cli` that CAO runs in a login shell, and return its transcript path."""
    transcript_path = str(env.root / "transcript")
    module_path = str(Path(__file__).with_name("mock_cli.py"))
    command = shlex.join([sys.executable, module_path, transcript_path, json.dumps(script)])
    executable = env.home_directory / "mock_cli"
    executable.write_text(f"#!/bin/sh\nexec {command}\n")
    executable.chmod(0o755)
    (env.home_directory / ".profile").write_text('PATH="$HOME:$PATH"\n')
    env.variables["SHELL"] = "/bin/bash"
    return transcript_path


@contextmanager
def run_server(env):
    log_path = env.root / "cao.log"
    with open(log_path, "w") as log_file:
        server = psutil.Popen(
            PEER_BIN_DIRECTORY / "cao-server",
            cwd=env.directory,
            env=env.variables,
            stdout=log_file,
            stderr=log_file,
        )

    def is_listening():
        assert server.poll() is None, log_path.read_text()
        with socket.socket() as connection:
            return connection.connect_ex((SERVER_HOST, SERVER_PORT)) == 0

    try:
        wait_until(is_listening, timeout_s=60)
        yield server
    finally:
        if server.poll() is None:
            kill_process_tree(server)
        if tmux_server := find_tmux_server(env):
            kill_process_tree(tmux_server)


def find_tmux_server(env):
    tmux = ["tmux", "-S", f"{env.root}/tmux-{os.getuid()}/default"]
    pid = subprocess.run([*tmux, "display", "-p", "#{pid}"], capture_output=True).stdout
    return psutil.Process(int(pid)) if pid else None


def add_agent(env, path, **fields):
    return post_request(path, provider="mock_cli", working_directory=env.directory, **fields)


def post_request(path, **fields):
    url = f"http://{SERVER_HOST}:{SERVER_PORT}{path}?{urlencode(fields)}"
    with build_opener(ProxyHandler({})).open(url, data=b"", timeout=60) as response:
        return json.load(response)


def create_mcp_client(env, agent):
    """Start the MCP server that CAO gives each real agent. Its mock provider starts none."""
    variables = {
        **env.variables,
        "FASTMCP_SHOW_SERVER_BANNER": "false",
        "FASTMCP_LOG_LEVEL": "ERROR",
        "CAO_TERMINAL_ID": agent["id"],
    }
    assignments = [f"{name}={value}" for name, value in variables.items()]
    env_command = ["/usr/bin/env", "-i", "-C", str(env.directory), *assignments]
    return McpClient([*env_command, str(PEER_BIN_DIRECTORY / "cao-mcp-server")])
