"""Sends the alerts in a team's outbox to its `notify_command` and its `notify_urls`."""

import time
from collections.abc import Sequence
from pathlib import Path

from teamlog.domain import hosts
from teamlog.domain.chat import alerts
from teamlog.domain.events.base import Event
from teamlog.domain.teams import consent
from teamlog.infra.chat import alert_sender
from teamlog.infra.chat.alert_sender import SendResult
from teamlog.infra.coordinator.controllers.base import Controller
from teamlog.infra.coordinator.event_writer import EventWriter
from teamlog.infra.coordinator.workspace_git import WorkspaceGit

_COALESCING_DELAY_S = 2  # from the first alert of a burst
_MIN_SEND_INTERVAL_S = 5
_MAX_RETRY_DELAY_S = 300


class AlertController(Controller):
    """Runs on the team's first host, so that a send in progress is never another host's."""

    def __init__(self, writer: EventWriter, workspace_git: WorkspaceGit) -> None:
        super().__init__("an alert")
        self._writer = writer
        self._workspace_git = workspace_git
        # By address, on the monotonic clock.
        self._due_times: dict[str, float] = {}
        self._earliest_send_times: dict[str, float] = {}

    def on_events(self, events: Sequence[Event]) -> None:
        if self._writer.team.chat.outbox:
            self.wake()

    def on_reload(self) -> None:
        if self._writer.team.chat.outbox:
            self.wake()

    async def reconcile(self) -> float | None:
        writer = self._writer
        if not writer.team.chat.outbox or writer.host_name != writer.team.default_host:
            return None
        if interrupted_ids := [post.id for post in alerts.list_posts(writer.team, "sending")]:
            cause = "teamlog stopped while it was being sent"
            await writer.store_events(
                alerts.end_send(writer.team, interrupted_ids, "uncertain", cause)
            )
        if not writer.team.running:
            return None
        now = time.monotonic()
        self._due_times = {
            post.chat: self._due_times.get(post.chat) or self._get_due_time(post.chat, now)
            for post in alerts.list_posts(writer.team, "waiting")
        }
        if not self._due_times:
            return None
        address = min(self._due_times, key=self._due_times.__getitem__)
        if self._due_times[address] > now:
            return self._due_times[address] - now
        del self._due_times[address]
        await self._send_waiting_alerts(address)
        return 0

    def _get_due_time(self, address: str, now: float) -> float:
        return max(now + _COALESCING_DELAY_S, self._earliest_send_times.get(address, 0))

    async def _send_waiting_alerts(self, address: str) -> None:
        writer = self._writer
        git = await self._workspace_git.open_repository_or_default()
        await writer.store_events(alerts.begin_send(writer.stream, address))
        posts = alerts.list_posts(writer.team, "sending")
        if not posts:
            return
        post_ids = [post.id for post in posts]
        attempt_count = min(post.attempt_count for post in posts)
        batch = [alerts.build_alert(writer.stream, post) for post in posts]
        result = await self._send_batch(address, batch, git.directory, git.build_environment())
        delay_s = _MIN_SEND_INTERVAL_S
        if result.status == "waiting":
            delay_s = min(_MIN_SEND_INTERVAL_S * 2 ** (attempt_count - 1), _MAX_RETRY_DELAY_S)
        self._earliest_send_times[address] = time.monotonic() + delay_s
        await writer.store_with_retry(
            lambda: alerts.end_send(writer.team, post_ids, result.status, result.cause)
        )

    async def _send_batch(
        self, address: str, batch: list[alerts.Alert], root: Path, environment: dict[str, str]
    ) -> SendResult:
        team = self._writer.team
        settings = team.config
        if not consent.are_alerts_granted(team):
            return SendResult("failed", "the operator has not agreed to it in this workspace")
        notification = alert_sender.build_notification(settings.name, root, batch, environment)
        if address == alerts.COMMAND_ADDRESS:
            command = str(settings.notify_command)
            return await alert_sender.send_to_command(command, notification, root, environment)
        team_directory = Path(hosts.relocate_path(team, settings.team_dir, str(root)))
        _, _, url_id = address.partition(":")
        return await alert_sender.send_to_url(team_directory, url_id, notification, environment)
