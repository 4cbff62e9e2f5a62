"""Unmerged adapter weights for quantized layers, in which a merged delta would be lost to rounding."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from timbrel.adapters.deltas import concatenate_lora
from timbrel.adapters.stack import ScaledAdapter, get_lora_terms, get_non_lora_terms
from timbrel.layers.quantized_linear import RANK_ALIGNMENT, QuantizedLinear, ShardLoraWeights, UnmergedLoraWeights
from timbrel.layers.quantized_tensor import quantize_int16


@torch.inference_mode()
def build_unmerged_lora(
    layer: QuantizedLinear, shard_paths: Sequence[str], adapters: Sequence[ScaledAdapter]
) -> UnmergedLoraWeights:
    """Combine the deltas that `adapters` have for the shards of `layer`.

    The `lora_a` factors of all shards are concatenated, so that one matmul serves them. Deltas that are not plain
    LoRAs are summed into one dense matrix for each shard.
    """
    lora_a_blocks: list[Tensor] = []
    shards = []
    for path, shard_weight in zip(shard_paths, layer.shard_weights, strict=True):
        rank_offset = sum(map(len, lora_a_blocks))
        quantized_lora_b = None
        dense_delta = None
        if lora_terms := get_lora_terms(adapters, path):
            lora_a, lora_b = concatenate_lora(lora_terms)
            # With unit-norm rows in `lora_a`, `lora_b` has each adapter's true magnitude, so all are quantized alike.
            row_norms = lora_a.norm(dim=1).clamp_(min=1e-30)
            rank_padding = -len(lora_a) % RANK_ALIGNMENT
            lora_a_blocks.append(F.pad(lora_a / row_norms[:, None], (0, 0, 0, rank_padding)))
            quantized_lora_b = quantize_int16(F.pad(lora_b * row_norms, (0, rank_padding)).contiguous())
        if non_lora_terms := get_non_lora_terms(adapters, path):
            base_weight = shard_weight.dequantize()
            delta_weights = (strength * delta.get_delta_weight(base_weight) for strength, delta in non_lora_terms)
            dense_delta = quantize_int16(sum(delta_weights, torch.zeros_like(base_weight)).contiguous())
        shards.append(ShardLoraWeights(quantized_lora_b, rank_offset, dense_delta))
    quantized_lora_a = quantize_int16(torch.cat(lora_a_blocks).contiguous()) if lora_a_blocks else None
    return UnmergedLoraWeights(quantized_lora_a, tuple(shards))
