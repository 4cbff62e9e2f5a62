"""The request that the window, the command line, the server and the Python API send to the engine, and its limits."""

import math
import numbers
import re
import threading
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TypedDict

from timbrel.errors import Refused
from timbrel.types.voice import ReferenceClip, SavedVoice
from timbrel.utils.paths import PathLike

type VoiceSpec = PathLike | ReferenceClip | SavedVoice  # a string may also be the name of a voice

DEFAULT_MODEL = "starter"
DEFAULT_VOICE = "linda"
DEVICES = ("auto", "cuda", "mps", "cpu")
QUANTIZED_DTYPES = ("int8", "int4", "fp8")
DTYPE_NAMES = ("auto", "float32", "float16", "bfloat16", *QUANTIZED_DTYPES)
QUALITIES = ("draft", "standard", "best")
ROUTES = ("say", "convert", "edit", "sing")
MAX_TEXT_CHARS = 5_000_000
MAX_TRANSCRIPT_CHARS = 100_000
MAX_STEPS = 256
MAX_SEED = 2**63 - 1
MAX_STRENGTH = 2.0
MAX_PITCH_SEMITONES = 12
MIN_SPEED = 0.25
MAX_SPEED = 4.0
MAX_FIT_SPEED = 2.0  # the largest speed-up that `Request.max_duration` may cause
MIN_DURATION_SECONDS = 0.1
MAX_DURATION_SECONDS = 100 * 3600


class SynthesisOptions(TypedDict, total=False):
    """The keyword arguments that every task accepts. Each is a field of `Request`."""

    voice_text: str | None
    seed: int | None
    steps: int | None
    quality: str | None
    style: VoiceSpec | None
    style_text: str | None
    pitch: int | None
    speed: float
    duration: float | None
    language: str | None


@dataclass(frozen=True)
class Request:
    """The parameters of one take. The constructor raises `Refused` if they are invalid."""

    text: str = ""
    voice: VoiceSpec | None = None  # None selects the stack's voice, or else the default voice
    voice_text: str | None = None
    seed: int | None = None  # None selects a random seed
    steps: int | None = None  # None, here and in `quality`, selects the model's default
    quality: str | None = None
    _: KW_ONLY
    route: str = "say"  # the task, one of ROUTES
    source: PathLike | None = None  # the recording to convert or edit, or the melody to sing
    source_text: str | None = None  # the transcript of `source`; None transcribes it
    style: VoiceSpec | None = None  # the style reference, if it differs from `voice`
    style_text: str | None = None
    with_style: bool = False  # convert: transfer the voice's style as well as its timbre
    singing: bool = False  # convert: keep the melody when the style changes
    pitch: int | None = None  # in semitones; None shifts a source into the voice's range
    speed: float = 1.0
    duration: float | None = None  # exact, in seconds
    max_duration: float | None = None  # say: in seconds
    split_first_sentence: bool = True  # say: split a long first sentence, to reduce the time to first audio
    language: str | None = None  # of the text and the source, as an ISO 639-1 code; None detects it

    def __post_init__(self) -> None:
        self._validate_inputs()
        self._validate_options()

    @property
    def converts_style(self) -> bool:
        return self.route == "convert" and (self.with_style or self.style is not None)

    @property
    def is_singing(self) -> bool:
        return self.route == "sing" or self.singing

    def compute_time_scale(self, natural_seconds: float) -> float:
        """Return the factor by which to lengthen speech that would last `natural_seconds`.

        Raises `Refused` if `duration` requires a speed outside [MIN_SPEED, MAX_SPEED].
        """
        if self.duration is None:
            max_time_scale = max((self.max_duration or math.inf) / natural_seconds, 1 / MAX_FIT_SPEED)
            return min(1 / self.speed, max_time_scale)
        if not MIN_SPEED <= natural_seconds / self.duration <= MAX_SPEED:
            min_seconds = natural_seconds / MAX_SPEED
            max_seconds = natural_seconds / MIN_SPEED
            raise Refused(
                f"The duration is out of range: this speech can last from {min_seconds:.1f} to {max_seconds:.1f} "
                f"seconds, not {self.duration:g}."
            )
        return self.duration / natural_seconds

    def _validate_inputs(self) -> None:
        _validate_choice("route", self.route, ROUTES)
        if self.route != "convert" and not self.text.strip():
            raise Refused("There is nothing to say: the text is empty.")
        if self.route == "sing" and not self.source:
            raise Refused("Choose a melody first.")
        if self.route != "say" and not self.source:
            raise Refused(f"Choose a recording to {self.route}.")
        text_length = max(len(self.text), len(self.source_text or ""))
        if text_length > MAX_TEXT_CHARS:
            raise Refused(f"The text has {text_length:,} characters; the limit is {MAX_TEXT_CHARS:,}.")
        transcript_length = max(len(self.voice_text or ""), len(self.style_text or ""))
        if transcript_length > MAX_TRANSCRIPT_CHARS:
            raise Refused(
                f"The voice's transcript is longer than {MAX_TRANSCRIPT_CHARS:,} characters: "
                f"it has {transcript_length:,}."
            )

    def _validate_options(self) -> None:
        validate_seed(self.seed)
        validate_steps(self.steps)
        validate_language(self.language)
        validate_quality(self.quality)
        _validate_integer("pitch (in semitones)", self.pitch, -MAX_PITCH_SEMITONES, MAX_PITCH_SEMITONES)
        validate_speed(self.speed)
        for name, duration_seconds in (("duration", self.duration), ("max_duration", self.max_duration)):
            if duration_seconds is not None:
                validate_number(f"{name} (in seconds)", duration_seconds, MIN_DURATION_SECONDS, MAX_DURATION_SECONDS)
        if self.duration is not None and self.speed != 1:
            raise Refused("Give a speed or a duration, not both.")
        if self.route == "edit" and (self.voice or self.style or self.pitch or self.duration or self.speed != 1):
            raise Refused(
                "An edit keeps the recording's own voice, style, pitch and speed, so it accepts none of them."
            )


@dataclass(frozen=True, eq=False)
class BatchRequest:
    """One of several text-to-speech requests that are generated together."""

    request: Request
    adapters: Sequence[tuple[Path, float]] | None = None  # paths and strengths that override the active stack
    cancel_event: threading.Event = field(default_factory=threading.Event)


def validate_seed(seed: int | None) -> None:
    _validate_integer("seed", seed, 0, MAX_SEED)


def validate_steps(steps: int | None) -> None:
    _validate_integer("steps", steps, 1, MAX_STEPS)


def validate_quality(quality: str | None) -> None:
    if quality is not None:
        _validate_choice("quality", quality, QUALITIES)


def validate_language(language: str | None) -> None:
    if language is not None and not (isinstance(language, str) and re.fullmatch("[a-z]{2}", language)):
        raise Refused(f"language must be a two-letter ISO 639-1 code, such as en or zh, got {language!r}.")


def validate_strength(strength: float) -> float:
    return validate_number("An adapter's strength", strength, -MAX_STRENGTH, MAX_STRENGTH)


def validate_speed(speed: float) -> float:
    return validate_number("speed", speed, MIN_SPEED, MAX_SPEED)


def validate_number(name: str, value: float, minimum: float, maximum: float) -> float:
    """Return `value` as a float. Raises `Refused`, naming `name`, unless it is a real number in [minimum, maximum]."""
    if not isinstance(value, numbers.Real) or not minimum <= float(value) <= maximum:
        raise Refused(f"{name} must be from {minimum:g} to {maximum:g}, got {value!r}.")
    return float(value)


def _validate_integer(name: str, value: int | None, minimum: int, maximum: int) -> None:
    if value is None:
        return
    if not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        raise Refused(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}.")


def _validate_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise Refused(f"{name} must be one of {', '.join(choices)}, got {value!r}.")
