"""The user's side of a chat with a team."""

from tests.environment import wait_until


class ChatUser:
    """A chat user who reaches the team in `env` through `server`, a fake of `service`."""

    def __init__(self, env, service, server):
        self.env = env
        self.service = service
        self.server = server
        self.send_message = server.send_message
        self.press_button = server.press_button
        self.bot_messages = server.bot_messages

    def connect_bot(self, *options, env=None, secret=None):
        """Run `teamlog chat connect`, by default in `self.env` with the valid secret."""
        bot_options = ["--bot-id", self.server.bot_id, "--url", self.server.url]
        stdin = f"{secret or self.server.secret}\r\n".encode()
        reply = (env or self.env).run_json(
            "chat connect", self.service, *bot_options, *options, stdin=stdin
        )
        assert self.server.secret not in str(reply)
        return reply

    def start(self, agents, **settings):
        """Start a team, connect the bot, and authorize user 7."""
        self.env.start_team(agents, **settings)
        assert self.connect_bot()["ok"]
        self.env.expect_success("chat allow", "7")
        self.wait_until_connected()

    def wait_until_connected(self):
        wait_until(lambda: self.server.is_connected and not self.get_connection_error())

    def get_status(self):
        return self.env.expect_success("chat status")

    def get_connection_error(self):
        return self.get_status()["services"][self.service]["fault"]

    def find_messages(self, text):
        """Return the bot's messages that contain `text`."""
        return [message for message in self.bot_messages if text in message.text]

    def wait_for_message(self, text):
        """Wait for a bot message that contains `text`, and return the first."""
        return wait_until(lambda: self.find_messages(text))[0]

    def wait_for_card(self, index=0):
        """Wait for the card at `index` among the bot's cards, and return it."""
        return wait_until(
            lambda: [message for message in self.bot_messages if message.card_id][index:]
        )[0]

    def wait_until_idle(self):
        """Wait until the agents are idle, no route is open, and the outbox is empty."""
        self.env.wait_until_idle()
        wait_until(
            lambda: (
                not self.env.expect_success("routes")["routes"] and not self.get_status()["outbox"]
            )
        )
