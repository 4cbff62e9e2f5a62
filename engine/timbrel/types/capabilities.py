"""What a model can do, and the rates of its speech codes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from timbrel.errors import Refused


@dataclass(frozen=True)
class ModelCapabilities:
    """The abilities and limits of a model, which tasks and user interfaces read instead of its name."""

    tasks: frozenset[str]  # the supported values of `Request.route`
    languages: tuple[str, ...]  # ISO 639-1 codes
    max_reference_seconds: float
    default_quality: str | None = None  # the preset of a request that gives neither `quality` nor `steps`
    trained_on_singing: bool = False
    allows_derivatives: bool = False  # whether the license permits a modified copy of the weights

    @property
    def is_english_only(self) -> bool:
        return self.languages == ("en",)


@dataclass(frozen=True)
class TextSpec:
    """The languages and the tokenizer of a model, which determine the spoken form of a text."""

    languages: tuple[str, ...]  # ISO 639-1 codes
    encode: Callable[[str], list[int]]  # returns no token for an unsupported character

    @property
    def is_english_only(self) -> bool:
        return self.languages == ("en",)


def require_language(language: str | None, model_languages: Sequence[str]) -> None:
    """Raise `Refused` if `language` is given and is not one of `model_languages`."""
    if language is not None and language not in model_languages:
        supported = ", ".join(model_languages)
        raise Refused(f"This model does not support the language {language!r}. It supports: {supported}.")


@dataclass(frozen=True)
class CodecSpec:
    """The layout of a model's speech codes. A code sequence is flat: `codebook_count` codes for each frame in turn."""

    sample_rate: int
    samples_per_frame: int
    codebook_size: int
    codebook_count: int = 1
    melody_frame_rate: float = 0.0  # melody codes per second; 0 if the model takes no melody

    @property
    def frame_rate(self) -> float:
        """Frames per second."""
        return self.sample_rate / self.samples_per_frame

    def count_frames(self, codes: Sequence[int]) -> int:
        return len(codes) // self.codebook_count

    def get_duration(self, codes: Sequence[int]) -> float:
        """Return the duration of `codes` in seconds."""
        return self.count_frames(codes) / self.frame_rate

    def is_valid_encoding(self, codes: Sequence[int], sample_count: int) -> bool:
        """Return whether `codes` are within the codebook and cover exactly `sample_count` samples."""
        if len(codes) * self.samples_per_frame != sample_count * self.codebook_count:
            return False
        return all(0 <= code < self.codebook_size for code in codes)
