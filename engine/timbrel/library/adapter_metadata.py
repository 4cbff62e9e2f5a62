"""Reads and writes an adapter's card: its name, its base model, and the voice to use with it."""

import json
import zipfile
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import NotRequired, TypedDict, TypeGuard

from timbrel.errors import Refused
from timbrel.library.serialization import VoiceClipJson, deserialize_clip, serialize_clip
from timbrel.types.voice import VoiceClip
from timbrel.utils.files import check_format_version, parse_json
from timbrel.utils.validation import parse_record

CARD_FILE_NAME = "timbrel-card.json"
VOICE_FILE_NAME = "voice.flac"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 4 * 2**20
MAX_NAME_CHARS = 100
MAX_FIELD_CHARS = 2000


class BaseModelJson(TypedDict):
    name: str
    fingerprint: str


class CardVoiceJson(VoiceClipJson):
    clip: NotRequired[object]  # informative: the audio is always read from `voice.flac`


class AdapterCardJson(TypedDict):
    """The content of `timbrel-card.json`."""

    format: object
    name: str
    description: str
    base_model: BaseModelJson
    voice: NotRequired[CardVoiceJson | None]


@dataclass(frozen=True)
class AdapterCard:
    """The metadata that Timbrel stores beside an adapter's weights."""

    name: str
    description: str
    model_name: str
    model_fingerprint: str
    voice: VoiceClip | None = None


def write_card(directory: Path, card: AdapterCard) -> None:
    """Write the card, and the audio of its voice, into an adapter's directory."""
    values: AdapterCardJson = {
        "format": FORMAT_VERSION,
        "name": card.name,
        "description": card.description,
        "base_model": {"name": card.model_name, "fingerprint": card.model_fingerprint},
    }
    if card.voice:
        (directory / VOICE_FILE_NAME).write_bytes(card.voice.flac_bytes)
        values["voice"] = {"clip": VOICE_FILE_NAME, **serialize_clip(card.voice)}
    (directory / CARD_FILE_NAME).write_text(json.dumps(values, indent=1) + "\n", encoding="utf-8")


def read_card(path: Path) -> AdapterCard | None:
    """Return the card of a directory or a zip file, or None if it has none. Raises `Refused` if it is damaged."""
    if path.is_dir():
        return _load_card(path) if (path / CARD_FILE_NAME).is_file() else None
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            card_names = [name for name in archive.namelist() if name.rpartition("/")[2] == CARD_FILE_NAME]
            if not card_names:
                return None
            outermost_name = min(card_names, key=len)
            return _load_card(zipfile.Path(archive, outermost_name.removesuffix(CARD_FILE_NAME)))
    except Refused:
        raise
    except Exception as error:  # each of zipfile's decompressors has its own exception type
        raise Refused(f"{path} is a damaged zip file.") from error


def _load_card(directory: Traversable) -> AdapterCard:
    decoded = parse_json(_read_bounded(directory / CARD_FILE_NAME), CARD_FILE_NAME)
    check_format_version(decoded, FORMAT_VERSION, CARD_FILE_NAME)
    error_prefix = f"its {CARD_FILE_NAME} is damaged"
    values = decoded if _is_valid_card(decoded) else parse_record(AdapterCardJson, decoded, error_prefix)
    voice = None
    if voice_values := values.get("voice"):
        voice_values["transcript"] = _sanitize_text(voice_values["transcript"])
        voice = deserialize_clip(voice_values, _read_bounded(directory / VOICE_FILE_NAME), error_prefix)
    return AdapterCard(
        name=_sanitize_text(values["name"])[:MAX_NAME_CHARS],
        description=_sanitize_text(values["description"]),
        model_name=_sanitize_text(values["base_model"]["name"]),
        model_fingerprint=_sanitize_text(values["base_model"]["fingerprint"]),
        voice=voice,
    )


def _is_valid_card(values: object) -> TypeGuard[AdapterCardJson]:
    """Accept a valid card without importing pydantic, since listing the library reads the built-in adapters' cards."""
    match values:
        case {"name": str(), "description": str(), "base_model": {"name": str(), "fingerprint": str()}, **extra}:
            match extra.get("voice"):
                case None | {"transcript": str(), "tokenizer": str(), "codes": str()}:
                    return True
    return False


def _sanitize_text(text: str) -> str:
    """Reduce untrusted `text` to one line of bounded length, without terminal control characters."""
    printable_text = "".join(char if char.isprintable() else " " for char in text[:MAX_FIELD_CHARS])
    return " ".join(printable_text.split())


def _read_bounded(path: Traversable) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, KeyError) as error:
        raise Refused(f"its {path.name} is missing or cannot be read.") from error
    if len(content) > MAX_FILE_BYTES:
        raise Refused(f"its {path.name} is larger than {MAX_FILE_BYTES // 2**20} MB.")
    return content
