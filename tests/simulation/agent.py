"""A fake agent CLI with Claude Code's screen, hooks, transcript and known failure modes."""

import marshal
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from teamlog.domain.delivery.rendering import extract_message_ids
from teamlog.infra.processes.launcher import SPEC_FILE, TOKEN_VARIABLE
from teamlog.infra.relay import SESSION_FILE
from tests.simulation.machine import Process
from tests.simulation.tmux import CONTROL_U, ENTER, ESCAPE, PASTE_END, PASTE_START

HANDOFF_BRIEF = "All that the next conversation has to know about the work so far."

_SEPARATOR_LINE = "─" * 8
_INPUT_PREFIX = "❯\N{NO-BREAK SPACE}"
_IDLE_FOOTER = "  ? for shortcuts"
_BUSY_FOOTER = "  esc to interrupt"
_INPUT_ROW = 3


def launch_agent(host, pane, argv):
    """Act as teamlog's launcher: consume the launch's spec file, and start its command."""
    spec_path = Path(argv[-1], SPEC_FILE)
    try:
        command, environment, _ = marshal.loads(spec_path.read_bytes())
        spec_path.unlink()
    except FileNotFoundError:
        failed_launcher = Process(host, pane, argv)
        host.timeline.call_later(0.01, failed_launcher.exit)
        return failed_launcher
    return FakeAgent(host, pane, command, environment)


class _TranscriptWrite(NamedTuple):
    """A transcript line that is not yet on disk."""

    path: str
    line: bytes
    prompt: str  # the prompt whose acceptance it records, or ""


class FakeAgent(Process):
    """A worker or a leader. The last element of `argv` is the path of its JSON configuration."""

    uses_bracketed_paste = True
    cursor_y = _INPUT_ROW

    def __init__(self, host, pane, argv, environment):
        super().__init__(host, pane, argv, environment)
        self.host = host
        self._rng = host.rng
        self._config_path = Path(argv[-1])
        self._config = orjson.loads(self._config_path.read_bytes())
        self.name = self._config["name"]
        self.token = environment.get(TOKEN_VARIABLE, "")  # empty for a leader
        self.is_ready = False
        self._last_due_times = {}  # by queue name

        # The terminal
        self.unread_input = deque()
        self.input_field = ""  # the text that was pasted or restored
        self.draft = ""  # the text that the operator has typed after it
        self._on_dialog_answered = None  # set while a dialog is open
        self._is_dialog_a_question = False

        # Turns
        self.turn_id = None  # set while a turn runs
        self.prompt = ""  # that of the latest turn
        self.background_tasks = {}  # by task id: the ids of the messages that its turn served
        self._turn_count = 0
        self._queued_prompts = []
        self._served_message_ids = ()
        self._usage_reset_time = 0

        # The transcript and hooks
        self._has_hooks = bool(self.token) and not host.should_inject("no hooks")
        self._reported_session = None
        self._pending_writes = deque()
        self._forked_transcript = b""  # precedes the first line that is written
        if source_path := self._config.get("fork_of"):
            self._forked_transcript = Path(source_path).read_bytes()
        os.makedirs(os.path.dirname(self._config["transcript"]), exist_ok=True)

        if host.should_inject("exit at startup"):
            self._schedule(0.1, self.exit)
        else:
            max_startup_s = 3 if host.should_inject("slow start") else 0.3
            self._schedule(self._rng.uniform(0.05, max_startup_s), self._finish_startup)

    # The process

    def _schedule(self, delay_s, action, *arguments):
        """Call `action` after `delay_s`, unless the process has exited."""

        def run_if_alive():
            if self.is_alive:
                action(*arguments)

        self.host.timeline.call_later(delay_s, run_if_alive)

    def _schedule_in_order(self, queue_name, delay_s, action):
        """Like `_schedule`, but never before an earlier action with the same `queue_name`."""
        now = self.host.timeline.now
        due_time = max(self._last_due_times.get(queue_name, 0) + 1e-6, now + delay_s)
        self._last_due_times[queue_name] = due_time
        self._schedule(due_time - now, action)

    def _finish_startup(self):
        self.is_ready = True
        self.redraw()
        self.host.connect_relay(self)

    def exit(self, status=1):
        super().exit(status)
        self.host.disconnect_relay(self)

    # The screen and input

    @property
    def shows_dialog(self):
        return self._on_dialog_answered is not None

    @property
    def shows_question(self):
        return self.shows_dialog and self._is_dialog_a_question

    def has_buffered_message(self, message_id):
        """Return whether it has received the message, and may still add it to its transcript."""
        unwritten_prompts = (write.prompt for write in self._pending_writes)
        texts = [*self.unread_input, self.input_field, *self._queued_prompts, *unwritten_prompts]
        return any(message_id in extract_message_ids(text) for text in texts)

    def redraw(self):
        lines = [f"turn {self._turn_count}", ""]
        if self.shows_dialog:
            lines += [" Proceed?", " ❯ Yes", "   No", " enter to confirm"]
            self.cursor_x = 1
        else:
            pasted_text = self.input_field
            if newline_count := pasted_text.count("\n"):
                pasted_text = f"[Pasted text #1 +{newline_count} lines]"
            input_line = _INPUT_PREFIX + pasted_text + self.draft
            footer = _BUSY_FOOTER if self.turn_id else _IDLE_FOOTER
            lines += [_SEPARATOR_LINE, input_line, _SEPARATOR_LINE, footer]
            self.cursor_x = len(input_line)
        self.screen_lines = lines
        self.pane.notify_change()

    def on_pane_option_set(self):
        self._check_pane_access()

    def _check_pane_access(self):
        if not self.token:
            self.host.checker.host_checker.check_user_pane_access(self.host, self.pane)

    def receive_input(self, text):
        self._check_pane_access()
        self.host.checker.check_input(self, text)
        self.unread_input.append(text)
        delay_s = self._rng.uniform(0.3, 3) if self.host.should_inject("stalled input") else 0.002
        self._schedule_in_order("input", delay_s, self._read_input)

    def _read_input(self):
        text = self.unread_input.popleft()
        if text.startswith(PASTE_START):
            self.input_field += text[len(PASTE_START) : -len(PASTE_END)].replace("\r", "\n")
        elif (
            text.endswith(ENTER)
            and self.input_field
            and not self.host.should_inject("dropped Enter")
        ):
            prompt = self.input_field + self.draft
            self.input_field = ""
            self.draft = ""
            self._submit_prompt(prompt)
        elif text == ESCAPE and self.shows_question:
            self._close_dialog()
            self.interrupt_turn()
        elif text == ESCAPE:
            self.interrupt_turn(restores_prompt=self._rng.random() < 0.3)
        elif text.startswith(CONTROL_U):
            self.input_field = ""
        self.redraw()

    def _submit_prompt(self, prompt):
        if self.host.should_inject("dropped prompt"):
            if self._rng.random() < 0.5:  # another hook blocked it
                self._send_hook("prompt", self._generate_id(), prompt)
        elif not self.turn_id and prompt != "/clear" and self.host.should_inject("rejected prompt"):
            self._reject_prompt(prompt)
        elif self.turn_id:
            self._queued_prompts.append(prompt)
            self._send_hook("prompt", self.turn_id, prompt)
        elif prompt == "/clear":
            self.host.checker.check_context_clear(self)
            self.clear_context()
        else:
            self._begin_turn(prompt)

    def _reject_prompt(self, prompt):
        self._send_hook("prompt", self._generate_id(), prompt)
        notice = f"UserPromptSubmit operation blocked by hook:\nNo.\n\nOriginal prompt: {prompt}"
        self._append_record({"type": "system", "subtype": "informational", "content": notice})
        self.input_field = prompt

    def type_correction(self):
        """Submit a prompt of the operator's, if the CLI is idle and has no input."""
        has_input = self.input_field or self.draft or self.unread_input
        if self.is_alive and not self.turn_id and not has_input:
            self._begin_turn("a correction")
            self.redraw()

    def _open_dialog(self, on_answered, is_question):
        self._on_dialog_answered = on_answered
        self._is_dialog_a_question = is_question
        self.redraw()

    def _close_dialog(self):
        self._on_dialog_answered = None
        self._is_dialog_a_question = False

    def answer_dialog(self):
        next_step = self._on_dialog_answered
        self._close_dialog()
        self.redraw()
        self._schedule_turn_step(next_step)

    def clear_context(self):
        """Start a new session, as `/clear` does."""
        session_id = self._rng.randbytes(8).hex()
        directory = Path(self._config["transcript"]).parent
        while self._pending_writes:  # the previous session is saved first
            self._write_next_line()
        self._forked_transcript = b""
        self._config |= {"session_id": session_id, "transcript": f"{directory}/{session_id}.jsonl"}
        with suppress(FileNotFoundError):
            self._config_path.write_bytes(orjson.dumps(self._config))
        self._send_hook("session")

    # Turns

    def _generate_id(self):
        return self._rng.randbytes(4).hex()

    def _begin_turn(self, prompt):
        self.turn_id = self._generate_id()
        self.prompt = prompt
        self._turn_count += 1
        self._served_message_ids = extract_message_ids(prompt) or self._served_message_ids
        self._send_hook("prompt", self.turn_id, prompt)
        self._append_record(self._build_prompt_record("typed", prompt), prompt)
        self._schedule_turn_step(self._run_turn_step)

    def _schedule_turn_step(self, step):
        """Call `step` after a random delay, unless the current turn has ended by then."""
        turn_id = self.turn_id

        def run_if_same_turn():
            if self.turn_id == turn_id:
                step()

        max_delay_s = 1.5 if self.host.should_inject("long turn") else 0.1
        self._schedule(self._rng.uniform(0.01, max_delay_s), run_if_same_turn)

    def _run_turn_step(self):
        has_input = self.unread_input or self.input_field
        if self.host.should_inject("dialog") and not has_input:
            self._open_dialog(self._run_turn_step, is_question=False)
        elif self.host.should_inject("question") and not has_input:
            self._ask_question()
        elif self.host.should_inject("background task"):
            self._start_background_task()
            self._finish_turn(is_interim=self._rng.random() < 0.8)
        elif self.token and (tool_call := self.host.environment.choose_tool_call(self)):
            command, arguments = tool_call
            self._call_tool(command, arguments)
        else:
            self._finish_turn()

    def _call_tool(self, command, arguments):
        turn_id = self.turn_id

        def finish_if_same_turn(reply):
            if self.turn_id == turn_id:
                self._finish_turn()

        self._append_tool_call()
        self.host.send_request(command, arguments, sender=self, on_reply=finish_if_same_turn)

    def _ask_question(self):
        def on_answered():
            self._append_tool_result(self.turn_id)
            self._finish_turn()

        questions = {"questions": [{"question": "Which?"}]}
        self._append_tool_call(id=self.turn_id, name="AskUserQuestion", input=questions)
        self._open_dialog(on_answered, is_question=True)

    def _start_background_task(self):
        task_id = self._generate_id()
        self.background_tasks[task_id] = self._served_message_ids
        self._append_tool_call()
        self._append_tool_result(toolUseResult={"backgroundTaskId": task_id})
        if self._rng.random() < 0.85:  # the other tasks never exit
            self._schedule(self._rng.uniform(0, 2), self._begin_notification_turn, task_id)

    def _begin_notification_turn(self, task_id):
        """Begin the turn that reports the exit of a background task, once the CLI is idle."""
        if self.turn_id or self.unread_input:
            self._schedule(0.05, self._begin_notification_turn, task_id)
            return
        del self.background_tasks[task_id]
        self.turn_id = self._generate_id()
        self.prompt = ""
        self._turn_count += 1
        header = f"<task-id>{task_id}</task-id><status>completed</status>"
        notification = f"<task-notification>{header}</task-notification>"
        self._send_hook("prompt", self.turn_id, notification)
        self._append_record(self._build_prompt_record("system", notification))
        self.redraw()
        self._schedule_turn_step(self._run_turn_step)

    def _finish_turn(self, is_interim=False):
        """End the turn with an answer or an API error. An interim answer has no result."""
        for prompt in self._queued_prompts:
            if prompt != "/clear":
                attachment = {"type": "queued_command", "prompt": prompt}
                self._append_record({"type": "attachment", "attachment": attachment}, prompt)
        self._queued_prompts = []
        error_fields = self._choose_api_error()
        if error_fields is not None:
            message = {"content": "API Error"}
            self._end_turn({"isApiErrorMessage": True, "message": message, **error_fields})
            return
        answer = self._choose_answer()
        self._append_text("It has started." if is_interim else answer)
        if self.host.should_inject("Stop hook"):
            self._append_record({"type": "system", "subtype": "stop_hook_summary"})
            self._append_tool_call()
            self._append_text("The hook is satisfied.")
        self._send_hook("end", self.turn_id)
        self._end_turn({"type": "system", "subtype": "turn_duration"})

    def _choose_api_error(self):
        """Return the extra fields of an API error's record, or None if the turn has no error."""
        if self.host.should_inject("API error"):
            return {}
        if self.host.should_inject("transient API error"):
            return {"error": "server_error"}
        timeline = self.host.timeline
        if self.host.should_inject("usage limit"):
            self._usage_reset_time = timeline.now + self._rng.uniform(0, 3)
        if timeline.now < self._usage_reset_time:
            resets_at = int(timeline.get_wall_time() + self._usage_reset_time - timeline.now) + 1
            return {"error": "rate_limit", "quotaLimits": {"resetsAt": resets_at}}
        return None

    def _choose_answer(self):
        answer = f"RESULT: {self.turn_id}"
        if self.host.should_inject("answer without a result"):
            answer = self._rng.choice(["", "NEED: which?", "so far"])
        is_handoff_request = "about to be replaced" in self.prompt
        return HANDOFF_BRIEF if answer and is_handoff_request else answer

    def interrupt_turn(self, restores_prompt=False):
        """With `restores_prompt`, the prompt returns to the input field, with no record of that."""
        if not self.turn_id or self.shows_dialog:
            return
        self._queued_prompts = []
        if restores_prompt:
            self.input_field = self.input_field or self.prompt
            self._end_turn({})
        else:
            message = {"content": "[Request interrupted by user]"}
            self._end_turn({"type": "user", "message": message})

    def _end_turn(self, last_record):
        self.turn_id = None
        self._append_record(last_record)
        self.redraw()

    # The transcript and hooks

    def _build_prompt_record(self, source, content):
        return {
            "type": "user",
            "promptSource": source,
            "promptId": self.turn_id,
            "message": {"content": content},
        }

    def _append_tool_call(self, **fields):
        block = {"type": "tool_use", **fields}
        self._append_record({"type": "assistant", "message": {"content": [block]}})

    def _append_tool_result(self, call_id=None, **fields):
        block = {"type": "tool_result", "tool_use_id": call_id}
        self._append_record({"type": "user", "message": {"content": [block]}, **fields})

    def _append_text(self, text):
        block = {"type": "text", "text": text}
        self._append_record({"type": "assistant", "message": {"content": [block]}})

    def _append_record(self, record, prompt=""):
        """Write `record` to the transcript after a random delay."""
        line = orjson.dumps(record) + b"\n"
        self._pending_writes.append(
            _TranscriptWrite(path=self._config["transcript"], line=line, prompt=prompt)
        )
        max_delay_s = 0.6 if self.host.should_inject("slow transcript") else 0.03
        delay_s = self._rng.uniform(0, max_delay_s)
        self._schedule_in_order("transcript", delay_s, self._write_next_line)

    def _write_next_line(self):
        if not self._pending_writes:  # `clear_context` has flushed them
            return
        write = self._pending_writes.popleft()
        with open(write.path, "ab") as file:
            file.write(self._forked_transcript + write.line)
        self._forked_transcript = b""
        if write.prompt:
            self.host.checker.check_accepted_prompt(write.prompt)

    def _send_hook(self, event, turn_id=None, prompt=""):
        if not self._has_hooks:
            return
        session = {key: self._config[key] for key in ("session_id", "transcript")}
        if session != self._reported_session:  # the relay writes this file for a real CLI
            with suppress(FileNotFoundError):
                self._config_path.with_name(SESSION_FILE).write_bytes(orjson.dumps(session))
            self._reported_session = session
        self.host.send_hook(self, {"event": event, "turn": turn_id, "prompt": prompt})


class UnmanagedAgent(Process):
    """A CLI that teamlog did not launch, with the same screen as an idle `FakeAgent`."""

    screen_lines = ("turn 0", "", _SEPARATOR_LINE, _INPUT_PREFIX, _SEPARATOR_LINE, _IDLE_FOOTER)
    cursor_x = len(_INPUT_PREFIX)
    cursor_y = _INPUT_ROW
    uses_bracketed_paste = True

    def receive_input(self, text):
        self.machine.checker.fail(f"keys reached an unmanaged pane: {text[:40]!r}")

    def terminate(self):
        if self.is_alive and not self.machine.is_killing_tmux:
            self.machine.checker.fail("an unmanaged pane was closed")
        super().terminate()
