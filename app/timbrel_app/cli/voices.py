"""`timbrel voices`: list, add and remove voices."""

__lazy_modules__ = ["tempfile", "timbrel.library", "timbrel.library.stacks", "timbrel_app.audio.recorder"]

import argparse
import tempfile
from pathlib import Path

from timbrel.errors import TimbrelError
from timbrel.library import voices
from timbrel.library.stacks import resolve_enabled_adapters
from timbrel.types.request import validate_number
from timbrel.types.voice import SavedVoice
from timbrel.utils.progress import Progress
from timbrel_app.audio.recorder import AudioRecorder
from timbrel_app.cli.console import ProgressLine, load_engine, print_result, serialize_adapters
from timbrel_app.cli.options import (
    Subparsers,
    add_actions,
    add_command,
    add_model_options,
    add_stack_options,
    add_style_options,
    add_voice_text_option,
)

MIN_RECORDING_SECONDS = 1
MAX_RECORDING_SECONDS = 120
METER_WIDTH_CHARS = 30
METER_REFRESH_SECONDS = 0.05
STOP_TIMEOUT_SECONDS = 2


def register_commands(commands: Subparsers) -> None:
    actions = add_actions(add_command(commands, "voices", list_voices, "list, add and remove voices"))
    add_command(actions, "list", list_voices, "the built-in and saved voices (the default)")

    option_groups = [add_model_options, add_stack_options]
    parser = add_command(actions, "add", add_voice, "save a voice, with the adapters given", option_groups)
    parser.add_argument("name", metavar="NAME")
    audio_group = parser.add_mutually_exclusive_group(required=True)
    audio_group.add_argument("clip", nargs="?", metavar="CLIP", help="a recording, or another voice's name")
    audio_group.add_argument("--record", type=float, metavar="SECONDS", help="take it from the microphone")
    add_voice_text_option(parser)
    parser.add_argument("--replace", action="store_true", help="replace a voice of that name")
    add_style_options(parser)

    parser = add_command(actions, "remove", remove_voice, "delete a saved voice")
    parser.add_argument("name", metavar="NAME")


def list_voices(args: argparse.Namespace) -> None:
    candidates = [voices.load_named_voice(name) for name in voices.list_voice_names()]
    available_voices = [voice for voice in candidates if voice]
    payload = [_serialize_voice(voice) for voice in available_voices]
    print_result(args, payload, "\n".join(voice.name for voice in available_voices))


def add_voice(args: argparse.Namespace) -> None:
    """Save a voice from a clip or a new recording. The name and the clip are validated before the model loads."""
    voices.validate_new_voice_name(args.name, args.replace)
    with ProgressLine() as progress_line, tempfile.TemporaryDirectory() as scratch_directory:
        clip = args.clip
        if not clip:
            clip = Path(scratch_directory, "the microphone")  # error messages quote this file name
            _record_clip(clip, args.record, progress_line)
        voices.find_voice(clip)
        engine = load_engine(args, progress_line)
        voice = engine.save_voice(
            args.name,
            clip,
            text=args.voice_text,
            style=args.style,
            style_text=args.style_text,
            adapters=args.adapter,
            replace=args.replace,
            on_progress=progress_line.update,
        )
    print_result(args, _serialize_voice(voice), f"Saved {voice.name}, who says: {voice.transcript}")


def remove_voice(args: argparse.Namespace) -> None:
    voices.remove_voice(args.name)
    print_result(args, {"removed": args.name}, f"Removed {args.name}")


def _record_clip(path: Path, duration_seconds: float, progress_line: ProgressLine) -> None:
    """Record from the microphone to `path`, showing a level meter."""
    validate_number("--record", duration_seconds, MIN_RECORDING_SECONDS, MAX_RECORDING_SECONDS)
    recorder = AudioRecorder(path, duration_seconds)
    progress_line.print_message(f"Recording for {duration_seconds:g} s. Speak now.")
    try:
        while recorder.is_active:
            recorder.wait(METER_REFRESH_SECONDS)
            meter = "#" * round(METER_WIDTH_CHARS * recorder.level)
            progress_line.update(
                Progress(f"[{meter:{METER_WIDTH_CHARS}}]", recorder.duration_seconds / duration_seconds)
            )
    finally:
        recorder.stop()
        recorder.wait(STOP_TIMEOUT_SECONDS)
    if recorder.error_message:
        raise TimbrelError(recorder.error_message)


def _serialize_voice(voice: voices.BuiltInVoice | SavedVoice) -> dict[str, object]:
    adapters = resolve_enabled_adapters(voice.stack) if isinstance(voice, SavedVoice) else []
    return {
        "name": voice.name,
        "transcript": voice.transcript,
        "built_in": isinstance(voice, voices.BuiltInVoice),
        "adapters": serialize_adapters(adapters),
    }
