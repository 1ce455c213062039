"""The contract of every chat service, with its real SDK, and then service-specific behavior."""

import asyncio
import logging
import socket
import threading
import traceback
from concurrent.futures import wait

import pytest

from teamlog.infra.chat.service import (
    ButtonPress,
    Card,
    ChatListener,
    InboundMessage,
    RequestRejectedError,
)
from teamlog.infra.chat.telegram import Telegram
from teamlog.infra.chat.wecom import WeCom
from tests.chat.servers import SERVERS
from tests.chat.telegram_server import find_auto_links
from tests.environment import wait_until

SERVICES = {"telegram": Telegram, "wecom": WeCom}
GROUP_CHAT = "-100"
UNAUTHORIZED_USER = "666"
CARD = Card("A-1" * 16, "coder asks to run", "rm -r build")
MARKUP = (
    "coder · r12 (2/3)\n😀 **b** [a](https://a.example) ![i](https://a.example/i.png) /approve\n"
    '```\n<@all> <font color="red">x</font> <think>hidden</think>\n`````\n# @admin &amp; \\* `'
)

pytestmark = pytest.mark.filterwarnings("ignore:.*retry_after")
only_telegram = pytest.mark.parametrize("service_name", ["telegram"])
only_wecom = pytest.mark.parametrize("service_name", ["wecom"])


class Client:
    """Runs `service` on an event loop in a thread, and records what its listener receives."""

    def __init__(self, service):
        self.service = service
        self.messages = []
        self.button_presses = []
        self.is_disk_full = False
        self.receive_future = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start_receiving(self):
        """Start `receive_updates`, wait until it connects or ends, and return this client."""
        connected = threading.Event()
        listener = ChatListener(
            on_connected=connected.set,
            on_message=self._on_message,
            on_button_press=self._on_button_press,
        )
        self.receive_future = self._submit_coroutine(self.service.receive_updates(listener))
        wait_until(lambda: connected.is_set() or self.receive_future.done())
        return self

    def check_credentials(self):
        """Return the exception that the check traceback_text, or None."""
        return self._submit_coroutine(self.service.check_credentials()).exception(30)

    def send_message(self, content, chat="7", reply_handle=None):
        """Return the exception that the send traceback_text, or None."""
        sending = self.service.send_message(chat, content, reply_handle)
        return self._submit_coroutine(sending).exception(30)

    def wait_for_message(self, count=1):
        """Wait until `count` messages have arrived, and return the last of those."""
        return wait_until(lambda: self.messages[count - 1 :])[0]

    def wait_until_stopped(self):
        """Wait for `receive_updates` to end, and return its exception or None."""
        assert wait([self.receive_future], 30).done
        return self.receive_future.exception()

    def list_tasks(self):
        return asyncio.all_tasks(self._loop)

    def close(self):
        for task in self.list_tasks():
            self._loop.call_soon_threadsafe(task.cancel)
        wait_until(lambda: not self.list_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _submit_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _on_message(self, message):
        if self.is_disk_full:
            raise OSError("the disk is full")
        self.messages.append(message)

    async def _on_button_press(self, button_press):
        self.button_presses.append(button_press)
        if button_press.user == UNAUTHORIZED_USER:
            return None
        return f"{button_press.choice} by {button_press.user}"


@pytest.fixture(params=SERVERS)
def service_name(request):
    return request.param


@pytest.fixture
def server(service_name):
    with SERVERS[service_name]() as server:
        yield server


@pytest.fixture
def make_client(service_name, server):
    clients = []

    def create_client(secret=server.secret, url=server.url, **settings):
        """`settings` override class attributes of the service."""
        service = SERVICES[service_name](server.bot_id, secret, url)
        for attribute, value in settings.items():
            assert hasattr(service, attribute), attribute
            setattr(service, attribute, value)
        client = Client(service)
        clients.append(client)
        return client

    yield create_client
    for client in clients:
        client.close()


@pytest.fixture
def client(make_client, server):
    client = make_client().start_receiving()
    wait_until(lambda: server.is_connected)
    return client


@pytest.fixture
def closed_url(server):
    """The URL of a port that is bound, but refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"{server.scheme}://127.0.0.1:{bound_socket.getsockname()[1]}"


def is_uncertain(error):
    """Return whether the message may have arrived despite `error`."""
    return error is not None and not isinstance(error, RequestRejectedError)


def is_transient(error):
    return isinstance(error, RequestRejectedError) and not error.is_permanent


def is_permanent(error):
    return isinstance(error, RequestRejectedError) and error.is_permanent


def test_the_credential_check_passes_only_with_the_valid_secret(make_client, server):
    assert make_client().check_credentials() is None
    assert is_permanent(make_client(secret=f"{server.secret}x").check_credentials())
    assert is_permanent(make_client(secret="").check_credentials())


def test_a_malformed_url_fails_the_credential_check(make_client, server):
    assert isinstance(
        make_client(url=f"{server.scheme}://127.0.0.1:port").check_credentials(),
        RequestRejectedError,
    )


def test_receiving_with_a_wrong_secret_is_rejected_permanently(make_client, server):
    assert is_permanent(
        make_client(secret=f"{server.secret}x").start_receiving().wait_until_stopped()
    )


def test_an_unreachable_service_is_a_transient_rejection(make_client, closed_url):
    client = make_client(url=closed_url)
    assert is_transient(client.check_credentials())
    assert is_transient(client.start_receiving().wait_until_stopped())
    assert is_transient(client.send_message("hello"))


def test_a_credential_check_does_not_disturb_the_open_connection(client, server):
    assert client.check_credentials() is None
    server.send_message("still there")
    assert client.wait_for_message().text == "still there"


def test_messages_are_received_in_order_with_the_services_ids(client, server):
    message_ids = [server.send_message(f"héllo {number}") for number in range(20)]
    client.wait_for_message(20)
    assert [message._replace(reply_handle=None) for message in client.messages] == [
        InboundMessage(message_id, "7", "7", True, f"héllo {number}")
        for number, message_id in enumerate(message_ids)
    ]


def test_a_redelivered_message_keeps_its_id(client, server):
    for key in "aab":
        server.send_message("again", key=key)
    first, second, third = (client.wait_for_message(count) for count in (1, 2, 3))
    assert first.id == second.id != third.id


@pytest.mark.parametrize("text", [".coder ask @ann", "/approve 3", "/id"])
def test_the_bot_mention_is_removed_from_a_group_message(client, server, text):
    server.send_message(text, user="8", chat=GROUP_CHAT)
    message = client.wait_for_message()
    assert (message.chat, message.user, message.is_private) == (GROUP_CHAT, "8", False)
    assert message.text == text


def test_a_mention_of_another_user_is_kept(client, server):
    server.send_message("@team_bottle knows")
    assert client.wait_for_message().text == "@team_bottle knows"


def test_a_photo_has_no_text(client, server):
    server.send_message(None)
    assert client.wait_for_message().text is None


@pytest.mark.parametrize("text", [MARKUP, "`" * 3800, "😀" * 950, "/a " * 1266 + "/a"], ids=len)
def test_text_is_displayed_and_quoted_verbatim(client, server, text):
    assert client.send_message(text) is None
    [shown] = server.bot_messages
    assert shown[:4] == ("7", text, None, False)
    server.send_message("why?", quoted_message=shown)
    message = client.wait_for_message()
    assert (message.text, message.quoted_text) == ("why?", text)


def test_text_over_the_size_limit_is_rejected_permanently(client, server):
    assert is_permanent(client.send_message("x" * 21_000))
    assert not server.bot_messages


@pytest.mark.parametrize("content", ["done", CARD])
def test_a_send_with_a_reply_handle_is_a_reply(client, server, content):
    server.send_message("go", chat=GROUP_CHAT)
    assert client.send_message(content, GROUP_CHAT, client.wait_for_message().reply_handle) is None
    assert [(shown.chat, shown.is_reply) for shown in server.bot_messages] == [(GROUP_CHAT, True)]


def test_a_card_displays_the_longest_detail_in_full_in_each_chat(client, server):
    card = CARD._replace(detail="😀" * client.service.max_card_characters)
    assert [client.send_message(card, chat) for chat in ("7", GROUP_CHAT)] == [None, None]
    text = f"{card.title}\n{card.detail}"
    assert [shown[:3] for shown in server.bot_messages] == [
        ("7", text, card.id),
        (GROUP_CHAT, text, card.id),
    ]


@pytest.mark.parametrize(("chat", "choice"), [("7", "allow"), (GROUP_CHAT, "deny")])
def test_a_button_press_is_received_and_its_outcome_displayed(client, server, chat, choice):
    client.send_message(CARD, chat)
    server.press_button(server.bot_messages[0], choice)
    assert wait_until(lambda: server.outcomes) == [f"{choice} by 7"]
    assert client.button_presses == [ButtonPress(chat, "7", chat == "7", CARD.id, choice)]


def test_an_unauthorized_button_press_displays_nothing(client, server):
    client.send_message(CARD, GROUP_CHAT)
    server.press_button(server.bot_messages[0], "allow", user=UNAUTHORIZED_USER)
    server.press_button(server.bot_messages[0], "deny")
    assert wait_until(lambda: server.outcomes) == ["deny by 7"]
    assert [press.user for press in client.button_presses] == [UNAUTHORIZED_USER, "7"]


@pytest.mark.parametrize(
    ("failure", "is_expected_error", "shown_count"),
    [
        ("reject", is_transient, 0),
        ("forbid", is_permanent, 0),
        ("drop_before", is_uncertain, 0),
        ("drop_after", is_uncertain, 1),
        ("hang_before", is_uncertain, 0),
        ("hang_after", is_uncertain, 1),
        ("break_after", is_uncertain, 1),
    ],
)
@pytest.mark.parametrize("is_reply", [False, True])
def test_a_failed_send_reports_whether_it_may_have_arrived_and_is_not_retried(
    make_client, server, failure, is_expected_error, shown_count, is_reply
):
    client = make_client(timeout_s=2 if "hang" in failure else 60).start_receiving()
    server.send_message("go")
    server.send_failures += [failure, None]
    reply_handle = client.wait_for_message().reply_handle if is_reply else None
    assert is_expected_error(client.send_message("once", reply_handle=reply_handle))
    assert (len(server.bot_messages), server.send_failures) == (shown_count, [None])


def test_receiving_ends_with_the_connection_and_can_restart(client, server):
    server.drop_connections()
    client.wait_until_stopped()
    wait_until(lambda: not client.list_tasks())
    client.start_receiving()
    server.send_message("back")
    assert client.wait_for_message().text == "back"
    assert client.send_message("welcome") is None


def test_a_listener_exception_ends_receiving(client, server):
    client.is_disk_full = True
    server.send_message("hello")
    assert str(client.wait_until_stopped()) == "the disk is full"


def test_canceling_leaves_no_task_or_connection(client, server):
    client.send_message("hello")
    client.receive_future.cancel()
    wait_until(lambda: not client.list_tasks() and not server.is_connected)


def test_a_second_receiver_disconnects_the_first(client, make_client, server):
    second = make_client().start_receiving()
    assert client.wait_until_stopped()
    server.send_message("hello")
    assert second.wait_for_message().text == "hello"


def test_no_secret_or_text_is_logged_or_raised(make_client, server, closed_url, caplog, capfd):
    caplog.set_level(logging.INFO, "markdown_it")  # used only by the fake server
    caplog.set_level(logging.DEBUG)
    client = make_client().start_receiving()
    server.send_message("confidential")
    client.wait_for_message()
    server.send_failures += [None, "reject", "forbid", "break_after", "drop_after"]
    errors = [client.send_message("confidential") for _ in range(5)][1:]
    errors += [
        make_client(secret=f"{server.secret}x").check_credentials(),
        make_client(url=closed_url).check_credentials(),
    ]
    log_text = caplog.text + "".join(capfd.readouterr())
    traceback_text = "".join(line for error in errors for line in traceback.format_exception(error))
    assert "confidential" not in log_text
    assert server.secret[-12:] not in log_text + traceback_text


@only_telegram
def test_telegram_delivers_messages_sent_while_disconnected(make_client, server):
    server.send_message("early")
    assert make_client().start_receiving().wait_for_message().text == "early"
    wait_until(lambda: not server.unconfirmed_updates)


@only_telegram
def test_telegram_redelivers_a_message_after_a_listener_exception(client, server):
    client.is_disk_full = True
    message_id = server.send_message("hello")
    client.wait_until_stopped()
    client.is_disk_full = False
    assert client.start_receiving().wait_for_message().id == message_id


@only_telegram
def test_telegram_edits_and_notices_are_not_messages(client, server):
    server.edit_message(server.send_message("first"), "changed")
    server.send_message(None, chat=GROUP_CHAT, photo=[], new_chat_title="Renamed")
    server.send_message("second")
    assert client.wait_for_message(2).text == "second"


@only_telegram
def test_telegram_quotes_only_the_bots_own_messages(client, server):
    client.send_message("coder · r12")
    [shown] = server.bot_messages
    shown.raw["message"]["from"] = {"id": 8, "is_bot": False, "first_name": "Team"}
    server.send_message("why?", quoted_message=shown)
    assert client.wait_for_message().quoted_text is None


@only_telegram
def test_telegram_identifies_an_anonymous_sender_by_its_sender_chat(client, server):
    server.send_message(
        "hello", "1087968824", GROUP_CHAT, sender_chat={"id": -5, "type": "channel"}
    )
    assert client.wait_for_message().user == "-5"


@only_telegram
@pytest.mark.parametrize(
    "text", [MARKUP, "😀😀 请/approve吧 (@admin) t.me/team_bot?start=x", "😀 /a " * 101], ids=len
)
def test_telegram_creates_no_auto_links_in_text_or_cards(client, server, text):
    client.send_message(text)
    client.send_message(CARD._replace(detail=text))
    server.press_button(server.bot_messages[1], "deny")
    assert find_auto_links({"text": text})
    for form in (
        server.bot_messages[0].raw,
        server.bot_messages[1].raw,
        wait_until(lambda: server.edits)[0],
    ):
        assert not find_auto_links(form)
        assert "parse_mode" not in form and form["link_preview_options"]["is_disabled"]


@only_telegram
def test_telegram_adds_no_entities_to_plain_text(client, server):
    client.send_message("coder · r12 (2/3)\nDone, and/or nearly.")
    assert not server.bot_messages[0].raw.get("entities")


@only_telegram
def test_telegram_replies_even_if_the_question_was_deleted(client, server):
    client.send_message("done", reply_handle="12")
    reply = server.bot_messages[0].raw["reply_parameters"]
    assert reply == {"message_id": 12, "allow_sending_without_reply": True}


@only_telegram
def test_telegram_removes_the_buttons_even_if_the_callback_query_has_expired(client, server):
    server.accepts_callback_answers = False
    client.send_message(CARD)
    server.press_button(server.bot_messages[0], "deny", user=UNAUTHORIZED_USER)
    server.press_button(server.bot_messages[0], "allow")
    server.send_message("next")
    client.wait_for_message()
    [edit] = server.edits
    assert edit["text"] == f"{CARD.title}\n{CARD.detail}\n\nallow by 7"
    assert "reply_markup" not in edit


@only_telegram
def test_telegram_reports_the_retry_delay(client, server):
    server.send_failures.append("reject")
    assert client.send_message("hello").retry_after_s == 1


@only_telegram
@pytest.mark.parametrize("secret", ["", "no-colon", "1:another-bots", "4242:a b\n"])
def test_telegram_accepts_only_the_bots_complete_token(make_client, closed_url, secret):
    assert is_permanent(make_client(secret, closed_url).check_credentials())


@only_telegram
def test_telegram_masks_the_token_in_an_error_page_that_echoes_the_url(make_client, server, caplog):
    error = make_client(url=f"{server.url}/wrong").check_credentials()
    assert "/wrong/bot4242:***" in str(error)
    assert server.secret not in "".join(traceback.format_exception(error)) + caplog.text


@only_wecom
def test_wecom_extracts_the_text_of_voice_and_mixed_messages(client, server):
    image = {"msgtype": "image", "image": {}}
    first, last = ({"msgtype": "text", "text": {"content": text}} for text in ("@Team see", "this"))
    server.send_message(None, msgtype="voice", voice={"content": "spoken"})
    server.send_message(
        None, chat=GROUP_CHAT, msgtype="mixed", mixed={"msg_item": [first, image, last]}
    )
    server.send_message(None, msgtype="mixed", mixed={"msg_item": [image]})
    assert [client.wait_for_message(count).text for count in (1, 2, 3)] == [
        "spoken",
        "see\nthis",
        None,
    ]


@only_wecom
def test_wecom_accepts_a_quote_of_rendered_text(client, server):
    server.send_message("why?", quote={"msgtype": "text", "text": {"content": "coder · r12\nDone"}})
    assert client.wait_for_message().quoted_text == "coder · r12\nDone"


@only_wecom
def test_wecom_sends_a_new_message_if_the_reply_handle_has_expired(client, server):
    server.send_message("go")
    server.reply_handles.clear()
    assert client.send_message("done", reply_handle=client.wait_for_message().reply_handle) is None
    assert [shown[:4] for shown in server.bot_messages] == [("7", "done", None, False)]


@only_wecom
def test_wecom_stops_receiving_after_a_graceful_close(client, server):
    server.close_gracefully()
    client.wait_until_stopped()
    wait_until(lambda: not client.list_tasks())
    assert is_transient(client.send_message("hello"))


@only_wecom
def test_wecom_stops_receiving_when_pings_are_unanswered(make_client, server):
    server.answers_pings = False
    assert make_client(heartbeat_s=0.05).start_receiving().wait_until_stopped() is None


@only_wecom
def test_wecom_stops_receiving_when_its_subscription_is_lost(client, server):
    server.is_subscribed = False
    assert is_transient(client.send_message("hello"))
    client.wait_until_stopped()


@only_wecom
def test_wecom_reports_that_another_program_replaced_its_connection(client, make_client):
    make_client().check_credentials()
    assert "another program" in str(client.wait_until_stopped())
