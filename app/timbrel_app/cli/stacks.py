"""`timbrel stacks`: list, save, export, import and remove named adapter stacks."""

__lazy_modules__ = ["timbrel.library", "timbrel.library.adapter_files", "timbrel.library.adapters"]

import argparse

from timbrel.errors import Refused
from timbrel.library import stacks
from timbrel.library.adapter_files import get_adapter_name
from timbrel.library.adapters import to_adapter_reference
from timbrel.types.stack import StackEntry
from timbrel.utils.paths import expand_user_path
from timbrel_app.cli.console import ProgressLine, load_engine, print_output_path, print_result, serialize_adapters
from timbrel_app.cli.options import (
    Subparsers,
    add_actions,
    add_command,
    add_model_options,
    add_output_option,
    add_stack_options,
)


def register_commands(commands: Subparsers) -> None:
    actions = add_actions(add_command(commands, "stacks", list_stacks, "list, save, export and import named stacks"))
    add_command(actions, "list", list_stacks, "the saved stacks (the default)")

    option_groups = [add_model_options, add_stack_options]
    parser = add_command(actions, "save", save_stack, "name the adapters that are given", option_groups)
    parser.add_argument("name", metavar="NAME")

    parser = add_command(actions, "export", export_stack, "write one with its adapters, as one file")
    parser.add_argument("name", metavar="NAME")
    add_output_option(parser, "FILE.zip", "the file to write")

    parser = add_command(actions, "remove", remove_stack, "forget one; its adapters stay")
    parser.add_argument("name", metavar="NAME")

    parser = add_command(actions, "import", import_stack, "add an exported one, and its adapters")
    parser.add_argument("file", type=expand_user_path, metavar="FILE.zip")


def list_stacks(args: argparse.Namespace) -> None:
    all_stacks = stacks.list_saved_stacks()
    text = "\n".join(_format_stack(stack) for stack in all_stacks) or "No stack has been saved."
    print_result(args, [_serialize_stack(stack) for stack in all_stacks], text)


def save_stack(args: argparse.Namespace) -> None:
    """Save the given adapters as a stack, after verifying that the model accepts them."""
    if not args.adapter:
        raise Refused("A stack needs at least one --adapter.")
    with ProgressLine() as progress_line:
        load_engine(args, progress_line).set_adapters(args.adapter)
    entries = [StackEntry(to_adapter_reference(path), strength) for path, strength in args.adapter]
    _print_saved_stack(args, stacks.save_stack(args.name, entries))


def export_stack(args: argparse.Namespace) -> None:
    stacks.export_stack(stacks.find_stack(args.name), args.output)
    print_output_path(args)


def remove_stack(args: argparse.Namespace) -> None:
    stacks.remove_stack(args.name)
    print_result(args, {"removed": args.name}, f"Removed {args.name}")


def import_stack(args: argparse.Namespace) -> None:
    _print_saved_stack(args, stacks.import_stack(args.file))


def _print_saved_stack(args: argparse.Namespace, stack: stacks.SavedStack) -> None:
    print_result(args, _serialize_stack(stack), f"Saved {_format_stack(stack)}")


def _serialize_stack(stack: stacks.SavedStack) -> dict[str, object]:
    adapters = stacks.resolve_enabled_adapters(stack.entries)
    return {"name": stack.name, "key": stack.shortcut_key, "adapters": serialize_adapters(adapters)}


def _format_stack(stack: stacks.SavedStack) -> str:
    adapters = stacks.resolve_enabled_adapters(stack.entries)
    summary = ", ".join(f"{get_adapter_name(path)} at {strength:g}" for path, strength in adapters)
    return f"{stack.name}: {summary}"
