"""`timbrel adapters`: manage the adapter library, and inspect, share or bake adapters."""

__lazy_modules__ = ["timbrel.library", "timbrel.types.adapter_report"]

import argparse
import json
from collections.abc import Iterator

from timbrel.library import adapters
from timbrel.types.adapter_report import AdapterReport, HeatMap
from timbrel.utils.paths import expand_user_path
from timbrel_app.cli.console import ProgressLine, load_engine, print_output_path, print_result
from timbrel_app.cli.options import (
    Subparsers,
    add_actions,
    add_command,
    add_model_options,
    add_output_option,
    add_stack_options,
)

HEAT_MAP_SHADES = " .:-=+*#%@"


def register_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "adapters", list_adapters, "list, inspect, share, bake", [add_model_options])
    parser.set_defaults(search_terms=[])
    actions = add_actions(parser)

    parser = add_command(actions, "list", list_adapters, "the library (the default)")
    parser.add_argument("search_terms", nargs="*", metavar="WORD", help="to search for")

    summary = "show the layers that it matched, and how strongly it acts on each"
    parser = add_command(actions, "inspect", inspect_adapter, summary, [add_model_options])
    _add_adapter_argument(parser)

    parser = add_command(actions, "add", add_adapter, "check it, and copy it into the library", [add_model_options])
    _add_adapter_argument(parser)

    parser = add_command(actions, "share", share_adapter, "write it as one file", [add_model_options])
    _add_adapter_argument(parser)
    add_output_option(parser, "FILE.zip", "the file to write")

    option_groups = [add_model_options, add_stack_options]
    parser = add_command(actions, "bake", bake_stack, "make one adapter or model of a stack", option_groups)
    add_output_option(parser, "OUT", "a new folder or, for an adapter in one file, a name ending in .zip")
    parser.add_argument("--into-model", action="store_true", help="write a model folder, if its licence allows")

    parser = add_command(actions, "watch", watch_directory, "show another folder's adapters in the library")
    parser.add_argument(
        "directory", nargs="?", type=expand_user_path, metavar="FOLDER", help="leave it out to stop watching"
    )


def _add_adapter_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name_or_path", metavar="ADAPTER", help="a path, or a name in the library")


def list_adapters(args: argparse.Namespace) -> None:
    query = " ".join(args.search_terms)
    entries = [entry for entry in adapters.list_adapters() if entry.matches_query(query)]
    if args.json:
        payload = [{"name": entry.name, "description": entry.description, "path": str(entry.path)} for entry in entries]
        print(json.dumps(payload))
        return
    name_width = max((len(entry.name) for entry in entries), default=0)
    for entry in entries:
        print(f"{entry.name:{name_width}}  {entry.description or entry.path}")


def inspect_adapter(args: argparse.Namespace) -> None:
    with ProgressLine() as progress_line:
        engine = load_engine(args, progress_line)
        adapter = engine.load_adapter(adapters.find_adapter(args.name_or_path))
        report = engine.inspect(adapter, on_progress=progress_line.update)
    print_result(args, _serialize_report(report), _format_report(report))


def add_adapter(args: argparse.Namespace) -> None:
    """Copy an adapter into the library, after verifying that the model accepts it."""
    with ProgressLine() as progress_line:
        engine = load_engine(args, progress_line)
        source_path = adapters.find_adapter(args.name_or_path)
        adapter = engine.load_adapter(source_path)
        library_path = adapters.add_to_library(source_path)
    payload = {"name": adapter.name, "path": str(library_path)}
    print_result(args, payload, f"{adapter.name} is in the library: {library_path}")


def share_adapter(args: argparse.Namespace) -> None:
    adapters.export_adapter_archive(adapters.find_adapter(args.name_or_path), args.output)
    print_output_path(args)


def bake_stack(args: argparse.Namespace) -> None:
    with ProgressLine() as progress_line:
        engine = load_engine(args, progress_line)
        engine.set_adapters(args.adapter)
        engine.bake(args.output, into_model=args.into_model, on_progress=progress_line.update)
    print_output_path(args)


def watch_directory(args: argparse.Namespace) -> None:
    adapters.set_watched_directory(args.directory)
    directories = [str(directory) for directory in adapters.list_search_directories()]
    print_result(args, {"folders": directories}, "\n".join(["The library shows:", *directories]))


def _serialize_report(report: AdapterReport) -> dict[str, object]:
    return {
        "name": report.name,
        "summary": report.summary,
        "notes": report.notes,
        "maps": [_serialize_heat_map(heat_map) for heat_map in report.heat_maps],
        "layers": report.layers,
        "verdict": report.verdict,
    }


def _serialize_heat_map(heat_map: HeatMap) -> dict[str, object]:
    return {"part": heat_map.component, "rows": heat_map.block_effects, "others": heat_map.other_effects}


def _format_report(report: AdapterReport) -> str:
    lines = [f"{report.name}: {report.summary}", *report.notes, report.verdict]
    for heat_map in report.heat_maps:
        lines += ["", *_format_heat_map(heat_map, report.max_effect)]
    return "\n".join(lines)


def _format_heat_map(heat_map: HeatMap, max_effect: float) -> Iterator[str]:
    """Yield a table with a column per block and a row per module. `max_effect` gets the darkest shade."""
    component = heat_map.component[0].upper() + heat_map.component[1:]
    yield f"{component}: the change in each layer's output, in percent"

    rows = dict(heat_map.block_effects)
    for module_path, effect in heat_map.other_effects.items():
        rows[module_path] = [effect]
    label_width = max(len(label) for label in rows)
    if heat_map.block_effects:
        block_count = len(next(iter(heat_map.block_effects.values())))
        header = "".join(f"{index:5} " for index in range(block_count))
        yield f"{'block':>{label_width}}{header.rstrip()}"
    for label, effects in rows.items():
        cells = "".join(_format_cell(effect, max_effect) for effect in effects)
        yield f"{label:{label_width}}{cells}".rstrip()


def _format_cell(effect: float | None, max_effect: float) -> str:
    if effect is None:
        return f"{'-':>5} "
    shade_index = round((len(HEAT_MAP_SHADES) - 1) * effect / (max_effect or 1))
    return f"{100 * effect:5.1f}{HEAT_MAP_SHADES[shade_index]}"
