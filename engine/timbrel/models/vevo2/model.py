"""A Vevo2 model, loaded onto a device."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from timbrel.layers.quantized_linear import QuantizedLinear, find_quantized_layers
from timbrel.layers.qwen2 import Qwen2
from timbrel.layers.vocos import Vocos
from timbrel.loader.component import Component
from timbrel.loader.device import DeviceConfig
from timbrel.loader.weight_loader import LoadConfig, load_weights
from timbrel.models.asr.service import AsrService
from timbrel.models.inputs import RunnerResources
from timbrel.models.interface import TrainingObjective
from timbrel.models.vevo2.audio_tokenizer import CocoTokenizer
from timbrel.models.vevo2.feature_extractor import Vevo2Encoder
from timbrel.models.vevo2.flow import FlowMatchingModel
from timbrel.models.vevo2.manifest import Vevo2Manifest
from timbrel.models.vevo2.objectives import LORA_CONFIGS, ArObjective, FlowObjective
from timbrel.models.vevo2.runner import Vevo2Runner
from timbrel.ops.base import Ops
from timbrel.ops.validation import KernelWorkload
from timbrel.text.character_filter import CharacterFilter
from timbrel.text.segmentation import TextSegment, split_and_normalize
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

# On a CPU, the call overhead of a bfloat16 matmul this small exceeds the time that it saves.
MAX_FLOAT32_AR_HIDDEN_SIZE = 256
KERNEL_TEST_FRAMES = 64


class Vevo2Model:
    """Implements `SpeechModel`. The prosody tokenizer and Whisper are loaded on first use."""

    def __init__(
        self, manifest: Vevo2Manifest, device_config: DeviceConfig, monitor: ProgressMonitor = NULL_MONITOR
    ) -> None:
        self.path = manifest.path
        self.components = manifest.components
        self.config = manifest.config
        self.codec = manifest.config.codec
        self.capabilities = manifest.config.capabilities
        self.vocabulary = manifest.vocabulary
        self.lora_configs = LORA_CONFIGS
        self.device_config = device_config
        self.device = device_config.device
        self.dtype = device_config.dtype
        self.character_filter = CharacterFilter(manifest.vocabulary.encode)

        self.ar: Qwen2 = self._load_component("AR", monitor, progress=0.0)
        self.flow: FlowMatchingModel = self._load_component("flow", monitor, progress=0.3)
        self.vocoder: Vocos = self._load_component("vocoder", monitor, progress=0.65)
        content_tokenizer: CocoTokenizer = self._load_component("content", monitor, progress=0.95)
        self.quantized_layers: list[QuantizedLinear] = find_quantized_layers(self.ar, self.flow, self.vocoder)
        self.device_config = replace(device_config, quantized_formats=self._list_quant_types())

        language = "en" if self.capabilities.is_english_only else None
        self.asr = AsrService(self.config.content.whisper_dim, manifest.whisper_files, device_config, language)
        load_prosody_tokenizer = partial(_load_weights, self.components["prosody"], device_config, self.dtype)
        self.encoder = Vevo2Encoder(self.config, content_tokenizer, load_prosody_tokenizer, manifest.whisper_statistics)

    @property
    def language_model(self) -> Qwen2:
        return self.ar

    @property
    def kernel_workload(self) -> KernelWorkload:
        sampled_token_count = len(self.vocabulary.allowed_token_ids)
        is_quantized = bool(self.quantized_layers)
        return KernelWorkload(self.ar, self.device, self.dtype, sampled_token_count, is_quantized, self._run_flow_block)

    def split_sentences(
        self, text: str, monitor: ProgressMonitor = NULL_MONITOR, language: str | None = None
    ) -> list[TextSegment]:
        return split_and_normalize(text, self.character_filter, self.capabilities.is_english_only, monitor, language)

    def create_runner(self, resources: RunnerResources) -> Vevo2Runner:
        return Vevo2Runner(self.config, self.vocabulary, self.ar, self.flow, self.vocoder, resources)

    def create_training_objective(self, component_name: str) -> TrainingObjective:
        if component_name == "flow":
            return FlowObjective(self.flow, self.config)
        # A small AR model decodes faster in float32, but trains faster in the model's dtype.
        dtype = self.ar.lm_head_weight.dtype if self.quantized_layers else self.dtype
        return ArObjective(self.ar, self.config, self.vocabulary, dtype)

    def _load_component(self, name: str, monitor: ProgressMonitor, progress: float) -> Any:
        is_small_ar = name == "AR" and self.config.ar.hidden_size <= MAX_FLOAT32_AR_HIDDEN_SIZE
        use_float32 = is_small_ar and self.device_config.is_auto_dtype and self.device.type == "cpu"
        dtype = torch.float32 if use_float32 else self.dtype
        return _load_weights(self.components[name], self.device_config, dtype, monitor, progress)

    def _list_quant_types(self) -> tuple[str, ...]:
        """Return the quantization types of the AR model, or else of the other components, most frequent first."""
        layers = find_quantized_layers(self.ar) or self.quantized_layers
        counts = Counter(matrix.format_name for layer in layers for matrix in layer.shard_weights)
        return tuple(quant_type for quant_type, _ in counts.most_common())

    def _run_flow_block(self, ops: Ops, randn: Callable[..., Tensor]) -> Iterator[Tensor]:
        """Yield the outputs of one flow block, whose residual stream and norm weights are float32."""
        estimator = self.flow.diff_estimator
        block = estimator.blocks[-1]
        hidden_states = randn(1, KERNEL_TEST_FRAMES, estimator.hidden_size, dtype=torch.float32)
        cos_sin = estimator.compute_cos_sin(torch.arange(KERNEL_TEST_FRAMES, device=self.device))
        input_norm_weight, post_norm_weight = randn(2, estimator.hidden_size, dtype=torch.float32)
        shape = hidden_states.shape
        yield block(hidden_states, input_norm_weight, post_norm_weight, cos_sin, lambda _: randn(*shape), ops)
        unit_weight = hidden_states.new_ones(estimator.hidden_size)
        yield ops.norm_qkv_rope(randn(*shape, dtype=torch.float32), unit_weight, block.eps, block.self_attn, cos_sin)


def _load_weights(
    component: Component,
    device_config: DeviceConfig,
    dtype: torch.dtype,
    monitor: ProgressMonitor,
    progress: float | None = None,
) -> Any:
    monitor.report_progress("Loading the model", progress)
    quant_type = component.quantization.get(device_config.quantization or "")
    return load_weights(
        component.module,
        component.mapper,
        LoadConfig(device_config.device, dtype, quant_type),
        monitor.raise_if_cancelled,
    )
