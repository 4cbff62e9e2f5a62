"""The JSON forms of stack entries and voice clips, which several stored formats embed.

Each stored format is a `TypedDict`, so its keys are strings that no renaming of a runtime class can change, and
declaring or writing it does not import pydantic.
"""

from collections.abc import Iterable
from typing import NotRequired, TypedDict

from timbrel.errors import Refused
from timbrel.types.request import validate_strength
from timbrel.types.stack import StackEntry
from timbrel.types.voice import VoiceClip

type JsonFlag = object  # written as a boolean; any value is read by its truth
type JsonNumber = int | float  # unlike `float`, keeps an integer as it was written


class StackEntryJson(TypedDict):
    path: str
    strength: JsonNumber
    enabled: JsonFlag
    digest: NotRequired[str]


class VoiceClipJson(TypedDict):
    """A clip without its audio, which is stored as a separate file."""

    transcript: str
    tokenizer: str
    codes: str  # integers separated by spaces


def serialize_stack(entries: Iterable[StackEntry]) -> list[StackEntryJson]:
    serialized_entries = []
    for entry in entries:
        values: StackEntryJson = {"path": entry.path, "strength": entry.strength, "enabled": entry.enabled}
        if entry.digest:
            values["digest"] = entry.digest
        serialized_entries.append(values)
    return serialized_entries


def deserialize_stack(entries: Iterable[StackEntryJson]) -> tuple[StackEntry, ...]:
    """Build stack entries from their JSON form. Raises `Refused` if a strength is out of range."""
    return tuple(
        StackEntry(entry["path"], validate_strength(entry["strength"]), bool(entry["enabled"]), entry.get("digest", ""))
        for entry in entries
    )


def serialize_clip(clip: VoiceClip) -> VoiceClipJson:
    """Return the JSON form of `clip`. Projects hash it, so the order of its keys is part of the format."""
    return {
        "transcript": clip.transcript,
        "tokenizer": clip.tokenizer_fingerprint,
        "codes": " ".join(map(str, clip.cached_codes)),
    }


def deserialize_clip(values: VoiceClipJson, flac_bytes: bytes, source: object) -> VoiceClip:
    """Build a clip from its JSON form and its audio. Raises `Refused`, naming `source`, if a code is not an integer."""
    try:
        codes = tuple(map(int, values["codes"].split()))
    except ValueError as error:
        raise Refused(f"{source}: “codes” must be integers separated by spaces.") from error
    return VoiceClip(flac_bytes, values["transcript"], values["tokenizer"], codes)
