"""`timbrel serve`: run the local API until SIGINT or SIGTERM."""

__lazy_modules__ = ["signal", "timbrel_app.server.hosting"]

import argparse
import contextlib
import signal
import sys
import time

from timbrel_app.cli.console import ProgressLine, load_engine, print_result
from timbrel_app.cli.options import Subparsers, add_command, add_model_options, add_stack_options
from timbrel_app.server import API_KEY_ENV_VAR, DEFAULT_PORT, LOOPBACK_HOST
from timbrel_app.server.hosting import Server

SLEEP_INTERVAL_SECONDS = 0.5  # short, because Ctrl+C cannot interrupt a wait on Windows


def register_commands(commands: Subparsers) -> None:
    option_groups = [add_model_options, add_stack_options]
    parser = add_command(commands, "serve", run_server, "offer OpenAI's speech API", option_groups)
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, metavar="N", help="0 is any (default: %(default)s)")
    parser.add_argument("--host", default=LOOPBACK_HOST, metavar="ADDRESS", help="any other than loopback needs a key")
    parser.add_argument(
        "--key", help=f"that clients must send (default: {API_KEY_ENV_VAR}, which other users cannot see)"
    )
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="another name for this machine"
    )


def run_server(args: argparse.Namespace) -> None:
    """Bind the address first, so that an invalid one fails before the model loads, then serve."""
    with contextlib.closing(Server(args.host, args.port, args.key, args.allow_host)) as server:
        with ProgressLine() as progress_line:
            engine = load_engine(args, progress_line)
            engine.set_adapters(args.adapter)
            if engine.placement.note:
                progress_line.print_message(engine.placement.note)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt), server.serving(engine) as url:
            print_result(args, {"url": url}, f"Serving {url} on {engine.placement.description}. Ctrl+C stops it.")
            sys.stdout.flush()
            while True:
                time.sleep(SLEEP_INTERVAL_SECONDS)
