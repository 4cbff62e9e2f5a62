"""The values that cross the model interface."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from timbrel.ops.base import Ops
from timbrel.runtime.cuda_graphs import GraphFactory
from timbrel.runtime.scheduler import Scheduler
from timbrel.types.voice import VoiceClip

type TrainingBatch = tuple[Tensor | None, ...]


@dataclass(frozen=True, eq=False)
class EncodedReference:
    """A reference clip encoded for one model. It does not depend on the adapter stack."""

    codes: list[int]
    features: Tensor  # [frames, channels], from `SpeechEncoder.extract_features`
    transcript: str | None  # without one, the reference gives its timbre but not its style
    clip: VoiceClip | None = None  # the audio that it was encoded from
    warnings: tuple[str, ...] = ()  # about its transcript


@dataclass(frozen=True, eq=False)
class StylePrompt:
    """The style reference that a prompt continues. The empty one leaves the style to the model."""

    transcript: str = ""
    codes: Sequence[int] = ()
    melody: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class SegmentPrompt:
    """The conditioning of the autoregressive model for one segment."""

    text: str
    style: StylePrompt
    melody: Sequence[int] | None = None
    timbre: EncodedReference | None = None  # for a family whose prompt holds a speaker embedding


@dataclass(frozen=True, eq=False)
class CodeRequest:
    """A request for `min_frames` to `max_frames` frames of speech codes. `rng` is the only source of randomness."""

    prompt: SegmentPrompt
    rng: np.random.Generator
    min_frames: int
    max_frames: int


@dataclass(frozen=True)
class GeneratedCodes:
    """The speech codes sampled for one request."""

    codes: list[int]
    is_truncated: bool  # whether a length limit, and not a stop token, ended them


@dataclass(frozen=True, eq=False)
class AcousticInput:
    """The speech codes of one segment, to be decoded in the timbre of a reference."""

    reference: EncodedReference
    codes: list[int]
    rng: np.random.Generator
    time_scale: float = 1.0  # output duration / natural duration
    semitones: int = 0  # pitch shift


@dataclass(frozen=True)
class DecodeOptions:
    """The trade between speed and quality when codes are decoded to audio. None selects the model's default."""

    quality: str | None = None
    steps: int | None = None


@dataclass(frozen=True)
class RunnerResources:
    """The shared machinery from which a family builds its `ModelRunner`."""

    ops: Ops
    graphs: GraphFactory
    scheduler: Scheduler
    weights_id: str  # identifies the active weights, for the KV cache
    use_reference_path: bool  # whether to run the unoptimized implementation


@dataclass(frozen=True, eq=False)
class TrainingExample:
    """One encoded training clip."""

    text: str
    codes: list[int]
    melody: list[int]
    features: Tensor  # [frames, channels] on the CPU, from `SpeechEncoder.extract_features`
    reference: EncodedReference | None = None  # if set, the adapter learns how the clip differs from this reference
    strength: float = 1.0  # the adapter strength that should reproduce the clip


@dataclass(frozen=True)
class LoraTrainingConfig:
    """The hyperparameters of LoRA training for one component."""

    target_pattern: str  # a regular expression for the paths of the adapted linear layers
    rank: int
    base_learning_rate: float  # learning rate * hidden size, since a wider network needs smaller steps
    max_grad_norm: float
    time_fraction: float  # of the training time
    validation_batch_count: int
    patience: int  # evaluations without improvement before early stopping
    divergence_weight: float = 0  # the weight of `TrainingObjective.compute_divergence`
