"""Named voices: the built-in ones, and those that the user has saved as one zip file each."""

import contextlib
import hashlib
import json
import os
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from timbrel.errors import Refused, format_truncated_list
from timbrel.library.adapter_metadata import MAX_FILE_BYTES
from timbrel.library.content_digests import pin_adapters, require_unchanged_adapters
from timbrel.library.serialization import (
    StackEntryJson,
    VoiceClipJson,
    deserialize_clip,
    deserialize_stack,
    serialize_clip,
    serialize_stack,
)
from timbrel.library.stacks import validate_name
from timbrel.types.request import VoiceSpec
from timbrel.types.stack import StackEntry
from timbrel.types.voice import ReferenceClip, SavedVoice, VoiceClip
from timbrel.utils.archives import write_archive
from timbrel.utils.files import JsonObject, check_format_version, parse_json, sanitize_file_stem
from timbrel.utils.paths import ASSETS_DIRECTORY, expand_user_path, get_data_directory
from timbrel.utils.validation import parse_record

BUILT_IN_VOICES_DIRECTORY = ASSETS_DIRECTORY / "starter" / "voices"
FORMAT_VERSION = 1
MANIFEST_FILE_NAME = "timbrel-voice.json"
TIMBRE_FILE_NAME = "timbre.flac"
STYLE_FILE_NAME = "style.flac"
MAX_NAMES_IN_ERROR = 12


class SavedVoiceJson(TypedDict):
    """The manifest in a saved voice's zip file."""

    format: object
    name: str
    stack: list[StackEntryJson]
    stack_for: str
    timbre: VoiceClipJson
    style: VoiceClipJson | None


@dataclass(frozen=True)
class BuiltInVoice(ReferenceClip):
    """A voice that ships with Timbrel. Its files are read on each access."""

    name: str

    @property
    def audio_path(self) -> Path:
        return BUILT_IN_VOICES_DIRECTORY / f"{self.name}.flac"

    @property
    def flac_bytes(self) -> bytes:
        return self.audio_path.read_bytes()

    @property
    def transcript(self) -> str:
        return self.audio_path.with_suffix(".txt").read_text(encoding="utf-8").strip()

    @property
    def codes_path(self) -> Path:
        return self.audio_path.with_suffix(".codes.json")

    def get_codes(self, tokenizer_fingerprint: str) -> list[int] | None:
        codes_by_fingerprint: dict[str, list[int]] = json.loads(self.codes_path.read_bytes())
        return codes_by_fingerprint.get(tokenizer_fingerprint)


def list_built_in_voices() -> list[BuiltInVoice]:
    return [BuiltInVoice(path.stem) for path in sorted(BUILT_IN_VOICES_DIRECTORY.glob("*.flac"))]


def list_saved_voice_names() -> list[str]:
    """List the names of the saved voices, skipping files that are unreadable or have been renamed.

    The window calls this at start-up, so it does not validate the manifests, which would import pydantic.
    """
    names = []
    for path in (get_data_directory() / "voices").glob("*.zip"):
        with contextlib.suppress(Refused), _open_voice_archive(path) as (_, manifest):
            if _get_voice_path(manifest["name"]) == path:
                names.append(manifest["name"])
    return sorted(names, key=str.casefold)


def list_voice_names() -> list[str]:
    return [voice.name for voice in list_built_in_voices()] + list_saved_voice_names()


def load_named_voice(name: str) -> BuiltInVoice | SavedVoice | None:
    """Return the voice called `name`, or None. `name` is never treated as a path, so it may be untrusted."""
    built_in_voice = BuiltInVoice(name.strip().lower())
    if built_in_voice in list_built_in_voices():
        return built_in_voice
    path = _get_voice_path(name)
    return _read_saved_voice(path) if path.exists() else None


def find_voice(voice: VoiceSpec) -> BuiltInVoice | SavedVoice | VoiceClip | Path:
    """Resolve a name to its voice, and a path to an existing file.

    Raises `Refused` if it is neither, or if an adapter of a saved voice has changed since the voice was saved.
    """
    resolved_voice = _resolve_voice(voice)
    if isinstance(resolved_voice, SavedVoice):
        require_unchanged_adapters(resolved_voice.stack, f"the voice “{resolved_voice.name}”")
    return resolved_voice


def _resolve_voice(voice: VoiceSpec) -> BuiltInVoice | SavedVoice | VoiceClip | Path:
    if isinstance(voice, VoiceClip | BuiltInVoice | SavedVoice):
        return voice
    if not isinstance(voice, str | os.PathLike):
        raise TypeError(f"`voice` must be a name, a path or a voice object, got {type(voice).__name__}")
    named_voice = load_named_voice(voice) if isinstance(voice, str) else None
    if named_voice:
        return named_voice
    audio_path = expand_user_path(voice)
    if not os.path.isfile(audio_path):  # noqa: PTH113 (Path.is_file raises on Python 3.12)
        names = format_truncated_list(list_voice_names(), MAX_NAMES_IN_ERROR)
        raise Refused(f"There is no voice “{voice}”. Give an audio file, or one of: {names}.")
    return audio_path


def validate_new_voice_name(name: str, replace: bool = False) -> str:
    """Return the normalized `name`. Raises `Refused` if it is invalid, built in or, without `replace`, in use."""
    name = validate_name("A voice's", name)
    if BuiltInVoice(name.lower()) in list_built_in_voices():
        raise Refused(f"“{name}” is a built-in voice. Choose another name.")
    if not replace and _get_voice_path(name).exists():
        raise Refused(f"There is already a voice “{name}”. Choose another name, or remove that one first.")
    return name


def save_voice(
    name: str,
    timbre: VoiceClip,
    style: VoiceClip | None = None,
    stack: Sequence[StackEntry] = (),
    stack_model_fingerprint: str = "",
    replace: bool = False,
) -> SavedVoice:
    """Store a voice under `name`. Its clips are embedded, and its adapters are referenced by path and digest."""
    name = validate_new_voice_name(name, replace)
    stack = pin_adapters(stack)
    manifest: SavedVoiceJson = {
        "format": FORMAT_VERSION,
        "name": name,
        "stack": serialize_stack(stack),
        "stack_for": stack_model_fingerprint,
        "timbre": serialize_clip(timbre),
        "style": serialize_clip(style) if style else None,
    }
    contents = {MANIFEST_FILE_NAME: json.dumps(manifest, indent=1).encode(), TIMBRE_FILE_NAME: timbre.flac_bytes}
    if style:
        contents[STYLE_FILE_NAME] = style.flac_bytes
    write_archive(_get_voice_path(name), contents)
    return SavedVoice(name, timbre, style, tuple(stack), stack_model_fingerprint)


def remove_voice(name: str) -> None:
    try:
        _get_voice_path(name).unlink()
    except FileNotFoundError as error:
        raise Refused(f"No voice “{name}” has been saved.") from error


def _get_voice_path(name: str) -> Path:
    """Derive the file of a saved voice from its name, so that a lookup reads no other voice."""
    key = unicodedata.normalize("NFC", " ".join(name.split()).casefold())
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:8]
    return get_data_directory() / "voices" / f"{sanitize_file_stem(key)}-{digest}.zip"


def _read_saved_voice(path: Path) -> SavedVoice:
    error_prefix = f"The voice in {path} is damaged"
    with _open_voice_archive(path) as (archive, manifest):
        values = parse_record(SavedVoiceJson, manifest, error_prefix)
        timbre = deserialize_clip(values["timbre"], _read_entry(archive, TIMBRE_FILE_NAME), error_prefix)
        style = None
        if values["style"] is not None:
            style = deserialize_clip(values["style"], _read_entry(archive, STYLE_FILE_NAME), error_prefix)
    return SavedVoice(values["name"], timbre, style, deserialize_stack(values["stack"]), values["stack_for"])


@contextlib.contextmanager
def _open_voice_archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, JsonObject]]:
    """Yield a voice's zip file and its manifest. Any exception, including one from the block, becomes `Refused`."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = parse_json(_read_entry(archive, MANIFEST_FILE_NAME), path)
            check_format_version(manifest, FORMAT_VERSION, path)
            yield archive, manifest
    except Refused:
        raise
    except Exception as error:  # each of zipfile's decompressors has its own exception type
        raise Refused(f"The voice in {path} is damaged.") from error


def _read_entry(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as file:
        return file.read(MAX_FILE_BYTES)
