"""Selecting quantization and offloading so that a model fits in free memory."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import psutil
import torch

from timbrel.layers.basic import MetaInitModule
from timbrel.loader.component import Component
from timbrel.loader.device import DeviceConfig, get_batch_limits
from timbrel.loader.quantization.rtn import estimate_quantized_bytes, should_quantize
from timbrel.loader.weight_mapper import get_linear_paths, get_named_weights

SMALL_MODEL_BYTES = 300e6  # below this, quantization saves too little to matter
MAX_SEGMENT_FRAMES = 4096
FLOAT32_SCALES_OVERHEAD = 1.1  # a checkpoint's quantization scales are upcast while loading
OFFLOADED_ASR_FRACTION = 0.1  # of an offloaded ASR model's memory that stays on the device


class MemoryProfile(Protocol):
    """The properties that determine how much memory a model needs."""

    @property
    def components(self) -> Mapping[str, Component]: ...

    @property
    def asr_parameter_count(self) -> float: ...

    @property
    def activation_bytes_per_row(self) -> int:
        """The allowance for activations and graphs, for each row of a decoding batch."""


def get_free_memory_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def fit_to_memory(device_config: DeviceConfig, profile: MemoryProfile) -> DeviceConfig:
    """Return the first config that fits in free memory, or else the smallest.

    The fallbacks, cheapest first, are ASR offloading, int8 and int4. A dtype that the user specified is kept.
    """
    device = device_config.device
    if device.type == "mps" or estimate_memory_bytes(device_config, profile, include_runtime=False) < SMALL_MODEL_BYTES:
        return device_config
    free_bytes = get_free_memory_bytes(device)
    candidates = [device_config]
    if device.type == "cuda":
        candidates.append(replace(device_config, offloads_asr=True))
    if device_config.is_auto_dtype and not device_config.quantization:
        candidates += [replace(candidates[-1], quantization=quant_type) for quant_type in ("int8", "int4")]
    for candidate in candidates:
        if estimate_memory_bytes(candidate, profile) <= free_bytes:
            return candidate
    return candidates[-1]


def estimate_memory_bytes(device_config: DeviceConfig, profile: MemoryProfile, include_runtime: bool = True) -> float:
    """Estimate the device memory that a model needs with adapters on every block.

    `include_runtime` adds the activations and the ASR model to the weights.
    """
    weight_bytes = sum(_estimate_weight_bytes(component, device_config) for component in profile.components.values())
    if not include_runtime:
        return weight_bytes
    row_count = max(get_batch_limits(device_config.device).max_num_batched_frames, MAX_SEGMENT_FRAMES)
    asr_bytes = profile.asr_parameter_count * device_config.dtype.itemsize
    if device_config.offloads_asr:
        asr_bytes *= OFFLOADED_ASR_FRACTION
    return weight_bytes + row_count * profile.activation_bytes_per_row + asr_bytes


def _estimate_weight_bytes(component: Component, device_config: DeviceConfig) -> float:
    network = component.module
    quant_type = component.quantization.get(device_config.quantization or "")
    uses_model_dtype = any(
        isinstance(module, MetaInitModule) and module.uses_model_dtype for module in network.modules()
    )
    dtype = device_config.dtype if uses_model_dtype else torch.float32
    quantizable_names: set[str] = set()
    for layer, shard_paths in get_linear_paths(network).items():
        if layer.uses_model_dtype:
            quantizable_names.update(f"{path}.weight" for path in shard_paths)

    total_bytes = 0.0
    for name, weight in get_named_weights(network).items():
        shape = tuple(weight.shape)
        is_block_weight = name in quantizable_names and should_quantize(name, shape)
        if name in quantizable_names and component.mapper.is_quantized(name):
            total_bytes += FLOAT32_SCALES_OVERHEAD * component.mapper.get_stored_bytes(name)
        elif is_block_weight and quant_type:
            total_bytes += estimate_quantized_bytes(shape, quant_type)
        else:
            copy_count = 2 if is_block_weight and component.is_trainable else 1  # a merge keeps a copy of the base
            total_bytes += math.prod(shape) * dtype.itemsize * copy_count
    return total_bytes
