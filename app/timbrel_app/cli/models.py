"""`timbrel models` and `timbrel quantize`: list, download, check and quantize models."""

__lazy_modules__ = ["timbrel.library", "timbrel.models.quantized_export"]

import argparse

from timbrel.errors import Refused, TimbrelError
from timbrel.library import models
from timbrel.models.quantized_export import quantize_model
from timbrel.types.request import QUANTIZED_DTYPES
from timbrel.utils.progress import ProgressMonitor
from timbrel_app.cli.console import ProgressLine, load_engine, print_result, prompt_yes_no
from timbrel_app.cli.options import Subparsers, add_actions, add_command, add_model_options, add_output_option
from timbrel_app.installer.runtime import require_torch


def register_commands(commands: Subparsers) -> None:
    actions = add_actions(add_command(commands, "models", list_models, "list the models, get Vevo2, check one"))
    add_command(actions, "list", list_models, "and whether each is ready (the default)")

    summary = "download one, or carry on, and then check it"
    parser = add_command(actions, "get", download_model, summary, [add_model_options])
    parser.add_argument("name", choices=["vevo2"])
    parser.add_argument("-y", "--yes", action="store_true", help="accept its licence without being asked")

    parser = add_command(actions, "check", check_model, "speak a sentence, and transcribe it", [add_model_options])
    parser.add_argument("name", metavar="NAME|DIR")

    parser = add_command(commands, "quantize", run_quantize, "write a smaller copy of a model")
    parser.add_argument("name", metavar="MODEL", help="a model's name or folder")
    parser.add_argument("--to", dest="quant_type", choices=QUANTIZED_DTYPES, required=True)
    add_output_option(parser, "DIR", "a new folder")


def list_models(args: argparse.Namespace) -> None:
    payload = []
    lines = []
    for name, description in models.MODEL_DESCRIPTIONS.items():
        is_ready = models.is_model_available(name)
        status = "ready" if is_ready else "not downloaded"
        payload.append({"name": name, "ready": is_ready, "description": description})
        lines.append(f"{name:8} {status:15} {description}")
    print_result(args, payload, "\n".join(lines))


def download_model(args: argparse.Namespace) -> None:
    """Download the model once its license is accepted, then check it."""
    if not models.is_model_available(args.name):
        with ProgressLine() as progress_line:
            progress_line.print_message(models.VEVO2_TERMS)
            if not (args.yes or prompt_yes_no("Accept the licence and download it?")):
                raise Refused("Nothing was downloaded. To accept the licence, add --yes.")
            models.download_vevo2(ProgressMonitor(progress_line.update))
    check_model(args)


def check_model(args: argparse.Namespace) -> None:
    """Run the self-check of the model that the positional argument names."""
    args.model = args.name
    with ProgressLine() as progress_line:
        engine = load_engine(args, progress_line)
        result = engine.self_check(on_progress=progress_line.update)
    if not result.passed:
        raise TimbrelError(str(result))
    print_result(args, {"model": args.name, "heard": result.heard}, str(result))


def run_quantize(args: argparse.Namespace) -> None:
    require_torch()
    with ProgressLine() as progress_line:
        size_bytes = quantize_model(args.name, args.quant_type, args.output, ProgressMonitor(progress_line.update))
    text = f"Wrote {args.output} ({size_bytes / 1e6:,.0f} MB)."
    if args.name == "vevo2":
        text += " Vevo2's licence does not allow sharing it."
    print_result(args, {"output": str(args.output), "kind": args.quant_type, "bytes": size_bytes}, text)
