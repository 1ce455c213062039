"""Runs a standard-library-only teamlog module in a Python that starts in a few milliseconds."""

import os
import sys

_IMPORT_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
_BOOTSTRAP_TEMPLATE = (
    "import sys; sys.path.append(sys.argv.pop(1)); from {} import main; main(*sys.argv[1:])"
)


def build_isolated_python_command(module: str, *arguments: str) -> list[str]:
    """Return the argv that calls `main(*arguments)` of `module`, without `site` or PYTHONPATH."""
    bootstrap_code = _BOOTSTRAP_TEMPLATE.format(module)
    return [sys.executable, "-IS", "-Xutf8", "-c", bootstrap_code, _IMPORT_ROOT, *arguments]
