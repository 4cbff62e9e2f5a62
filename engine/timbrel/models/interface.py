"""The protocols that a model family implements. Tasks, training and the engine core use a model only through these.

A take goes from text and reference audio to speech codes (`ModelRunner.generate_codes`), and from speech codes to
audio (`ModelRunner.decode_audio`). What happens inside either stage is private to the family.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from timbrel.adapters.targets import AdaptableModel
from timbrel.audio import Samples
from timbrel.layers.basic import Network
from timbrel.loader.component import Component
from timbrel.loader.device import DeviceConfig
from timbrel.loader.memory_planner import MemoryProfile
from timbrel.models.asr.service import AsrService, AudioClip
from timbrel.models.inputs import (
    AcousticInput,
    CodeRequest,
    DecodeOptions,
    EncodedReference,
    GeneratedCodes,
    LoraTrainingConfig,
    RunnerResources,
    SegmentPrompt,
    TrainingBatch,
    TrainingExample,
)
from timbrel.ops.validation import KernelWorkload
from timbrel.runtime.decoder_runner import DecoderRunner
from timbrel.text.segmentation import TextSegment
from timbrel.types.capabilities import CodecSpec, TextSpec
from timbrel.utils.files import JsonObject
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor


class Vocabulary(Protocol):
    """The token ids of the autoregressive model."""

    def prompt(self, text: str) -> list[int]:
        """Return the token ids that ask the model to speak `text` with no reference."""


class SpeechEncoder(Protocol):
    """Encodes audio at the model's sample rate. Adapters never change it, so its results may be cached."""

    @property
    def fingerprint(self) -> str:
        """Equal for two encoders if and only if one's stored codes are valid for the other."""

    def encode_speech(self, clip: AudioClip, semitones: int | None = None) -> list[int]:
        """Return the speech codes of `clip`, as if its pitch were shifted by `semitones`."""

    def encode_melody(self, clip: AudioClip, semitones: int | None = None, seconds: float | None = None) -> list[int]:
        """Return the melody codes of `clip`, shifted by `semitones` and stretched to `seconds`.

        The result is empty if the model takes no melody.
        """

    def extract_features(self, samples: Samples) -> Tensor:
        """Return the [frames, channels] features that carry the timbre, such as a mel or a speaker embedding."""


class ModelRunner(Protocol):
    """A model's mutable inference state: KV cache, graphs and buffers. Calls require the engine lock."""

    @property
    def decoder(self) -> DecoderRunner:
        """The runner of the autoregressive model, with its KV cache and layer capture."""

    def count_free_positions(self, prompt: SegmentPrompt) -> int:
        """Return the number of KV cache positions that remain after `prompt`. A frame takes one position."""

    def generate_codes(
        self, requests: Sequence[CodeRequest], check_cancelled: Callable[[], None]
    ) -> list[GeneratedCodes]:
        """Sample the speech codes of each request. `check_cancelled` is called before each step."""

    def count_alignment_errors(self, text: str, codes: Sequence[int]) -> float | None:
        """Return how many characters of `text` the codes skip or repeat, or None if the codes do not reveal that."""

    def estimate_decode_cost(self, reference: EncodedReference, seconds: float) -> float:
        """Return the batch rows that decoding `seconds` of speech occupies, for the scheduler."""

    def decode_audio(
        self, inputs: Sequence[AcousticInput], options: DecodeOptions, monitor: ProgressMonitor
    ) -> list[Samples]:
        """Decode each input's codes to mono samples at the model's sample rate."""

    def run_eager_forward(self, reference: EncodedReference, component_names: Collection[str]) -> None:
        """Run the named components once on `reference` without fused kernels, so that module hooks see every input."""

    def warm_up(self, monitor: ProgressMonitor) -> None:
        """Run each stage once, so that the first take does not wait for CUDA libraries and kernels to load."""

    def invalidate_weights(self) -> None:
        """Drop the values derived from the weights, which an adapter swap has changed."""

    def free_memory(self) -> None:
        """Drop every cache that can be rebuilt."""


class BatchSampler(Protocol):
    """Draws training batches from a fixed set of examples."""

    def sample_batch(self, rng: np.random.Generator) -> TrainingBatch:
        """Return one batch on the CPU. It depends on the state of `rng` alone."""


class TrainingObjective(Protocol):
    """The data and loss that train an adapter for one component."""

    @property
    def module(self) -> Network:
        """The frozen network, in the dtype used for training."""

    @property
    def hidden_size(self) -> int: ...

    def create_sampler(self, examples: Sequence[TrainingExample]) -> BatchSampler: ...

    def compute_loss(self, module: Network, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        """Return the scalar loss and the predictions of `module`, which is `self.module` or a LoRA copy of it."""

    def compute_divergence(self, predictions: Tensor, base_predictions: Tensor) -> Tensor:
        """Return the scalar penalty for predictions that differ from the base model's."""


class SpeechModel(AdaptableModel, Protocol):
    """A loaded model. Its weights change only when an adapter stack is merged into them."""

    dtype: torch.dtype
    device_config: DeviceConfig
    codec: CodecSpec
    asr: AsrService

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def encoder(self) -> SpeechEncoder: ...

    @property
    def kernel_workload(self) -> KernelWorkload:
        """The layers on which fused kernels are validated before use."""

    @property
    def lora_configs(self) -> Mapping[str, LoraTrainingConfig]:
        """The default training hyperparameters, by component name."""

    def split_sentences(
        self, text: str, monitor: ProgressMonitor = NULL_MONITOR, language: str | None = None
    ) -> list[TextSegment]:
        """Normalize `text` in `language`, or in the detected one, and split it into sentences.

        Raises `Refused` if the model cannot speak it.
        """

    def create_runner(self, resources: RunnerResources) -> ModelRunner: ...

    def create_training_objective(self, component_name: str) -> TrainingObjective: ...


class ModelManifest(MemoryProfile, Protocol):
    """A model's configs and tensor headers, validated before any weight is loaded."""

    @property
    def path(self) -> Path: ...

    @property
    def is_repackaged(self) -> bool:
        """Whether the files are in a layout other than the published directory, such as a single GGUF file."""

    @property
    def text_spec(self) -> TextSpec: ...

    def read_component_config(self, component: Component) -> JsonObject:
        """Return the content of the component's config.json."""


class ModelFamily[Manifest: ModelManifest](Protocol):
    """An architecture with its checkpoint layout. `models.registry` lists the families."""

    def matches_path(self, path: Path) -> bool:
        """Return whether `path` looks like a model of this family, without reading its tensors."""

    def read_manifest(self, path: Path) -> Manifest:
        """Validate the files at `path`. Raises `Refused` with every mismatch in one message."""

    def load_model(self, manifest: Manifest, device_config: DeviceConfig, monitor: ProgressMonitor) -> SpeechModel:
        """Load the weights. A manifest can be loaded once, since the model takes over its modules."""
