"""The `timbrel` command: builds the parser, runs the selected handler and maps errors to exit statuses.

Every command module is imported to build the parser, so each lists the imports that only its handlers need in
`__lazy_modules__`.
"""

__lazy_modules__ = ["timbrel.library.stacks"]

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from timbrel.errors import Refused, TimbrelError
from timbrel.library.stacks import find_stack
from timbrel_app.cli import (
    adapters,
    bench,
    doctor,
    history,
    models,
    normalize,
    projects,
    scripts,
    serve,
    setup,
    stacks,
    synthesize,
    train,
    voices,
    window,
)
from timbrel_app.cli.options import ALL_OPTION_GROUPS, add_shared_options, parse_adapter, set_shared_defaults

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141

# In the order that `--help` lists them.
COMMAND_MODULES = (
    window,
    synthesize,
    normalize,
    scripts,
    projects,
    voices,
    history,
    models,
    serve,
    train,
    adapters,
    stacks,
    setup,
    doctor,
    bench,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv`) and return its exit status."""
    _configure_standard_streams()
    try:
        try:
            return _run_command(build_parser().parse_args(argv))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has exited, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return EXIT_BROKEN_PIPE


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all commands. It stores the function that runs the selected one as `handler`."""
    parser = argparse.ArgumentParser(
        prog="timbrel", description="Make speech, with stackable voice adapters. With no command, open the window."
    )
    add_shared_options(parser, ALL_OPTION_GROUPS)
    set_shared_defaults(parser)
    parser.set_defaults(handler=window.run_window, files=[], allow_host=None)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for module in COMMAND_MODULES:
        module.register_commands(commands)
    return parser


def _run_command(args: argparse.Namespace) -> int:
    try:
        args.adapter = _resolve_adapters(args.stack, args.adapter)
        args.handler(args)
    except BrokenPipeError:
        raise
    except (TimbrelError, OSError) as error:
        print(f"timbrel: {error}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return EXIT_INVALID_INPUT if isinstance(error, Refused) else EXIT_FAILURE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return EXIT_SUCCESS


def _resolve_adapters(stack_name: str | None, adapter_arguments: Sequence[str]) -> list[tuple[Path, float]]:
    """Return the (path, strength) pairs of `--stack`, followed by those of each `--adapter`."""
    stack_adapters = find_stack(stack_name).adapters if stack_name else []
    return [*stack_adapters, *map(parse_adapter, adapter_arguments)]


def _configure_standard_streams() -> None:
    """Make printing safe: a console's encoding may lack a character, and a desktop launcher provides no console."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, Path(os.devnull).open("w", errors="replace"))  # noqa: SIM115 (open until exit)
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
