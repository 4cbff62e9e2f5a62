"""The history's format on disk: a SQLite database, a WAV file per take, and input files named by their SHA-256."""

import hashlib
import json
from pathlib import Path
from typing import TypedDict

from timbrel.errors import Refused
from timbrel.library.serialization import (
    JsonFlag,
    JsonNumber,
    StackEntryJson,
    VoiceClipJson,
    deserialize_clip,
    deserialize_stack,
    serialize_clip,
    serialize_stack,
)
from timbrel.types.generation_record import GenerationRecord
from timbrel.types.request import Request, VoiceSpec
from timbrel.types.voice import VoiceClip
from timbrel.utils.database import Database
from timbrel.utils.files import parse_json
from timbrel.utils.paths import expand_user_path, get_data_directory
from timbrel.utils.validation import parse_record

FORMAT_VERSION = 1
TABLES = (
    "TABLE IF NOT EXISTS takes (number INTEGER PRIMARY KEY AUTOINCREMENT, made REAL, file TEXT, seconds REAL, "
    "route TEXT, title TEXT, voice TEXT, stack TEXT, seed INTEGER, starred INTEGER DEFAULT 0, "
    "handed_out INTEGER DEFAULT 0, inputs TEXT, words TEXT, recipe TEXT)",
)
MAX_STORED_SOURCE_BYTES = 64 * 2**20

type InputFiles = dict[str, bytes | Path]  # the content, or a file to copy, by SHA-256


class InputClipJson(VoiceClipJson):
    input: str  # the SHA-256 of the audio


class RequestJson(TypedDict, total=False):
    text: str
    voice: InputClipJson | None
    voice_text: str | None
    seed: int | None
    steps: int | None
    quality: str | None
    route: str
    source: str | None
    source_text: str | None
    style: InputClipJson | None
    style_text: str | None
    with_style: JsonFlag
    singing: JsonFlag
    pitch: int | None
    speed: JsonNumber
    duration: JsonNumber | None
    within: JsonNumber | None
    streamed: JsonFlag
    language: str | None


class GenerationRecordJson(TypedDict):
    """The content of the `recipe` column."""

    request: RequestJson
    voice: str
    adapters: list[StackEntryJson]
    adapter_names: list[str]
    stack_digest: str
    model: str
    model_fingerprint: str
    device: str
    dtype: str
    source: str | None  # the SHA-256 of the request's source file


class HistoryStore:
    """The locations of the history's files, and the conversion of generation records to and from stored text."""

    def __init__(self) -> None:
        self.directory = get_data_directory() / "history"
        self.takes_directory = self.directory / "takes"
        self.inputs_directory = self.directory / "inputs"
        self.database = Database(self.directory / "history.db", TABLES, FORMAT_VERSION)

    def serialize_record(self, record: GenerationRecord) -> tuple[str, InputFiles]:
        """Return the JSON text of `record`, and the input files that must be stored with it."""
        request = record.request
        input_files: InputFiles = {}
        voice = _serialize_input_clip(request.voice, input_files)
        style = _serialize_input_clip(request.style, input_files)
        source = None
        source_digest = None
        if request.source:
            source_path = expand_user_path(request.source).absolute()
            source = str(source_path)
            source_digest = _hash_file(source_path)
            if source_path.stat().st_size <= MAX_STORED_SOURCE_BYTES:
                input_files[source_digest] = source_path
        values: GenerationRecordJson = {
            "request": {
                "text": request.text,
                "voice": voice,
                "voice_text": request.voice_text,
                "seed": request.seed,
                "steps": request.steps,
                "quality": request.quality,
                "route": request.route,
                "source": source,
                "source_text": request.source_text,
                "style": style,
                "style_text": request.style_text,
                "with_style": request.with_style,
                "singing": request.singing,
                "pitch": request.pitch,
                "speed": request.speed,
                "duration": request.duration,
                "within": request.max_duration,
                "streamed": request.split_first_sentence,
                "language": request.language,
            },
            "voice": record.voice,
            "adapters": serialize_stack(record.adapters),
            "adapter_names": list(record.adapter_names),
            "stack_digest": record.stack_digest,
            "model": record.model,
            "model_fingerprint": record.model_fingerprint,
            "device": record.device,
            "dtype": record.dtype,
            "source": source_digest,
        }
        # A request may hold NumPy scalars.
        return json.dumps(values, default=lambda scalar: scalar.item()), input_files

    def deserialize_record(self, text: str, number: int) -> GenerationRecord:
        """Build the record of take `number`. Raises `Refused` if it is damaged, or its source file is unavailable."""
        error_prefix = f"Take {number} in the history is damaged"
        decoded = parse_json(text.encode(), f"take {number} in the history")
        values = parse_record(GenerationRecordJson, decoded, error_prefix)
        request_values = values["request"]
        request = Request(
            text=request_values.get("text", ""),
            voice=self._load_input_clip(request_values.get("voice"), error_prefix),
            voice_text=request_values.get("voice_text"),
            seed=request_values.get("seed"),
            steps=request_values.get("steps"),
            quality=request_values.get("quality"),
            route=request_values.get("route", "say"),
            source=self._locate_source(request_values.get("source"), values["source"]),
            source_text=request_values.get("source_text"),
            style=self._load_input_clip(request_values.get("style"), error_prefix),
            style_text=request_values.get("style_text"),
            with_style=bool(request_values.get("with_style")),
            singing=bool(request_values.get("singing")),
            pitch=request_values.get("pitch"),
            speed=request_values.get("speed", 1.0),
            duration=request_values.get("duration"),
            max_duration=request_values.get("within"),
            split_first_sentence=bool(request_values.get("streamed", True)),
            language=request_values.get("language"),
        )
        return GenerationRecord(
            request=request,
            voice=values["voice"],
            adapters=deserialize_stack(values["adapters"]),
            adapter_names=tuple(values["adapter_names"]),
            stack_digest=values["stack_digest"],
            model=values["model"],
            model_fingerprint=values["model_fingerprint"],
            device=values["device"],
            dtype=values["dtype"],
        )

    def _load_input_clip(self, values: InputClipJson | None, error_prefix: str) -> VoiceClip | None:
        if values is None:
            return None
        flac_bytes = (self.inputs_directory / values["input"]).read_bytes()
        return deserialize_clip(values, flac_bytes, error_prefix)

    def _locate_source(self, source: str | None, digest: str | None) -> str | Path | None:
        """Return `source` if its content is unchanged, and otherwise the history's copy of it."""
        if not source or not digest:
            return source
        source_path = Path(source)
        if source_path.is_file() and _hash_file(source_path) == digest:
            return source
        copy_path = self.inputs_directory / digest
        if not copy_path.exists():
            raise Refused(f"This take was made from {source_path}, which has changed or gone.")
        return copy_path


def _serialize_input_clip(voice: VoiceSpec | None, input_files: InputFiles) -> InputClipJson | None:
    """Return the JSON form of `voice`, and add its audio to `input_files`."""
    if voice is None:
        return None
    if not isinstance(voice, VoiceClip):
        raise TypeError(f"The voice of a generation record must be a VoiceClip, got {type(voice).__name__}")
    digest = hashlib.sha256(voice.flac_bytes).hexdigest()
    input_files[digest] = voice.flac_bytes
    return {**serialize_clip(voice), "input": digest}


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
