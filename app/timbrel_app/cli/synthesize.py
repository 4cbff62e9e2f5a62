"""`timbrel say`, `convert`, `edit`, `sing` and `transcribe`: run one request, streaming its audio."""

__lazy_modules__ = [
    "timbrel.audio.writer",
    "timbrel.engine",
    "timbrel.library.voices",
    "timbrel.projects.documents",
    "timbrel.take",
    "timbrel.types.generation_record",
    "timbrel.utils.files",
    "timbrel.utils.formatting",
    "timbrel_app.cli.playback",
]

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timbrel.audio.writer import validate_output_path
from timbrel.engine import Engine
from timbrel.errors import Refused
from timbrel.library.voices import find_voice
from timbrel.projects.documents import read_plain_text
from timbrel.take import Take, TextEdit
from timbrel.types.generation_record import GenerationRecord
from timbrel.types.request import Request
from timbrel.utils.files import require_distinct_output
from timbrel.utils.formatting import format_duration
from timbrel.utils.paths import expand_user_path
from timbrel.utils.progress import ProgressMonitor
from timbrel_app.cli.console import ProgressLine, load_engine, print_result
from timbrel_app.cli.options import (
    ALL_OPTION_GROUPS,
    Subparsers,
    add_command,
    add_model_options,
    add_style_options,
    add_take_output_options,
)
from timbrel_app.cli.playback import save_or_play


def register_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "say", run_say, "speak a text", ALL_OPTION_GROUPS)
    _add_text_options(parser, "text", nargs="?", metavar="TEXT")
    _add_prosody_options(parser)
    add_take_output_options(parser)

    parser = add_command(commands, "convert", run_convert, "change a recording's voice or style", ALL_OPTION_GROUPS)
    _add_source_argument(parser)
    _add_source_text_option(parser)
    parser.add_argument("--with-style", action="store_true", help="take the voice's manner too, not only its timbre")
    parser.add_argument("--singing", action="store_true", help="it is sung: in a new style, keep its melody")
    _add_prosody_options(parser)
    add_take_output_options(parser)

    parser = add_command(commands, "edit", run_edit, "change the words of a recording", ALL_OPTION_GROUPS)
    _add_source_argument(parser)
    _add_source_text_option(parser)
    _add_text_options(parser, "--text", metavar="NEW", help="the whole of what it should say")
    add_take_output_options(parser)

    parser = add_command(commands, "sing", run_sing, "sing lyrics to a melody", ALL_OPTION_GROUPS)
    _add_text_options(parser, "text", nargs="?", metavar="LYRICS", help="a line for each phrase of the tune")
    parser.add_argument("--melody", type=expand_user_path, metavar="FILE", required=True, help="sung, hummed or played")
    _add_prosody_options(parser)
    add_take_output_options(parser)

    parser = add_command(commands, "transcribe", run_transcribe, "print the words of a recording", [add_model_options])
    _add_source_argument(parser)


def _add_text_options(parser: argparse.ArgumentParser, name: str, **kwargs: Any) -> None:
    """Require either the argument `name`, which `kwargs` configure, or `--text-file`."""
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument(name, **kwargs)
    group.add_argument(
        "--text-file", type=expand_user_path, metavar="FILE", help="read it from a .txt, .md or .epub file"
    )


def _add_source_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=expand_user_path, metavar="SOURCE", help="a recording of any length")


def _add_source_text_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source-text", metavar="TRANSCRIPT", help="what it says (default: Whisper writes it)")


def _add_prosody_options(parser: argparse.ArgumentParser) -> None:
    add_style_options(parser)
    parser.add_argument("--pitch", type=int, metavar="SEMITONES", help="-12 to 12 (default: the voice's own range)")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--speed", type=float, default=1.0, metavar="X", help="0.25 to 4, at the same pitch")
    group.add_argument("--duration", type=float, metavar="SECONDS", help="how long the result is to last")


def run_say(args: argparse.Namespace) -> None:
    _run_request(args, route="say", text=_read_text(args), **_get_prosody_fields(args))


def run_convert(args: argparse.Namespace) -> None:
    _run_request(
        args,
        route="convert",
        source=args.source,
        source_text=args.source_text,
        with_style=args.with_style,
        singing=args.singing,
        **_get_prosody_fields(args),
    )


def run_edit(args: argparse.Namespace) -> None:
    _run_request(args, route="edit", text=_read_text(args), source=args.source, source_text=args.source_text)


def run_sing(args: argparse.Namespace) -> None:
    _run_request(args, route="sing", text=_read_text(args), source=args.melody, **_get_prosody_fields(args))


def run_transcribe(args: argparse.Namespace) -> None:
    with ProgressLine() as progress_line:
        engine = load_engine(args, progress_line)
        transcript = engine.transcribe(args.source, on_progress=progress_line.update)
    print_result(args, {"text": transcript}, transcript)


def _get_prosody_fields(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("style", "style_text", "pitch", "speed", "duration")}


def _run_request(args: argparse.Namespace, **route_fields: Any) -> None:
    """Generate a take from `route_fields` and the options that every route has."""
    request = Request(
        voice=args.voice,  # an edit takes no voice, and Request explains that to the user
        voice_text=args.voice_text,
        seed=args.seed,
        steps=args.steps,
        quality=args.quality,
        language=args.language,
        **route_fields,
    )
    _check_inputs(args, request)
    generate_take(args, request)


def _read_text(args: argparse.Namespace) -> str:
    text: str = read_plain_text(args.text_file) if args.text_file else args.text
    return text


def _check_inputs(args: argparse.Namespace, request: Request) -> None:
    """Reject an unknown voice, a missing source, or an output that is an input, before the model loads."""
    voices = [find_voice(voice) for voice in (request.voice, request.style) if voice]
    input_paths = [voice for voice in voices if isinstance(voice, Path)]
    if request.source:
        source_path = expand_user_path(request.source)
        if not source_path.is_file():
            raise Refused(f"There is no file {request.source}.")
        input_paths.append(source_path)
    if args.output:
        require_distinct_output(args.output, input_paths)


def generate_take(args: argparse.Namespace, request: Request | GenerationRecord) -> None:
    """Run `request`, write its audio to `--output` or play it, and print a summary."""
    if args.output:
        validate_output_path(args.output)
    with ProgressLine() as progress_line:
        engine = load_engine(args, progress_line)
        engine.set_adapters(args.adapter)
        summary = SynthesisSummary(engine)
        chunks = engine.run_request(request, ProgressMonitor(progress_line.update), keep=not args.no_history)
        save_or_play(summary.collect_stats(chunks), args.output)
    summary.print_report(args)


class SynthesisSummary:
    """The statistics, warnings and edits of one take, collected while its chunks stream."""

    def __init__(self, engine: Engine) -> None:
        self._device = engine.placement.description
        self._stats: dict[str, object] = {}
        self._audio_seconds = 0.0
        self._edits: list[TextEdit] = []
        self._warnings = [engine.placement.note] if engine.placement.note else []
        for adapter, _ in engine.stack.entries:
            self._warnings += [f"{adapter.name}: {note}" for note in adapter.notes]

    def collect_stats(self, chunks: Iterator[Take]) -> Iterator[Take]:
        """Yield `chunks` unchanged, recording each one."""
        start_time = time.perf_counter()
        for chunk in chunks:
            self._audio_seconds += chunk.seconds
            self._warnings += chunk.warnings
            self._edits += chunk.changes
            elapsed_seconds = time.perf_counter() - start_time
            self._stats = {
                "rate": chunk.rate,
                "seed": chunk.seed,
                "take": chunk.number,
                "seconds": self._audio_seconds,
                "real_time_factor": elapsed_seconds / self._audio_seconds if self._audio_seconds else 0,
            }
            yield chunk

    def print_report(self, args: argparse.Namespace) -> None:
        """Print the warnings to stderr and the result to stdout."""
        for warning in self._warnings:
            print(f"timbrel: {warning}", file=sys.stderr)
        lines = [f"At {format_duration(edit.start)}: “{edit.old}” is now “{edit.new}”" for edit in self._edits]
        if args.output:
            lines.append(f"Wrote {args.output}: {self._audio_seconds:.1f} s, seed {self._stats['seed']}")
        payload = {
            "output": str(args.output) if args.output else None,
            "warnings": self._warnings,
            "device": self._device,
            **self._stats,
            "changes": [_serialize_edit(edit) for edit in self._edits],
        }
        if lines or args.json:
            print_result(args, payload, "\n".join(lines))


def _serialize_edit(edit: TextEdit) -> dict[str, object]:
    return {"start": edit.start, "end": edit.end, "old": edit.old, "new": edit.new}
