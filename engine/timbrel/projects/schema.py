"""The settings, lines and takes of a project, as they are held in memory. `store` defines their form on disk."""

import hashlib
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Self

from timbrel.errors import Refused
from timbrel.library.adapters import find_adapter, to_adapter_reference
from timbrel.library.content_digests import compute_adapter_digest, compute_file_digest
from timbrel.library.serialization import serialize_clip
from timbrel.library.stacks import find_stack, list_saved_stacks
from timbrel.library.voices import load_named_voice
from timbrel.projects.pronunciations import PronunciationTrie
from timbrel.types.request import DEFAULT_MODEL, MAX_SPEED, MIN_SPEED
from timbrel.types.stack import StackEntry
from timbrel.types.voice import SavedVoice

DIGEST_CHARS = 20
DEFAULT_SCRIPT_LANGUAGE = "en"
# Ends the stored error message of a line whose text the model cannot read.
SKIPPED_LINE_SUFFIX = " Exports skip this line."


class LineStatus(StrEnum):
    """The synthesis status of a line. The values are public."""

    WAITING = "waiting"  # it has no take, or the file of its take is missing
    CHANGED = "changed"  # its takes were generated from other text or settings
    DONE = "done"
    DIFFERS = "differs"  # ASR verification found other words
    FLAWED = "flawed"  # its take overran, was truncated or was silent, even after retries
    FAILED = "failed"  # it cannot be synthesized


@dataclass(frozen=True)
class SpeakerConfig:
    """The voice, adapter stack and speed of one speaker."""

    voice: str = ""  # a name or an audio path; empty selects the stack's voice, or else the default voice
    stack: tuple[StackEntry, ...] = ()
    stack_name: str = ""
    speed: float = 1.0

    @cached_property
    def saved_voice(self) -> SavedVoice | None:
        """The saved voice that `voice` names. None for any other voice, and once the voice is deleted."""
        try:
            voice = load_named_voice(self.voice)
        except Refused:
            return None
        return voice if isinstance(voice, SavedVoice) else None

    @property
    def clip_path(self) -> Path | None:
        """The audio file that `voice` refers to, or None for a named voice."""
        path = Path(self.voice)
        return path if path.is_absolute() else None


@dataclass(frozen=True)
class ProjectSettings:
    """Everything about a project except its lines and takes."""

    title: str
    source: str = ""  # the path of the script file
    source_digest: str = ""
    applied_directives: dict[str, str] = field(default_factory=dict)  # as of the last import of the script
    speakers: dict[str, SpeakerConfig] = field(default_factory=dict)
    pronunciations: dict[str, str] = field(default_factory=dict)
    model: str = DEFAULT_MODEL
    quality: str | None = None
    steps: int | None = None
    seed: int = 1
    language: str | None = None  # set by the user, for every line
    script_language: str = DEFAULT_SCRIPT_LANGUAGE  # from the script's metadata, or else detected
    author: str = ""
    removed_line_ids: tuple[int, ...] = ()  # the lines of the script file that the user has removed
    # The last known content of each clip and adapter, by its path or reference.
    file_digests: dict[str, str] = field(default_factory=dict)
    # The content that a path stands for in the input digests of takes that predate `file_digests`.
    legacy_file_digests: dict[str, str] = field(default_factory=dict)

    def get_speaker_config(self, speaker: str) -> SpeakerConfig:
        return self.speakers.get(speaker) or SpeakerConfig()

    def apply_pronunciations(self, text: str) -> str:
        """Replace whole words in any case, longest first. An entry in capitals matches only capitals."""
        if not self.pronunciations:
            return text
        return self._pronunciation_trie.replace_words(text)

    def compute_speed(self, speaker: str, line_speed: float) -> float:
        """Multiply the speaker's speed by the line's, and clamp the result to the valid range."""
        speed = self.get_speaker_config(speaker).speed * line_speed
        return min(max(speed, MIN_SPEED), MAX_SPEED)

    def compute_input_digest(self, text: str, speaker: str, line_speed: float, max_duration: float | None) -> str:
        """Hash everything that determines a line's audio, except its seed.

        A take is up to date if its digest starts with its line's. The voice digest comes last, so takes stay up to
        date when a saved voice is deleted. Digests are stored, so the values and their order are part of the format.
        """
        config = self.get_speaker_config(speaker)
        digest = _compute_digest(
            self.apply_pronunciations(text),
            self._identify_file(config.voice).casefold(),
            self._identify_adapters(config.stack),
            self.compute_speed(speaker, line_speed),
            max_duration,
            self.model,
            self.quality,
            self.steps,
            *([self.language] if self.language else []),
        )
        return digest + self._saved_voice_digests.get(speaker, "")

    def record_file_digests(self) -> Self:
        """Return the settings with the current content of each clip and adapter in `file_digests`."""
        return replace(self, file_digests=self.file_digests | self._current_file_digests)

    def migrate_file_digests(self) -> Self:
        """Like `record_file_digests`, for stored settings: takes that identify a file by its path stay up to date."""
        new_digests = {
            reference: digest
            for reference, digest in self._current_file_digests.items()
            if reference not in self.file_digests
        }
        return replace(self.record_file_digests(), legacy_file_digests=self.legacy_file_digests | new_digests)

    def _identify_file(self, reference: str) -> str:
        """Return what stands for a clip or an adapter in an input digest: its content hash, or else `reference`.

        A missing file is identified by its last known content, so its takes stay up to date.
        """
        if reference not in self.file_digests:
            return reference
        digest = self._current_file_digests.get(reference, self.file_digests[reference])
        legacy_references = (
            path for path in (reference, *self.legacy_file_digests) if self.legacy_file_digests.get(path) == digest
        )
        return next(legacy_references, digest)

    def _identify_adapters(self, stack: tuple[StackEntry, ...]) -> list[tuple[str, float]]:
        return [(self._identify_file(entry.path), float(entry.strength)) for entry in stack if entry.enabled]

    @cached_property
    def _current_file_digests(self) -> dict[str, str]:
        """The digest of each readable clip and adapter of the speakers, including those of their saved voices."""
        digests = {}
        for config in self.speakers.values():
            if config.clip_path:
                digests[config.voice] = compute_file_digest(config.clip_path)
            voice_stack = config.saved_voice.stack if config.saved_voice else ()
            for entry in (*config.stack, *voice_stack):
                digests[entry.path] = compute_adapter_digest(entry.path)
        return {reference: digest for reference, digest in digests.items() if digest}

    @cached_property
    def _saved_voice_digests(self) -> dict[str, str]:
        """The digest of each saved voice's content, by speaker."""
        digests = {}
        for speaker, config in self.speakers.items():
            if voice := config.saved_voice:
                style = serialize_clip(voice.style) if voice.style else None
                adapters = self._identify_adapters(voice.stack)
                digests[speaker] = _compute_digest(serialize_clip(voice.timbre), style, adapters)
        return digests

    @cached_property
    def _pronunciation_trie(self) -> PronunciationTrie:
        return PronunciationTrie(self.pronunciations)


@dataclass(frozen=True)
class LineTake:
    """One stored take of a line, with the text and settings that it was generated from."""

    id: int
    file: Path
    duration_seconds: float
    text: str
    voice: str
    stack: str
    seed: int
    input_digest: str
    warning: str  # empty unless the audio is defective
    asr_transcript: str | None  # None until the take is verified
    has_asr_mismatch: bool


@dataclass(frozen=True)
class ScriptLine:
    """One line of a project, with its takes. Its times are in seconds."""

    id: int  # stable when lines are added or removed
    number: int  # from 1
    text: str
    speaker: str
    chapter: str | None
    pause: float
    speed: float
    start: float | None
    end: float | None
    max_duration: float | None  # of a subtitle
    input_digest: str
    takes: tuple[LineTake, ...]
    take: LineTake | None  # the up-to-date take that is played and exported
    error_message: str
    is_take_missing: bool = False  # the file of the selected take has been deleted

    @property
    def is_skipped(self) -> bool:
        """Whether exports omit the line, because the model cannot read its text."""
        return self.take is None and self.error_message.endswith(SKIPPED_LINE_SUFFIX)

    @property
    def state(self) -> LineStatus:
        if self.take is None:
            if self.error_message:
                return LineStatus.FAILED
            return LineStatus.CHANGED if self.takes and not self.is_take_missing else LineStatus.WAITING
        if self.take.warning:
            return LineStatus.FLAWED
        return LineStatus.DIFFERS if self.take.has_asr_mismatch else LineStatus.DONE

    @property
    def status_message(self) -> str:
        if self.take is None:
            return self.error_message
        if self.take.warning:
            return self.take.warning
        return f"It sounds like “{self.take.asr_transcript}”" if self.take.has_asr_mismatch else ""


def resolve_stack_entries(name: str) -> tuple[StackEntry, ...]:
    """Resolve the name of a saved stack or else one adapter, by its name in the library or its path."""
    is_saved_stack = any(stack.name.casefold() == name.casefold() for stack in list_saved_stacks())
    if not is_saved_stack:
        adapter_path = find_adapter(name)
        if adapter_path.exists():
            return (StackEntry(to_adapter_reference(adapter_path)),)
    stack = find_stack(name)
    stack.require_unchanged()
    return stack.entries


def _compute_digest(*values: object) -> str:
    """Hash the ASCII representation of `values`, which must be built-in types, so that no class name enters it."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:DIGEST_CHARS]
