"""The fake agent's input field, and the scripted faults of its Enter key."""

import time

_MAX_UNCOLLAPSED_CHARACTERS = 800
_MIN_ENTER_DELAY_S = 0.05  # with `newline_if_hasty`, an earlier Enter inserts a newline


class InputField:
    """The text that has been typed or pasted, and not yet submitted."""

    def __init__(self, enter_mode: str | None, suggestion: str) -> None:
        """`enter_mode` and `suggestion` are the script's `enter` and `suggestion`."""
        self.draft = ""
        self.displayed_draft = ""  # with long pastes collapsed
        self.suggestion = suggestion
        self.is_focused = enter_mode != "needs_focus"
        self._enter_mode = enter_mode
        self._last_input_time = 0.0
        self._enter_count = 0

    def insert_text(self, text: str) -> None:
        self.draft += text
        if len(text) > _MAX_UNCOLLAPSED_CHARACTERS:
            newline_count = text.count("\n")
            self.displayed_draft += f"[Pasted text #1 +{newline_count} lines]"
        else:
            self.displayed_draft += text
        self._last_input_time = time.monotonic()

    def set_draft(self, text: str) -> None:
        self.draft = text
        self.displayed_draft = text

    def handle_enter(self) -> str | None:
        """Return the prompt that Enter submits, or None if it submits nothing."""
        self._enter_count += 1
        is_early = time.monotonic() - self._last_input_time < _MIN_ENTER_DELAY_S
        if self._enter_mode == "newline_if_hasty" and is_early:
            self.draft += "\n"
            self.displayed_draft += "\n"
            return None
        is_ignored = (
            self._enter_mode == "never"
            or (self._enter_mode == "drop_first" and self._enter_count == 1)
            or (self._enter_mode == "needs_focus" and not self.is_focused)
        )
        prompt = self.draft.strip() or self.suggestion
        if is_ignored or not prompt:
            return None
        self.set_draft("")
        return prompt
