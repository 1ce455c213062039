"""The first process of a pane: reads a command and an environment from a file, and executes it.

They are not passed through tmux, because a tmux server keeps a stale environment, rejects long
commands, and shows them to other users.
"""

# The built-in modules under `signal` and `os`. Importing those two would double the start-up time.
import _signal  # type: ignore[import-not-found]
import marshal
import posix
import sys

SPEC_FILE = "spec"  # holds the marshaled tuple (argv, environment, working directory)
TOKEN_VARIABLE = "TEAMLOG_TOKEN"


def main(directory: str, *inherited_names: str) -> None:
    """Execute the launch spec in `directory`.

    The command inherits TERM and the variables `inherited_names` from the pane's environment.
    """
    try:
        with open(f"{directory}/{SPEC_FILE}", "rb") as file:
            argv, environment, working_directory = marshal.load(file)
        # The file holds API keys. Deleting it also makes a second pane for the same launch fail.
        posix.unlink(file.name)
        posix.chdir(working_directory)
        for signal_number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these
            _signal.signal(signal_number, _signal.SIG_DFL)
        inherited = {name: posix.environ[name.encode()] for name in ("TERM", *inherited_names)}
        posix.execve(argv[0], argv, {**environment, **inherited, "PWD": working_directory})
    except OSError as error:
        sys.exit(f"teamlog could not start this agent: {error}")
