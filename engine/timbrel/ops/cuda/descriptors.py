"""The device-side descriptors of quantized layers: the structs of quantized.cuh, serialized as int64 words."""

import weakref

import torch
from torch import Tensor

from timbrel.layers.quantized_linear import QuantizedLinear, ShardLoraWeights
from timbrel.layers.quantized_tensor import QuantizedTensor

MAX_SHARDS = 3
TENSOR_WORD_COUNT = 9  # the size of `QuantizedTensor`
COUNTERS_WORD_INDEX = TENSOR_WORD_COUNT + 2  # the offset of `LayerDescriptor.counters`
UNUSED_SHARD_ROW_OFFSET = 2**30  # exceeds every row index


class LayerDescriptorTable:
    """Holds a `LayerDescriptor` for each layer, at an address that never changes, so captured graphs stay valid."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._descriptors = weakref.WeakKeyDictionary[QuantizedLinear, Tensor]()
        self._lora_hidden_buffers = weakref.WeakKeyDictionary[QuantizedLinear, Tensor]()

    def __getitem__(self, layer: QuantizedLinear) -> Tensor:
        return self._descriptors[layer]

    @torch.inference_mode()
    def update(self, layer: QuantizedLinear) -> None:
        """Write the current weights and adapter weights of `layer` to its descriptor."""
        lora = layer.unmerged_lora
        total_rank = lora.lora_a.shape[0] if lora.lora_a else 0
        lora_hidden = torch.empty(self._max_tokens, total_rank, dtype=torch.int16, device=layer.device)
        self._lora_hidden_buffers[layer] = lora_hidden

        words = [*_serialize_tensor(lora.lora_a), total_rank, lora_hidden.data_ptr(), 0]
        row_offset = 0
        for weight, shard_lora in zip(layer.shard_weights, lora.shards, strict=True):
            words += _serialize_shard(weight, shard_lora, row_offset)
            row_offset += weight.shape[0]
        for _ in range(MAX_SHARDS - len(layer.shard_weights)):
            words += _serialize_shard(None, ShardLoraWeights(), UNUSED_SHARD_ROW_OFFSET)
        words.append(0)  # the two int32 counters follow the struct

        if layer not in self._descriptors:
            self._descriptors[layer] = torch.empty(len(words), dtype=torch.long, device=layer.device)
        descriptor = self._descriptors[layer]
        words[COUNTERS_WORD_INDEX] = descriptor[-1:].data_ptr()
        # This copy is synchronous, so later kernels may read the descriptor before `wait_for_dependencies`.
        descriptor.copy_(torch.tensor(words))


def _serialize_shard(weight: QuantizedTensor | None, shard_lora: ShardLoraWeights, row_offset: int) -> list[int]:
    return [
        *_serialize_tensor(weight),
        *_serialize_tensor(shard_lora.dense_delta),
        *_serialize_tensor(shard_lora.lora_b),
        shard_lora.rank_offset,
        row_offset,
        weight.shape[0] if weight else 0,
    ]


def _serialize_tensor(weight: QuantizedTensor | None) -> list[int]:
    if weight is None:
        return [0] * TENSOR_WORD_COUNT
    tensors = weight.codes, weight.scales, weight.offsets, weight.lookup_table, weight.permutation
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    group_size_reciprocal = (2**32 + weight.group_size - 1) // weight.group_size
    return [*addresses, weight.quant_type, weight.shape[1], weight.scales.shape[1], group_size_reciprocal]
