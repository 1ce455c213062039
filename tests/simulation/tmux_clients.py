"""A fake connection to a tmux server. A command in flight still runs if its sender is killed."""

import asyncio

from teamlog.infra.tmux.server import TmuxError, TmuxUnreachableError
from teamlog.infra.tmux.subprocess_client import NoTmuxServerError

_CONTROL_CLIENT_TIMEOUT_S = 10
_SUBPROCESS_CLIENT_TIMEOUT_S = 2
_REPLY_DELAY_S = 1e-4


def _is_paste_or_launch(commands):
    return bool(commands) and ("paste-buffer" in commands[0] or "new-window" in commands[0])


class FakeTmuxClient:
    """Replaces `ControlClient` if it has a `session_name`, and else `SubprocessTmuxClient`.

    Its commands run in the order in which they were sent.
    """

    def __init__(self, machine, socket_path, session_name=None, on_pane_changed=None):
        self.session_name = session_name
        self._machine = machine
        self._socket_path = socket_path
        self._on_pane_changed = on_pane_changed
        self._loop = asyncio.get_running_loop()
        self._attached_server = None
        self._last_execution_time = 0
        self._pending_replies = []

    async def run(self, *commands):
        timeline = self._machine.timeline
        is_paste_or_launch = _is_paste_or_launch(commands)
        if is_paste_or_launch:
            self._machine.maybe_crash("before a paste or a launch")
        server = self._connect()
        reply = self._loop.create_future()
        self._pending_replies.append(reply)
        self._last_execution_time = max(
            self._last_execution_time + 1e-6,
            timeline.now + self._machine.choose_tmux_delay_s(is_paste_or_launch),
        )
        delay_s = self._last_execution_time - timeline.now
        timeline.call_later(delay_s, self._execute_commands, server, commands, reply)
        timeout_s = _CONTROL_CLIENT_TIMEOUT_S if self.session_name else _SUBPROCESS_CLIENT_TIMEOUT_S
        if delay_s > timeout_s:
            timeline.call_later(timeout_s, self._resolve_reply, reply, TmuxUnreachableError())
        if is_paste_or_launch:
            self._machine.maybe_crash("with a paste or a launch in flight")
        return await reply

    def close(self):
        if self._attached_server:
            self._attached_server.clients.remove(self)
            self._attached_server = None

    def notify_pane_change(self, pane_id):
        if not self._loop.is_closed():
            self._loop.call_soon(self._on_pane_changed, pane_id)

    def on_detach(self):
        """Fail the pending commands, because the session has ended."""
        self._attached_server = None
        pending_replies = self._pending_replies
        self._pending_replies = []
        for reply in pending_replies:
            self._resolve_reply(reply, TmuxUnreachableError())
        self.notify_pane_change(None)

    def _create_connection_error(self):
        return TmuxUnreachableError() if self.session_name else NoTmuxServerError()

    def _connect(self):
        server = self._attached_server or self._machine.tmux_servers.get(self._socket_path)
        if not server or not server.is_alive:
            raise self._create_connection_error()
        if self.session_name and not self._attached_server:
            if not server.list_session_panes(self.session_name):
                raise TmuxUnreachableError
            self._attached_server = server
            server.clients.append(self)
        return server

    def _execute_commands(self, server, commands, reply):
        was_detached = self.session_name and reply not in self._pending_replies
        if not server.is_alive or was_detached:
            self._resolve_reply(reply, self._create_connection_error())
            return
        try:
            result = server.run_commands(commands)
        except TmuxError as error:
            result = error
        self._machine.timeline.call_later(_REPLY_DELAY_S, self._receive_result, reply, result)
        if _is_paste_or_launch(commands):
            self._machine.maybe_crash("after a paste or a launch")

    def _receive_result(self, reply, result):
        if reply in self._pending_replies:
            self._pending_replies.remove(reply)
        self._resolve_reply(reply, result)

    def _resolve_reply(self, reply, result):
        """`result` is the output lines, or an exception."""
        if self._loop.is_closed() or reply.done():
            return
        if isinstance(result, Exception):
            reply.set_exception(result)
        else:
            reply.set_result(result)
