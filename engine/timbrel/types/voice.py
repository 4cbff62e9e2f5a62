"""Reference speech, as saved voices, adapter cards and the history store it."""

from dataclasses import dataclass, field
from typing import Protocol

from timbrel.types.stack import StackEntry


class ReferenceClip(Protocol):
    """Preprocessed reference speech, in memory (`VoiceClip`) or read on demand (the library's built-in voices)."""

    @property
    def transcript(self) -> str: ...

    def get_codes(self, tokenizer_fingerprint: str) -> list[int] | None:
        """Return the precomputed audio tokens, or None if another tokenizer produced them."""


@dataclass(frozen=True)
class VoiceClip:
    """A few seconds of speech, trimmed and normalized. Its cached tokens spare one model from running Whisper."""

    flac_bytes: bytes = field(repr=False)
    transcript: str
    tokenizer_fingerprint: str  # of the tokenizer that produced `cached_codes`
    cached_codes: tuple[int, ...] = field(repr=False)

    def get_codes(self, tokenizer_fingerprint: str) -> list[int] | None:
        return list(self.cached_codes) if tokenizer_fingerprint == self.tokenizer_fingerprint else None


@dataclass(frozen=True)
class SavedVoice:
    """A voice that the user has named: a timbre reference, with an optional style reference and adapter stack."""

    name: str
    timbre: VoiceClip
    style: VoiceClip | None = None
    stack: tuple[StackEntry, ...] = ()
    stack_model_fingerprint: str = ""  # of the model that `stack` applies to

    @property
    def transcript(self) -> str:
        return (self.style or self.timbre).transcript
