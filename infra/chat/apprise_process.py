"""Sends the notification on stdin through Apprise, which the coordinator thus never imports."""

import sys

import apprise
import orjson


def main() -> None:
    request = orjson.loads(sys.stdin.buffer.read())
    apprise.logger.disabled = True  # its messages can quote the URL
    client = apprise.Apprise()
    if not client.add(request["url"]):
        sys.exit("Apprise does not accept the URL")
    is_sent = client.notify(
        title=request["title"], body=request["body"], body_format=apprise.NotifyFormat.TEXT
    )
    if not is_sent:
        sys.exit("the service did not accept the notification")


if __name__ == "__main__":
    main()
