"""The fake agent's event loop and its scripted faults. docs/fake-agent.md describes the script."""

import json
import os
import re
import select
import signal
import time
from collections.abc import Callable
from typing import IO, Any

from teamlog.tools.fake.input_field import InputField
from teamlog.tools.fake.mcp_client import McpClient
from teamlog.tools.fake.terminal import PASTE_KEY, Terminal
from teamlog.tools.fake.timers import TimerQueue
from teamlog.tools.fake.transcript import TranscriptWriter

_STDIN = 0
_HOOK_TOOL = "_hook"
_ENVELOPE_LINE = re.compile(
    r"^(Team Agent message from .*|\[team(log|-agent-token):.*)$", re.MULTILINE
)
_ROUTE_ANSWER = re.compile(r"^Route .*\nTask: .*\n(?:.+\n)*\n(.*)", re.MULTILINE)
_MESSAGE_POINTER = re.compile(r"^: Team Agent mail .* with message_id (\S+) .*$", re.MULTILINE)
_TRUST_OPTION = "Yes, I trust this folder"
_EXIT_OPTION = "No, exit"
_ALLOW_OPTION = "1. Yes"
_CONTEXT_WINDOW_TOKENS = 200_000
_MAX_SCROLLBACK_LINES = 100
_SLOW_CLEAR_MS = 1000


class Dialog:
    """A menu that replaces the input field. `on_select` receives the confirmed option."""

    def __init__(
        self, text_lines: list[str], options: list[str], on_select: Callable[[str], None]
    ) -> None:
        self.text_lines = text_lines
        self.options = options
        self.on_select = on_select
        self.selected_index = 0


class FakeAgent:
    """Imitates Claude Code's screen, transcript and hooks, and replies as its script specifies."""

    def __init__(self, config_path: str) -> None:
        with open(config_path) as file:
            config = json.load(file)
        self._config_path = config_path
        self._config = config
        self._script = config["script"]
        if exit_message := self._script.get("exit_at_start"):
            raise SystemExit(exit_message)
        self._terminal = Terminal()
        self._scrollback = [f"fake agent {config['name']}"]
        self._input_field = InputField(
            enter_mode=self._script.get("enter"), suggestion=self._script.get("suggestion") or ""
        )
        self._context_tokens = 0
        self._dialog: Dialog | None = None
        self._permission_dialogs: dict[IO[str], Dialog] = {}  # by the stdout of their hooks
        self._turn_id: str | None = None
        self._mcp_client: McpClient | None = None
        self._queued_prompts: list[str] = []
        self._route_answers: list[str] = []
        self._timers = TimerQueue()
        self._notifications: list[tuple[str, str]] = []  # background task id, and the reply to it
        self._usage_reset_time = 0
        self._failed_rules: set[str] = set()  # a rule's transient error or usage limit occurs once
        self._transcript = TranscriptWriter(
            path=config["transcript"],
            fork_source_path=config.get("fork_of"),
            defers_prompts=bool(self._script.get("late_prompt_record")),
        )

    def run(self) -> None:
        """Process keys, permission decisions and timers until the process exits."""
        if self._script.get("stubborn_child"):
            _spawn_signal_ignoring_child()
        signal.signal(signal.SIGWINCH, lambda *_: self._draw_screen())
        self._run_startup(self._script.get("startup_dialog"))
        while True:
            self._draw_screen()
            sources: list[Any] = [_STDIN, *self._permission_dialogs]
            readable, _, _ = select.select(sources, [], [], self._timers.get_next_delay_s())
            if _STDIN in readable:
                for key, text in self._terminal.read_keys():
                    self._handle_key(key, text)
            for source in readable:
                if source != _STDIN:
                    self._handle_permission_decision(source)
            self._run_due_timers()

    def _run_due_timers(self) -> None:
        for timer in self._timers.pop_due_timers():
            if timer.turn_id in (None, self._turn_id):
                timer.callback()

    def _draw_screen(self) -> None:
        del self._scrollback[:-_MAX_SCROLLBACK_LINES]
        if dialog := self._dialog:
            self._terminal.draw_menu(
                self._scrollback,
                text_lines=dialog.text_lines,
                options=dialog.options,
                selected_index=dialog.selected_index,
            )
        else:
            self._terminal.draw_input_field(
                self._scrollback,
                draft=self._input_field.displayed_draft,
                hint=self._input_field.suggestion,
                footer="esc to interrupt" if self._turn_id else "? for shortcuts",
            )

    def _run_startup(self, dialog_kind: str | None) -> None:
        """Show the startup dialog `dialog_kind`, or if it is None, connect to the relay."""

        def on_select(option: str) -> None:
            if option == _EXIT_OPTION:
                raise SystemExit(1)
            self._run_startup(dialog_kind if dialog_kind == "stuck_trust" else None)

        if dialog_kind == "login":
            self._dialog = Dialog(
                text_lines=["Sign in to continue"],
                options=["Sign in", _EXIT_OPTION],
                on_select=on_select,
            )
        elif dialog_kind:
            options = [_TRUST_OPTION, _EXIT_OPTION]
            if dialog_kind == "trust_no":
                options.reverse()
            self._dialog = Dialog(
                text_lines=["Trust this folder?", os.getcwd(), "Files here can run code."],
                options=options,
                on_select=on_select,
            )
        else:
            self._draw_screen()
            if discard_duration_ms := self._script.get("deaf_ms"):
                time.sleep(discard_duration_ms / 1000)
                self._terminal.discard_input()
            if relay_argv := self._config.get("relay"):
                self._mcp_client = McpClient(relay_argv, self._script.get("lists_tools", True))

    def _handle_key(self, key: str, text: str) -> None:
        if key in ("FocusIn", "FocusOut"):
            self._input_field.is_focused = key == "FocusIn"
        elif self._dialog:
            self._handle_dialog_key(self._dialog, key, text)
        elif key in (PASTE_KEY, ""):
            self._input_field.insert_text(text)
        elif key == "Backspace":
            self._input_field.set_draft(self._input_field.draft[:-1])
        elif key == "Clear":
            self._input_field.set_draft("")
        elif key == "Esc" and self._turn_id:
            self._interrupt_turn()
        elif key == "Enter":
            self._handle_enter()
        elif key == "Exit":
            self._terminal.leave_raw_mode()
            raise SystemExit
        elif key == "Suspend":
            self._terminal.leave_raw_mode()
            os.killpg(0, signal.SIGTSTP)
            self._terminal.enter_raw_mode()

    def _handle_dialog_key(self, dialog: Dialog, key: str, text: str) -> None:
        self._write_record(type="dialog_key", key=key or text)
        if key == "Down":
            dialog.selected_index = (dialog.selected_index + 1) % len(dialog.options)
        elif key == "Up":
            dialog.selected_index = (dialog.selected_index - 1) % len(dialog.options)
        elif key == "Enter":
            self._dialog = None
            dialog.on_select(dialog.options[dialog.selected_index])
        elif key == "Esc" and self._turn_id:
            self._dialog = None
            self._interrupt_turn()

    def _interrupt_turn(self) -> None:
        message = {"content": "[Request interrupted by user]"}
        self._end_turn("Interrupted", type="user", message=message)

    def _handle_enter(self) -> None:
        prompt = self._input_field.handle_enter()
        if not prompt:
            return
        self._queued_prompts.append(prompt)
        if self._turn_id:
            self._call_hook("prompt", prompt=prompt)
        self._process_next_input()

    def _process_next_input(self) -> None:
        """Process the next queued prompt or task notification, unless a turn is open."""
        if self._turn_id:
            return
        if not self._queued_prompts:
            self._start_notification_turn()
            return
        prompt = self._queued_prompts.pop(0)
        if prompt.startswith("!"):
            self._scrollback.append(f"❯ {prompt[:200]}")
            os.system(f"({prompt[1:]}) </dev/null >/dev/null 2>&1")
        elif prompt == "/clear":
            clear_mode = self._script.get("clear")
            if clear_mode != "ignore":
                self._timers.add_timer(
                    _SLOW_CLEAR_MS if clear_mode == "slow" else 0, self._clear_session
                )
        else:
            self._start_prompt_turn(prompt)

    def _start_prompt_turn(self, prompt: str) -> None:
        start_time = time.time()
        body = _ENVELOPE_LINE.sub("", prompt)
        body = _MESSAGE_POINTER.sub(self._read_message, body).strip()
        rule = self._select_rule(body)
        if rule.get("then") == "swallow":
            return
        if rule.get("then") == "reject":
            self._reject_prompt(prompt, reason=rule.get("reply") or "Rejected.")
            return
        turn_id = os.urandom(8).hex()
        self._turn_id = turn_id
        self._context_tokens += rule.get("tokens") or len(prompt) // 4
        self._call_hook("prompt", prompt=prompt)
        self._scrollback += ["❯ " + prompt.partition("\n")[0], *_format_scrollback_lines(body)]
        self._write_record(
            type="user",
            promptSource="typed",
            promptId=turn_id,
            message={"content": prompt},
            body=body,
            at=start_time,
        )
        self._timers.add_timer(
            rule.get("turn_ms", 0), lambda: self._answer_prompt(body, rule), turn_id
        )

    def _select_rule(self, body: str) -> dict[str, Any]:
        """Return a copy of the script, overridden by the first rule that matches `body`."""
        for rule in self._script.get("rules") or ():
            if rule["match"] in body:
                return {**self._script, **rule}
        return dict(self._script)

    def _read_message(self, pointer_match: re.Match[str]) -> str:
        assert self._mcp_client  # only a launched leader is told to call a tool
        result = self._mcp_client.call_tool("read_message", message_id=pointer_match[1])["result"]
        return str(json.loads(result["content"][0]["text"])["content"])

    def _reject_prompt(self, prompt: str, reason: str) -> None:
        self._call_hook("prompt", prompt=prompt)
        notice = (
            f"UserPromptSubmit operation blocked by hook:\n{reason}\n\nOriginal prompt: {prompt}"
        )
        self._write_record(type="system", subtype="informational", content=notice)
        self._handle_key(PASTE_KEY, prompt)

    def _start_background_task(self, rule: dict[str, Any]) -> None:
        task_id = os.urandom(4).hex()

        def queue_notification() -> None:
            self._notifications.append((task_id, rule.get("later_reply") or "It has finished."))
            self._process_next_input()

        self._write_record(type="assistant", message={"content": [{"type": "tool_use"}]})
        self._record_tool_result("", toolUseResult={"backgroundTaskId": task_id})
        if rule.get("delay_ms"):
            self._timers.add_timer(rule["delay_ms"], queue_notification)

    def _start_notification_turn(self) -> None:
        if not self._notifications:
            return
        task_id, reply = self._notifications.pop(0)
        self._turn_id = os.urandom(8).hex()
        header = f"<task-id>{task_id}</task-id><status>completed</status>"
        self._write_record(
            type="user",
            promptSource="system",
            promptId=self._turn_id,
            message={"content": f"<task-notification>{header}</task-notification>"},
        )
        self._timers.add_timer(0, lambda: self._answer_prompt("", {"reply": reply}), self._turn_id)

    def _ask_question(self, question: str) -> None:
        call_id = os.urandom(4).hex()
        options = ["Yes", "No"]

        def on_select(option: str) -> None:
            self._record_tool_result(option, call_id=call_id)
            self._end_turn_with_reply(f"Chosen: {option}")

        arguments = {"questions": [{"question": question, "options": options}]}
        call = {"type": "tool_use", "id": call_id, "name": "AskUserQuestion", "input": arguments}
        self._write_record(type="assistant", message={"content": [call]})
        self._dialog = Dialog(text_lines=[question], options=options, on_select=on_select)

    def _publish_session(self, session_id: str) -> None:
        """Update the config file, from which the provider's `find_session` reads the session."""
        self._config |= {"session_id": session_id, "transcript": self._transcript.path}
        with open(f"{self._config_path}.new", "w") as file:
            json.dump(self._config, file)
        os.replace(file.name, self._config_path)

    def _clear_session(self) -> None:
        session_id = os.urandom(16).hex()
        self._transcript = self._transcript.create_successor(session_id)
        self._publish_session(session_id)
        self._scrollback = self._scrollback[:1]
        self._route_answers = []
        self._context_tokens = 0
        self._call_hook("session")

    def _answer_prompt(self, body: str, rule: dict[str, Any]) -> None:
        """Perform `rule`. Its `then` is removed, so a second call ends the turn normally."""
        self._route_answers += _ROUTE_ANSWER.findall(body)
        reply = rule.get("reply") or "Done: {task}"
        reply = reply.replace("{answers}", " ".join(self._route_answers))
        reply = reply.replace("{task}", body[:200])
        while self._queued_prompts:  # they join the turn, as at a tool result in Claude Code
            attachment = {"type": "queued_command", "prompt": self._queued_prompts.pop(0)}
            self._write_record(type="attachment", attachment=attachment)

        action = rule.pop("then", None)
        is_first_failure = rule.get("match") not in self._failed_rules
        if action in ("usage_limit", "transient_error"):
            self._failed_rules.add(rule["match"])
        if action == "usage_limit" and is_first_failure:
            self._usage_reset_time = int(time.time() + rule.get("delay_ms", 0) / 1000) + 1
        if time.time() < self._usage_reset_time:
            self._end_turn_with_error(
                "You've hit your limit",
                error="rate_limit",
                quotaLimits={"resetsAt": self._usage_reset_time},
            )
            return

        match action:
            case "transient_error" if is_first_failure:
                self._end_turn_with_error("API Error: 529", error="server_error")
            case "question":
                self._ask_question(reply)
            case "exit":
                raise SystemExit(1)
            case "hang":  # the screen looks idle, but no input is read
                self._end_turn_with_reply(reply)
                self._draw_screen()
                time.sleep(600)
            case "api_error":
                self._end_turn_with_error("API Error: 400")
            case "permission":
                self._ask_permission(body, rule)
            case "continue":
                self._continue_turn(body=body, rule=rule, reply=reply)
            case _:
                self._complete_turn(rule=rule, action=action, reply=reply)

    def _continue_turn(self, body: str, rule: dict[str, Any], reply: str) -> None:
        """Call the end hook but keep the turn open, as when another Stop hook continues it."""
        if rule.get("later_reply"):
            self._record_reply(reply)
            self._write_record(type="system", subtype="stop_hook_summary")
            rule["reply"] = rule["later_reply"]
        self._call_hook("end")
        delay_ms = rule.get("turn_ms", 0)
        self._timers.add_timer(delay_ms, lambda: self._answer_prompt(body, rule), self._turn_id)

    def _complete_turn(self, rule: dict[str, Any], action: str | None, reply: str) -> None:
        """Perform `action` and the tool calls of `rule`, then end the turn with `reply`."""
        if action == "background":
            self._start_background_task(rule)
        elif action == "move_transcript":
            self._transcript.move_file()
            self._publish_session(self._config["session_id"])
        if rule.get("shell"):
            os.system(f"({rule['shell']}\n) </dev/null >/dev/null 2>&1")
        if rule.get("send_to"):
            self._call_tool({"tool": "send_message", "to": rule["send_to"], "content": reply})
        results = [self._call_tool(call) for call in rule.get("calls") or ()]
        if action == "mute":
            self._end_turn_with_reply("")
        else:
            self._end_turn_with_reply(reply.replace("{results}", "\n".join(results)))

    def _ask_permission(self, body: str, rule: dict[str, Any]) -> None:
        def on_select(option: str) -> None:
            is_allowed = option == _ALLOW_OPTION
            self._write_record(type="permission", allowed=is_allowed)
            self._answer_prompt(body, rule if is_allowed else {"reply": f"Denied: {option}"})

        self._dialog = Dialog(
            text_lines=["Do you want to proceed?"],
            options=[_ALLOW_OPTION, "2. No"],
            on_select=on_select,
        )
        hook_argv = self._config.get("permission_hook")
        if self._script.get("hooks", True) and hook_argv:
            from subprocess import PIPE, Popen

            process = Popen(hook_argv, stdin=PIPE, stdout=PIPE, text=True)
            assert process.stdin and process.stdout
            with process.stdin:
                json.dump({"tool_name": "Bash", "tool_input": {"command": body}}, process.stdin)
            self._permission_dialogs[process.stdout] = self._dialog

    def _handle_permission_decision(self, hook_stdout: IO[str]) -> None:
        with hook_stdout:
            dialog = self._permission_dialogs.pop(hook_stdout)
            output = hook_stdout.read()
        if not output or dialog is not self._dialog or self._script.get("ignores_decisions"):
            return
        decision = json.loads(output)["hookSpecificOutput"]["decision"]
        self._dialog = None
        dialog.on_select(_ALLOW_OPTION if decision["behavior"] == "allow" else decision["message"])

    def _call_tool(self, call: dict[str, Any]) -> str:
        """Call the MCP tool `call["tool"]` with the other items of `call`, and return its text."""
        arguments = {key: value for key, value in call.items() if key != "tool"}
        self._write_record(type="assistant", message={"content": [{"type": "tool_use"}]})
        self._draw_screen()
        response = self._mcp_client.call_tool(call["tool"], **arguments) if self._mcp_client else {}
        result = response.get("result")
        text = str(result["content"][0]["text"]) if result else ""
        self._record_tool_result(text, is_error=not result or bool(result.get("isError")))
        return text

    def _record_tool_result(
        self, text: str, call_id: str | None = None, is_error: bool = False, **fields: Any
    ) -> None:
        result = {
            "type": "tool_result",
            "tool_use_id": call_id,
            "content": text,
            "is_error": is_error,
        }
        self._write_record(type="user", message={"content": [result]}, **fields)

    def _record_reply(self, reply: str) -> None:
        usage = {"input_tokens": self._context_tokens, "output_tokens": len(reply) // 4}
        content = [{"type": "text", "text": reply}]
        message = {"id": os.urandom(8).hex(), "content": content, "usage": usage}
        self._write_record(type="assistant", message=message)

    def _end_turn_with_reply(self, reply: str) -> None:
        self._record_reply(reply)
        self._call_hook("end", window=str(_CONTEXT_WINDOW_TOKENS))
        self._end_turn(reply, type="system", subtype="turn_duration")

    def _end_turn_with_error(self, text: str, **fields: Any) -> None:
        self._end_turn(
            text, type="assistant", isApiErrorMessage=True, message={"content": text}, **fields
        )

    def _end_turn(self, final_text: str, **record: Any) -> None:
        """Show `final_text`, write `record` as the turn's last, and process the next input."""
        self._scrollback += ["●", *_format_scrollback_lines(final_text)]
        if self._script.get("stale_spinner"):
            self._scrollback.append("✻ Working… (esc to interrupt)")
        self._write_record(**record, at=time.time())
        self._transcript.flush_deferred_line()
        self._turn_id = None
        self._process_next_input()

    def _call_hook(self, event: str, **fields: str) -> None:
        if self._script.get("hooks", True) and self._mcp_client:
            self._mcp_client.call_tool(
                _HOOK_TOOL,
                event=event,
                turn=self._turn_id,
                session_id=self._config["session_id"],
                transcript=self._config["transcript"],
                **fields,
            )

    def _write_record(self, **record: Any) -> None:
        transcript = self._transcript  # a delayed write goes to this file even after a clear
        line = transcript.encode_record(record)
        if lag_ms := self._script.get("transcript_lag_ms"):
            self._timers.add_timer(lag_ms, lambda: transcript.write_line(line))
        else:
            transcript.write_line(line)


def _format_scrollback_lines(text: str) -> list[str]:
    """Return the first 30 lines of `text`, truncated, indented and without control characters."""
    lines = text.split("\n", 30)[:30]
    return ["  " + re.sub(r"[\x00-\x1f]", " ", line[:200]) for line in lines]


def _spawn_signal_ignoring_child() -> None:
    """Start a child in its own process group that ignores SIGHUP and SIGTERM."""
    if os.fork() == 0:
        os.setpgid(0, 0)
        for signal_number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_IGN)
        os.execvp("sleep", ["sleep", "600"])


def main(config_path: str) -> None:
    FakeAgent(config_path).run()
