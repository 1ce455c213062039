"""A fake tmux server. tests/integration/test_tmux.py runs the same tests on it and on real tmux."""

from itertools import count

from teamlog.infra.tmux.server import PLACEHOLDER_WINDOW_NAME, TmuxError
from tests.simulation.tmux_language import (
    compile_format,
    format_boolean,
    is_true,
    parse_command_list,
)

PASTE_START = "\x1b[200~"
PASTE_END = "\x1b[201~"
ENTER = "\r"
ESCAPE = "\x1b"
CONTROL_U = "\x15"

_KEY_SEQUENCES = {"Enter": ENTER, "Escape": ESCAPE, "C-u": CONTROL_U, "BSpace": "\x7f"}


class FakePane:
    def __init__(self, server, pane_id, session_name, window_name):
        self.server = server
        self.id = pane_id
        self.program = None  # a `machine.Process`
        self.variables = {  # format variables and pane options
            "pane_id": pane_id,
            "session_name": session_name,
            "window_name": window_name,
            "pane_in_mode": "0",
            "pane_input_off": "0",
            "pane_synchronized": "0",
            "pane_dead": "0",
            "cursor_flag": "1",
            "remain-on-exit": server.options["remain-on-exit"],
        }

    @property
    def is_in_copy_mode(self):
        return self.variables["pane_in_mode"] == "1"

    def get_variable(self, name):
        if name == "cursor_x":
            return str(self.program.cursor_x)
        if name == "cursor_y":
            return str(self.program.cursor_y)
        return self.variables.get(name, "")

    def write_input(self, text):
        if self.variables["pane_input_off"] == "0" and self.variables["pane_dead"] == "0":
            self.program.receive_input(text)

    def notify_change(self):
        self.server.notify_clients(self.id)

    def on_program_exit(self, status):
        remain_on_exit = self.variables["remain-on-exit"]
        if remain_on_exit == "on" or (remain_on_exit == "failed" and status != 0):
            self.variables |= {"pane_dead": "1", "pane_dead_status": str(status)}
            self.notify_change()
        else:
            self.server.close_pane(self)


def _expand_format(text, pane):
    """Expand the format `text`. If `pane` is None, every variable is empty."""
    return compile_format(text)(pane.get_variable if pane else lambda _: "")


class FakeTmuxServer:
    """Each of its windows has one pane."""

    def __init__(self, start_program):
        self.options = {"exit-empty": "on", "remain-on-exit": "off"}
        self.panes = {}  # by id
        self.clients = []  # the attached control clients
        self.is_alive = True
        self._start_program = start_program
        self._pane_numbers = count()
        self._buffers = {}  # by name

    def ensure_session(self, session_name):
        self.options |= {"exit-empty": "off", "remain-on-exit": "on"}
        if not self.list_session_panes(session_name):
            self.open_pane(session_name, PLACEHOLDER_WINDOW_NAME, ["cat", "-"])

    def list_session_panes(self, session_name):
        return [
            pane for pane in self.panes.values() if pane.variables["session_name"] == session_name
        ]

    def open_pane(self, session_name, window_name, argv, start_program=None):
        pane = FakePane(self, f"%{next(self._pane_numbers)}", session_name, window_name)
        self.panes[pane.id] = pane
        pane.program = (start_program or self._start_program)(pane, argv)
        pane.variables["pane_pid"] = str(pane.program.pid)
        return pane

    def close_pane(self, pane):
        if self.panes.pop(pane.id, None):
            pane.program.terminate()
            self.notify_clients(None)
        for client in list(self.clients):
            if not self.list_session_panes(client.session_name):
                self.clients.remove(client)
                client.on_detach()
        self._exit_if_empty()

    def kill(self):
        for pane in list(self.panes.values()):
            self.close_pane(pane)
        self.is_alive = False

    def notify_clients(self, pane_id):
        for client in self.clients:
            client.notify_pane_change(pane_id)

    def run_commands(self, command_lists):
        """Return the output lines of `command_lists`, or raise the first `TmuxError`.

        An error ends only the command list in which it occurs.
        """
        output = []
        errors = []
        for command_list in command_lists:
            try:
                self._run_command_list(command_list, output)
            except TmuxError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return output

    def _run_command_list(self, command_list, output):
        for name, flags, arguments in parse_command_list(command_list):
            if name == "if":
                self._run_command_list(self._select_branch(flags, *arguments), output)
            else:
                handler = getattr(self, "_handle_" + name.replace("-", "_"))
                output.extend(handler(flags, *arguments) or ())

    def _select_branch(self, flags, condition, if_true, if_false=""):
        pane = self.panes.get(flags["t"])  # a missing target is not an error for `if`
        return if_true if is_true(_expand_format(condition, pane)) else if_false

    def _exit_if_empty(self):
        if not self.panes and self.options["exit-empty"] != "off":
            self.is_alive = False

    def _get_target_pane(self, flags):
        """Resolve `-t`, which is a pane id or `=SESSION:=WINDOW`. The default is the last pane."""
        target = flags.get("t") or next(reversed(self.panes))
        if target in self.panes:
            return self.panes[target]
        session_name, _, window_name = target.removeprefix("=").partition(":=")
        for pane in self.list_session_panes(session_name):
            if pane.variables["window_name"] == window_name:
                return pane
        raise TmuxError(f"can't find pane: {target}")

    def _get_target_session(self, flags):
        """Resolve `-t`, which is `=SESSION:`, to the session's name."""
        session_name = flags["t"][1:-1]
        if not self.list_session_panes(session_name):
            raise TmuxError(f"can't find session: {session_name}")
        return session_name

    # One handler for each tmux command. It returns the output lines, if there are any.

    def _handle_has_session(self, flags):
        self._get_target_pane(flags)

    def _handle_display(self, flags, text):
        if "p" not in flags:
            return []
        return [_expand_format(text, self.panes.get(flags.get("t")))]

    def _handle_capture_pane(self, flags):
        return self._get_target_pane(flags).program.screen_lines

    def _handle_list_panes(self, flags):
        if "a" in flags:
            panes = self.panes.values()
        else:
            panes = self.list_session_panes(self._get_target_session(flags))
        pane_filter = flags.get("f", "1")
        return [
            _expand_format(flags["F"], pane)
            for pane in panes
            if is_true(_expand_format(pane_filter, pane))
        ]

    def _handle_new_window(self, flags, *argv):
        pane = self.open_pane(self._get_target_session(flags), flags["n"], argv)
        return [_expand_format(flags["F"], pane)]

    def _handle_rename_window(self, flags, window_name):
        self._get_target_pane(flags).variables["window_name"] = window_name

    def _handle_kill_pane(self, flags):
        self.close_pane(self._get_target_pane(flags))

    _handle_kill_window = _handle_kill_pane

    def _handle_set(self, flags, name_format, value=""):
        name = _expand_format(name_format, self.panes.get(flags.get("t")))
        if not name.startswith("@") and name not in self.options:
            raise TmuxError(f"invalid option: {name}")
        if "u" in flags:
            value = ""
        if "s" in flags:
            self.options[name] = value
        else:
            pane = self._get_target_pane(flags)
            pane.program.on_pane_option_set()
            pane.variables[name] = value
        self._exit_if_empty()

    def _handle_set_hook(self, flags, name, command):
        """The only hook resets a dead pane's terminal modes, which are not simulated."""
        self._get_target_pane(flags)

    def _handle_run_shell(self, flags, command):
        """It only makes a real server collect exit statuses."""

    def _handle_show(self, flags, name):
        return [self.options[name]] if name in self.options else []

    def _handle_set_buffer(self, flags, text):
        self._buffers[flags["b"]] = text

    def _handle_delete_buffer(self, flags):
        del self._buffers[flags["b"]]

    def _handle_list_buffers(self, flags):
        return list(self._buffers)

    def _handle_paste_buffer(self, flags):
        pane = self._get_target_pane(flags)
        text = self._buffers.pop(flags["b"]).replace("\n", "\r")
        if pane.program.uses_bracketed_paste and not pane.is_in_copy_mode:
            text = PASTE_START + text + PASTE_END
        pane.write_input(text)

    def _handle_send_keys(self, flags, *keys):
        pane = self._get_target_pane(flags)
        if "H" in flags:
            text = "".join(chr(int(key, 16)) for key in keys)
        else:
            text = "".join(_KEY_SEQUENCES.get(key, key) for key in keys)
        if text and not pane.is_in_copy_mode:
            pane.write_input(text * int(flags.get("N", 1)))

    def _handle_copy_mode(self, flags):
        pane = self._get_target_pane(flags)
        pane.variables["pane_in_mode"] = format_boolean("q" not in flags)
        pane.notify_change()

    def _handle_select_pane(self, flags):
        self._get_target_pane(flags).variables["pane_input_off"] = format_boolean("d" in flags)

    def _handle_setw(self, flags, name, value):
        self._get_target_pane(flags).variables["pane_synchronized"] = format_boolean(value == "on")
