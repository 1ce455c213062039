"""The size of a worker's window follows an attached client, and is restored when it detaches."""

from tests.environment import wait_until
from tests.tmux_client import attach_client


def test_every_window_is_restored_after_a_tiny_client_detaches(env):
    env.start_team({"a": {}, "b": {}})

    def get_sizes():
        return env.tmux.cmd("list-panes", "-a", "-F", "#{pane_width}x#{pane_height}").stdout

    def select_window(name, expected_width):
        env.run_pane_command(name, "select-window")
        wait_until(
            lambda: (
                env.run_pane_command(name, "display", "-p", "#{pane_width}")
                == [str(expected_width)]
            )
        )

    for columns, rows in ((2, 2), (100, 30)):
        with attach_client(
            env.workspace.get_tmux_socket_path("current"), columns=columns, rows=rows
        ):
            select_window("a", expected_width=columns)
            select_window("b", expected_width=columns)
        wait_until(lambda: get_sizes() == ["160x48", "160x48"])
    message_id = env.deliver_message("a", "hello")
    assert wait_until(lambda: env.list_received_ids("a")) == [message_id]
