"""Options that several commands share."""

__lazy_modules__ = ["timbrel.library.adapters"]

import argparse
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path

from timbrel.errors import Refused
from timbrel.library.adapters import find_adapter
from timbrel.types.request import DEFAULT_MODEL, DEVICES, DTYPE_NAMES, QUALITIES, validate_strength
from timbrel.utils.paths import expand_user_path

type Subparsers = argparse._SubParsersAction[ArgumentParser]
type Handler = Callable[[argparse.Namespace], None]
type OptionGroup = Callable[[ArgumentParser], None]


def add_command(
    subparsers: Subparsers, name: str, handler: Handler, summary: str, option_groups: Sequence[OptionGroup] = ()
) -> ArgumentParser:
    """Add the command or action `name`, which runs `handler` and accepts `--json` and `option_groups`."""
    parser = subparsers.add_parser(name, help=summary)
    add_shared_options(parser, option_groups)
    parser.set_defaults(handler=handler)
    return parser


def add_actions(parser: ArgumentParser) -> Subparsers:
    """Give a command its own subcommands. The command's handler runs if none is selected."""
    return parser.add_subparsers(dest="action", metavar="ACTION")


def add_shared_options(parser: ArgumentParser, option_groups: Sequence[OptionGroup]) -> None:
    """Add `option_groups` and `--json`.

    These options are accepted both before and after the command. They default to `SUPPRESS`, because a subparser's
    default would overwrite a value given before the command.
    """
    for add_group in option_groups:
        add_group(parser)
    parser.add_argument("--json", action="store_true", default=SUPPRESS, help="print the result as JSON")


def set_shared_defaults(root_parser: ArgumentParser) -> None:
    """Set the defaults of the shared options, which only the root parser may have."""
    root_parser.set_defaults(
        model=None,
        device="auto",
        dtype="auto",
        adapter=[],
        stack=None,
        voice=None,
        voice_text=None,
        seed=None,
        steps=None,
        quality=None,
        language=None,
        json=False,
    )


def add_model_name_option(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default=SUPPRESS, metavar="NAME|DIR", help=f"default: {DEFAULT_MODEL}")


def add_model_options(parser: ArgumentParser) -> None:
    add_model_name_option(parser)
    parser.add_argument("--device", default=SUPPRESS, choices=DEVICES, help="default: CUDA if it works, else the CPU")
    parser.add_argument(
        "--dtype", default=SUPPRESS, choices=DTYPE_NAMES, help="how weights are held (default: the fastest that fits)"
    )


def add_stack_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--adapter",
        action="append",
        default=SUPPRESS,
        metavar="PATH[:STRENGTH]",
        help="a LoRA's path or its name in the library, at -2 to 2; repeatable",
    )
    parser.add_argument(
        "--stack", default=SUPPRESS, metavar="NAME", help="a saved stack, to which any --adapter is added"
    )


def add_synthesis_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--voice",
        default=SUPPRESS,
        metavar="NAME|FILE",
        help="a voice's name, or a clip to clone (default: the adapter's)",
    )
    add_voice_text_option(parser)
    add_language_option(parser)
    parser.add_argument("--seed", type=int, default=SUPPRESS, metavar="N", help="the same seed gives the same take")
    parser.add_argument("--steps", type=int, default=SUPPRESS, metavar="N", help="flow steps (default: the model's)")
    parser.add_argument(
        "--quality", default=SUPPRESS, choices=QUALITIES, help="a preset (default: the model's own settings)"
    )


ALL_OPTION_GROUPS = (add_model_options, add_stack_options, add_synthesis_options)


def add_voice_text_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--voice-text", default=SUPPRESS, metavar="TRANSCRIPT", help="what the clip says (default: Whisper writes it)"
    )


def add_language_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--language", default=SUPPRESS, metavar="CODE", help="ISO 639-1, such as de (default: detected from the text)"
    )


def add_style_options(parser: ArgumentParser) -> None:
    parser.add_argument("--style", metavar="NAME|FILE", help="take the manner of speaking from another voice or clip")
    parser.add_argument("--style-text", metavar="TRANSCRIPT", help="what that clip says (default: Whisper writes it)")


def add_output_option(parser: ArgumentParser, metavar: str, description: str, *, required: bool = True) -> None:
    parser.add_argument("-o", "--output", type=expand_user_path, metavar=metavar, help=description, required=required)


def add_take_output_options(parser: ArgumentParser) -> None:
    add_output_option(parser, "OUT", ".wav, .flac, .mp3 or .ogg (default: play)", required=False)
    parser.add_argument("--no-history", action="store_true", help="do not keep the take in the history")


def parse_adapter(argument: str) -> tuple[Path, float]:
    """Parse `PATH[:STRENGTH]`. A colon that belongs to the path, such as a drive letter's, stays in it."""
    path, _, strength = argument.rpartition(":")
    if path and not expand_user_path(argument).exists():
        try:
            return find_adapter(path), validate_strength(float(strength.replace("−", "-")))
        except ValueError:
            if find_adapter(path).exists():
                raise Refused(f"--adapter: “{strength}” is not a strength. Give a number, as in {path}:0.7") from None
    return find_adapter(argument), 1.0
