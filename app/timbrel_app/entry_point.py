"""Process start-up: configures logging and activates the installed torch runtime, then runs the command line."""

import logging
import os
import signal
import sys

from timbrel.errors import TimbrelError
from timbrel_app import logs
from timbrel_app.installer.runtime import activate_runtime

logger = logging.getLogger(__name__)

EXIT_TERMINATED = 143


def main() -> int:
    """Run the `timbrel` command and return its exit status. Unexpected exceptions are logged."""
    if sys.flags.isolated:
        _isolate_child_processes()
    logs.configure_logging()
    # Unlike the default action, an exception lets each writer remove its partial file.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_TERMINATED))
    try:
        activate_runtime()
        # Before Python 3.15 `__lazy_modules__` is ignored and this imports torch, so the runtime must be active.
        from timbrel_app.cli import main as cli

        return cli.main()
    except TimbrelError as error:
        print(f"timbrel: {error}", file=sys.stderr)
        return 1
    except Exception:
        logger.exception("timbrel: Unexpected error. It is logged in %s", logs.get_log_directory())
        return 1


def _isolate_child_processes() -> None:
    """Extend an installed copy's isolated mode (`python -I`) to the Python processes that it starts."""
    os.environ["PYTHONNOUSERSITE"] = "1"
    for name in ("PYTHONHOME", "PYTHONPATH"):
        os.environ.pop(name, None)
