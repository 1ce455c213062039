"""Tracks the subagents and commands that a CLI runs in the background, from its transcript."""

from collections import deque

_MAX_FINISHED_TASKS = 256


class BackgroundTasks:
    """The state of one CLI's background tasks.

    A task has *ended* when it stops running, and is *finished* once the model has been notified
    of that. A task that ends during a response stays *pending* until it is finished.
    """

    def __init__(self) -> None:
        # The dictionaries are used as ordered sets.
        self._started_ids: dict[str, None] = {}  # started since the latest message
        self._pending_ids: dict[str, None] = {}  # the subset that is not finished
        self._running_ids: set[str] = set()  # started for any message
        self._unread_ids: list[str] = []  # ended, but not finished
        self._finished_ids: deque[str] = deque(maxlen=_MAX_FINISHED_TASKS)

    def reset_for_new_message(self) -> None:
        """Forget the tasks of earlier messages. The log stores which of them are pending."""
        self._started_ids.clear()
        self._pending_ids.clear()

    def record_start(self, task_id: str) -> None:
        self._started_ids[task_id] = None
        self._pending_ids[task_id] = None
        self._running_ids.add(task_id)
        if task_id in self._finished_ids:  # a subagent can be resumed
            self._finished_ids.remove(task_id)

    def record_end(self, task_id: str, is_read: bool) -> None:
        """Record that `task_id` ended. `is_read` is whether the model has been notified."""
        self._running_ids.discard(task_id)
        if not is_read:
            if task_id not in self._unread_ids:
                self._unread_ids.append(task_id)
            return
        self._pending_ids.pop(task_id, None)
        if task_id not in self._finished_ids:
            self._finished_ids.append(task_id)

    def mark_all_read(self) -> None:
        """Record that the model has been notified of every task that has ended."""
        while self._unread_ids:
            self.record_end(self._unread_ids.pop(), is_read=True)

    def is_from_latest_message(self, task_id: str) -> bool:
        return task_id in self._started_ids

    def has_running_tasks(self) -> bool:
        return bool(self._running_ids)

    def list_pending_ids(self) -> tuple[str, ...]:
        return tuple(self._pending_ids)

    def get_finished_ids(self) -> frozenset[str]:
        return frozenset(self._finished_ids)

    def get_ended_ids(self) -> frozenset[str]:
        """Return the ids of the ended tasks, whether or not the model has been notified."""
        return frozenset([*self._finished_ids, *self._unread_ids])
