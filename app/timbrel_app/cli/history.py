"""`timbrel history`: list, replay, regenerate and delete recorded takes."""

__lazy_modules__ = ["timbrel.library.history", "timbrel.take", "timbrel.utils.formatting", "timbrel_app.cli.playback"]

import argparse
import time

from timbrel.errors import Refused
from timbrel.library.history import History, HistoryEntry
from timbrel.take import read_file_chunks
from timbrel.types.request import Request
from timbrel.utils.formatting import format_duration
from timbrel_app.cli.console import print_output_path, print_result, sanitize_line
from timbrel_app.cli.options import Subparsers, add_actions, add_command, add_model_options, add_take_output_options
from timbrel_app.cli.playback import save_or_play
from timbrel_app.cli.synthesize import generate_take

MAX_LISTED_TAKES = 50
MAX_TITLE_CHARS = 60


def register_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "history", list_takes, "find, play, star and remake earlier takes")
    parser.set_defaults(search_terms=[], starred=False)
    actions = add_actions(parser)

    parser = add_command(actions, "list", list_takes, "the latest takes, and the size (the default)")
    parser.add_argument("search_terms", nargs="*", metavar="WORD", help="to search for")
    parser.add_argument("--starred", action="store_true")

    parser = add_command(actions, "show", show_take, "its text, voice, stack, seed and settings")
    _add_take_argument(parser)

    parser = add_command(actions, "play", play_take, "play it, or with -o write it")
    _add_take_argument(parser)
    add_take_output_options(parser)

    parser = add_command(actions, "again", regenerate_take, "make it again, in just the same way", [add_model_options])
    _add_take_argument(parser)
    add_take_output_options(parser)

    parser = add_command(actions, "star", set_starred, "keep it from being trimmed")
    parser.set_defaults(starred=True)
    _add_take_argument(parser)

    parser = add_command(actions, "unstar", set_starred, "take its star away")
    parser.set_defaults(starred=False)
    _add_take_argument(parser)

    parser = add_command(actions, "remove", remove_take, "delete it")
    _add_take_argument(parser)

    parser = add_command(actions, "trim", trim_history, "delete old takes that have no star")
    parser.add_argument("--days", type=float, metavar="N", help="keep the takes of the last N days")
    parser.add_argument("--megabytes", type=float, metavar="N", help="keep the newest that fit")


def _add_take_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("number", type=int, metavar="TAKE")


def list_takes(args: argparse.Namespace) -> None:
    history = History()
    entries = history.takes(" ".join(args.search_terms), starred=args.starred)
    size_bytes = history.size()
    lines = [_format_entry(entry) for entry in reversed(entries[:MAX_LISTED_TAKES])]
    lines.append(f"{len(entries)} found. The history holds {size_bytes / 1e6:.1f} MB.")
    payload = {"takes": [_serialize_entry(entry) for entry in entries], "bytes": size_bytes}
    print_result(args, payload, "\n".join(lines))


def show_take(args: argparse.Namespace) -> None:
    history = History()
    entry = history.take(args.number)
    record = history.recipe(args.number)
    payload = {
        **_serialize_request(record.request),
        **_serialize_entry(entry),
        "model": record.model,
        "device": record.device,
        "dtype": record.dtype,
    }
    lines = [f"{key}: {sanitize_line(str(value))}" for key, value in payload.items()]
    print_result(args, payload, "\n".join(lines))


def play_take(args: argparse.Namespace) -> None:
    entry = History().take(args.number)
    save_or_play(read_file_chunks(entry.file), args.output)
    if args.output:
        print_output_path(args)


def regenerate_take(args: argparse.Namespace) -> None:
    """Generate a take again with its recorded model and dtype, which override `--model` and `--dtype`."""
    record = History().recipe(args.number)
    args.model = record.model
    args.dtype = record.dtype
    generate_take(args, record)


def set_starred(args: argparse.Namespace) -> None:
    history = History()
    history.star(args.number, args.starred)
    entry = history.take(args.number)
    print_result(args, _serialize_entry(entry), _format_entry(entry))


def remove_take(args: argparse.Namespace) -> None:
    History().remove(args.number)
    print_result(args, {"removed": args.number}, f"Removed take {args.number}")


def trim_history(args: argparse.Namespace) -> None:
    if args.days is None and args.megabytes is None:
        raise Refused("`history trim` needs a limit: give --days or --megabytes.")
    history = History()
    removed_count = history.trim(days=args.days, megabytes=args.megabytes)
    size_bytes = history.size()
    payload = {"removed": removed_count, "bytes": size_bytes}
    print_result(args, payload, f"Removed {removed_count}. {size_bytes / 1e6:.1f} MB is left.")


def _serialize_request(request: Request) -> dict[str, object]:
    """Return the request's scalar settings, omitting those that are unset or hold audio."""
    settings = {
        "text": request.text,
        "voice": request.voice,
        "voice_text": request.voice_text,
        "seed": request.seed,
        "steps": request.steps,
        "quality": request.quality,
        "route": request.route,
        "source": request.source,
        "source_text": request.source_text,
        "style": request.style,
        "style_text": request.style_text,
        "with_style": request.with_style,
        "singing": request.singing,
        "pitch": request.pitch,
        "speed": request.speed,
        "duration": request.duration,
        "within": request.max_duration,
        "streamed": request.split_first_sentence,
        "language": request.language,
    }
    return {key: value for key, value in settings.items() if isinstance(value, str | int | float)}


def _serialize_entry(entry: HistoryEntry) -> dict[str, object]:
    return {
        "number": entry.number,
        "made": entry.created_at,
        "file": str(entry.file),
        "seconds": entry.duration_seconds,
        "route": entry.route,
        "title": entry.title,
        "voice": entry.voice,
        "stack": entry.stack,
        "seed": entry.seed,
        "starred": entry.starred,
        "handed_out": entry.is_exported,
    }


def _format_entry(entry: HistoryEntry) -> str:
    star = "*" if entry.starred else " "
    timestamp = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.created_at))
    duration = format_duration(entry.duration_seconds)
    speaker = sanitize_line(" + ".join(name for name in (entry.voice, entry.stack) if name))
    title = sanitize_line(entry.title[:MAX_TITLE_CHARS])
    return f"{entry.number:4}{star} {timestamp} {duration:>6}  {entry.route:7} {speaker}  {title}"
