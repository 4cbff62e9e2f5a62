"""`timbrel script`: synthesize the lines of a script and export them."""

__lazy_modules__ = [
    "timbrel.library.adapter_files",
    "timbrel.library.adapters",
    "timbrel.library.models",
    "timbrel.projects.export",
    "timbrel.projects.parser",
    "timbrel.projects.project",
    "timbrel.projects.schema",
    "timbrel.projects.synthesizer",
    "timbrel.types.stack",
]

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from timbrel.errors import Refused
from timbrel.library.adapter_files import get_adapter_name
from timbrel.library.adapters import to_adapter_reference
from timbrel.library.models import resolve_model_path, to_model_reference
from timbrel.projects import DEFAULT_LOUDNESS_LUFS, SPLIT_MODES
from timbrel.projects.export import list_input_paths, raise_on_failed_lines, validate_export_options
from timbrel.projects.parser import DEFAULT_SPEAKER
from timbrel.projects.project import Project
from timbrel.projects.schema import ScriptLine
from timbrel.projects.synthesizer import ProjectSynthesizer
from timbrel.types.stack import StackEntry
from timbrel.utils.files import require_distinct_output
from timbrel.utils.paths import expand_user_path
from timbrel.utils.progress import ProgressMonitor
from timbrel_app.cli.console import ProgressLine, load_engine, print_result, sanitize_line
from timbrel_app.cli.options import ALL_OPTION_GROUPS, Subparsers, add_command, add_output_option

MAX_LISTED_OUTPUT_FILES = 3
MAX_LINE_PREVIEW_CHARS = 70


def register_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "script", run_script, "speak a book, a scene or subtitles", ALL_OPTION_GROUPS)
    parser.add_argument(
        "file", type=expand_user_path, metavar="FILE", help=".txt, .md, .epub, .srt or .vtt, or a project's folder"
    )
    add_output_option(
        parser, "OUT", "a sound file or, with --split, a folder (default: only make the lines)", required=False
    )
    for flag, metavar, description in [
        ("--cast", "SPEAKER=VOICE", "a speaker's voice; --voice, --stack and --speed are the narrator's"),
        ("--cast-stack", "SPEAKER=STACK", "a speaker's saved stack, or one adapter"),
        ("--pronounce", "WORD=SOUND", "say a word as it is spelt here"),
        ("--take", "LINE=N", "use an earlier take of a line"),
    ]:
        parser.add_argument(
            flag, type=_parse_key_value, action="append", default=[], metavar=metavar, help=f"{description}; repeatable"
        )
    parser.add_argument("--speed", type=float, metavar="X", help="the narrator's, from 0.25 to 4")
    parser.add_argument(
        "--redo", type=int, nargs="+", action="extend", default=[], metavar="LINE", help="make another take"
    )
    parser.add_argument("--proof", action="store_true", help="transcribe the takes, and mark the lines that differ")
    parser.add_argument("--list", action="store_true", help="show every line and its state, and make none")
    parser.add_argument("--split", choices=SPLIT_MODES, help="write a file for each")
    parser.add_argument("--format", default="wav", metavar="KIND", help="of those files: wav, flac, mp3 or ogg")
    parser.add_argument(
        "--loudness", type=float, default=DEFAULT_LOUDNESS_LUFS, metavar="LUFS", help="default: %(default)g"
    )
    parser.add_argument("--subtitles", action="store_true", help="write a .srt file beside each sound file")


def _parse_key_value(argument: str) -> tuple[str, str]:
    key, separator, value = argument.partition("=")
    if not (separator and key.strip()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got “{argument}”")
    return key.strip(), value.strip()


def run_script(args: argparse.Namespace) -> None:
    """Open the script's project, apply the options, synthesize the pending lines and export to `--output`."""
    if args.output:
        require_distinct_output(args.output, [args.file])
        validate_export_options(args.output, args.split, args.format, args.loudness)
    project = Project.open(args.file)
    _apply_settings(args, project)
    _apply_speakers(args, project)
    _apply_line_options(args, project)
    if args.output:
        require_distinct_output(args.output, list_input_paths(project.settings))
    output_paths: list[Path] = []
    with ProgressLine() as progress_line:
        for warning in project.warnings:
            progress_line.print_message(sanitize_line(warning))
        if not args.list:
            _synthesize_lines(args, project, progress_line)
        if args.output:
            output_paths = project.export(
                args.output,
                split=args.split,
                kind=args.format,
                subtitles=args.subtitles,
                loudness=args.loudness,
                on_progress=progress_line.update,
            )
    _print_summary(args, project, output_paths)


def _apply_settings(args: argparse.Namespace, project: Project) -> None:
    """Store the settings that were given in the project, leaving the others unchanged."""
    settings = {"seed": args.seed, "steps": args.steps, "quality": args.quality, "language": args.language}
    if args.model:
        settings["model"] = to_model_reference(resolve_model_path(args.model))
    project.configure(**{name: value for name, value in settings.items() if value is not None})


def _apply_speakers(args: argparse.Namespace, project: Project) -> None:
    if args.voice or args.speed is not None:
        project.cast(DEFAULT_SPEAKER, voice=args.voice, speed=args.speed)
    if args.adapter:
        entries = [StackEntry(to_adapter_reference(path), strength) for path, strength in args.adapter]
        stack_name = args.stack or ", ".join(get_adapter_name(path) for path, _ in args.adapter)
        project.cast(DEFAULT_SPEAKER, stack=entries, stack_name=stack_name)
    for speaker, voice in args.cast:
        project.cast(speaker, voice=voice)
    for speaker, stack in args.cast_stack:
        project.cast(speaker, stack=stack)


def _apply_line_options(args: argparse.Namespace, project: Project) -> None:
    for word, pronunciation in args.pronounce:
        project.pronounce(word, pronunciation)
    for line_number, take_number in args.take:
        if not (line_number.isdecimal() and take_number.isdecimal()):
            raise Refused(f"--take needs a line number and a take number, as in 12=2, got {line_number}={take_number}.")
        project.choose_take(int(line_number), int(take_number))


def _synthesize_lines(args: argparse.Namespace, project: Project, progress_line: ProgressLine) -> None:
    """Synthesize the `--redo` lines, then those without a take. The model is loaded only if there is work."""
    redo_line_ids = [project.get_line(number).id for number in args.redo]
    pending_lines = [line for line in project.lines if not line.take]
    if not (redo_line_ids or pending_lines or args.proof):
        return
    args.model = project.settings.model
    synthesizer = ProjectSynthesizer(load_engine(args, progress_line), project, ProgressMonitor(progress_line.update))
    if args.output:
        raise_on_failed_lines(synthesizer.validate_lines(pending_lines))
    if redo_line_ids:
        for _ in synthesizer.run(redo_line_ids, args.proof):
            pass
    for _ in synthesizer.run((), args.proof):
        pass


def _print_summary(args: argparse.Namespace, project: Project, output_paths: Sequence[Path]) -> None:
    script_lines = project.lines
    status_counts = Counter(line.state for line in script_lines)
    status_summary = ", ".join(f"{line_count} {status}" for status, line_count in status_counts.items())
    listed_paths = output_paths if len(output_paths) <= MAX_LISTED_OUTPUT_FILES else [args.output]

    rows = [_format_line(line) for line in script_lines if args.list or line.status_message]
    rows.append(f"{len(script_lines)} lines: {status_summary}")
    rows += [f"Wrote {path}" for path in listed_paths]
    payload = {
        "project": str(project.directory),
        "lines": [_serialize_line(line) for line in script_lines],
        "written": [str(path) for path in output_paths],
    }
    print_result(args, payload, "\n".join(rows))


def _serialize_line(line: ScriptLine) -> dict[str, object]:
    take = line.take
    return {
        "number": line.number,
        "speaker": line.speaker,
        "text": line.text,
        "chapter": line.chapter,
        "state": line.state,
        "remark": line.status_message,
        "takes": len(line.takes),
        "take": {"file": str(take.file), "seconds": take.duration_seconds, "seed": take.seed} if take else None,
    }


def _format_line(line: ScriptLine) -> str:
    preview = line.text[:MAX_LINE_PREVIEW_CHARS]
    return sanitize_line(f"{line.number:4}  {line.state:8} {line.speaker}: {preview}  {line.status_message}").rstrip()
