"""The schema of a speech request, and its conversion to an engine request.

Voice and stack names are looked up in the library, and never interpreted as paths.
"""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from timbrel.errors import Refused, format_truncated_list
from timbrel.library.stacks import find_stack
from timbrel.library.voices import BuiltInVoice, list_voice_names, load_named_voice
from timbrel.types.request import (
    DEFAULT_VOICE,
    MAX_PITCH_SEMITONES,
    MAX_SEED,
    MAX_SPEED,
    MIN_SPEED,
    BatchRequest,
    Request,
    validate_language,
)
from timbrel.types.voice import SavedVoice
from timbrel_app.server.errors import ApiError

MAX_INPUT_CHARS = 4096
MAX_NAME_CHARS = 200
MAX_SUGGESTED_VOICES = 12

# Many clients offer only OpenAI's voice names.
OPENAI_VOICE_ALIASES = dict.fromkeys("alloy coral nova sage shimmer marin".split(), DEFAULT_VOICE)
OPENAI_VOICE_ALIASES |= dict.fromkeys("ash ballad echo fable onyx verse cedar".split(), "john")


class VoiceId(BaseModel):
    """OpenAI's object form of `voice`."""

    id: str = Field(max_length=MAX_NAME_CHARS)


class SpeechBody(BaseModel):
    """The request body: OpenAI's fields, then Timbrel's. Others, such as `model` and `instructions`, are ignored."""

    model_config = ConfigDict(strict=True)

    input: str = Field(max_length=MAX_INPUT_CHARS)
    voice: str | VoiceId | None = None
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] | None = None
    speed: float | None = Field(None, ge=MIN_SPEED, le=MAX_SPEED)
    stream_format: Literal["audio", "sse"] | None = None
    stack: str | None = Field(None, max_length=MAX_NAME_CHARS)
    seed: int | None = Field(None, ge=0, le=MAX_SEED)
    quality: Literal["draft", "standard", "best"] | None = None
    pitch: int | None = Field(None, ge=-MAX_PITCH_SEMITONES, le=MAX_PITCH_SEMITONES)
    language: str | None = None


def parse_body(content: bytes) -> SpeechBody:
    """Validate a JSON body. Raises ApiError (400) for its first invalid field."""
    try:
        return SpeechBody.model_validate_json(content.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        details = error.errors()[0]
        param = str(details["loc"][0]) if details["loc"] else None
        raise ApiError(400, f"{param or 'The body'}: {details['msg']}.", param, details["type"]) from error


def build_batch_request(body: SpeechBody) -> BatchRequest:
    """Resolve the names in `body`, which reads from disk. Raises ApiError (400) for an invalid value."""
    with _attribute_errors_to("voice"):
        voice = _resolve_voice(body.voice)
    with _attribute_errors_to("stack"):
        adapters = _resolve_stack(body.stack)
    with _attribute_errors_to("language"):
        validate_language(body.language)
    with _attribute_errors_to("input"):
        speed = body.speed or 1
        request = Request(
            body.input,
            voice,
            seed=body.seed,
            quality=body.quality,
            pitch=body.pitch,
            speed=speed,
            language=body.language,
        )
    return BatchRequest(request, adapters)


@contextmanager
def _attribute_errors_to(param: str) -> Iterator[None]:
    """Convert a validation error in the block to an ApiError that names the body field `param`."""
    try:
        yield
    except Refused as error:
        raise ApiError(400, str(error), param, "invalid_value") from error


def _resolve_voice(voice_field: str | VoiceId | None) -> BuiltInVoice | SavedVoice | None:
    """Return the named voice, or None if no name is given. A saved voice takes precedence over an OpenAI alias."""
    name = voice_field.id if isinstance(voice_field, VoiceId) else voice_field
    name = (name or "")[:MAX_NAME_CHARS]
    voice = load_named_voice(name) or load_named_voice(OPENAI_VOICE_ALIASES.get(name.lower(), ""))
    if name and not voice:
        available_names = format_truncated_list(list_voice_names(), MAX_SUGGESTED_VOICES)
        raise Refused(f"There is no voice “{name}”. There are: {available_names}.")
    return voice


def _resolve_stack(name: str | None) -> list[tuple[Path, float]] | None:
    """Return the adapters of a saved stack. None keeps the default stack, and "" selects no adapters."""
    if name is None:
        return None
    return find_stack(name).adapters if name else []
