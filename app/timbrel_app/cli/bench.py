"""`timbrel bench`: run the engine's benchmark, which defines its own options."""

import argparse

from timbrel.bench import cli as bench_cli
from timbrel_app.cli.options import Subparsers
from timbrel_app.installer.runtime import require_torch


def register_commands(commands: Subparsers) -> None:
    # SUPPRESS keeps the value of a shared option, such as --model, that is given before the command.
    parser = commands.add_parser(
        "bench", help="time the standard job beside a baseline", argument_default=argparse.SUPPRESS
    )
    bench_cli.add_arguments(parser)
    parser.set_defaults(handler=run_benchmark, no_baseline=False, waits=False, low_bit=False)


def run_benchmark(args: argparse.Namespace) -> None:
    require_torch()
    bench_cli.run_command(args)
