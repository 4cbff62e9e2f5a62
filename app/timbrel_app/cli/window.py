"""`timbrel open`, and `timbrel` with no command: start the window."""

__lazy_modules__ = ["timbrel_app.gui.app"]

import argparse
import gc

from timbrel.utils.paths import expand_user_path
from timbrel_app.cli.options import ALL_OPTION_GROUPS, Subparsers, add_command
from timbrel_app.gui.app import run_gui


def register_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "open", run_window, "give files to the window, as if dropped", ALL_OPTION_GROUPS)
    parser.add_argument("files", nargs="*", type=expand_user_path, metavar="FILE")
    parser.add_argument("--allow-host", action="append", metavar="NAME", help="another name for the local API")


def run_window(args: argparse.Namespace) -> None:
    gc.disable()  # the window collects on its own timer, and the imports before it create no garbage
    try:
        run_gui(args)
    finally:
        gc.enable()
