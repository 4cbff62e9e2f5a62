"""The reference backend: every operation that a kernel can replace, in plain torch."""

from collections.abc import Sequence
from enum import StrEnum, auto

from torch import Tensor

from timbrel.adapters.merge import MergeTarget, merge_matrices
from timbrel.adapters.stack import ScaledAdapter
from timbrel.layers.quantized_linear import QuantizedMatmul
from timbrel.layers.qwen2 import Qwen2
from timbrel.layers.transformer import BlockOps
from timbrel.ops.decode_batch import DecodeBatch
from timbrel.ops.kv_cache import AttentionMetadata
from timbrel.ops.sampler import SamplingParams


class Kernel(StrEnum):
    """A group of CUDA kernels that is validated and enabled as a unit."""

    GEMV = auto()
    ELEMENTWISE = auto()
    DECODE_ATTENTION = auto()
    SAMPLE = auto()
    MERGE = auto()
    QUANTIZED_GEMV = auto()  # includes `dequantize`


class Ops(BlockOps, QuantizedMatmul):
    """The block and quantized matmul operations, plus those of decoding and adapter merging."""

    enabled_kernels: frozenset[Kernel] = frozenset()

    def decode_attention(self, qkv: Tensor, layer_cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Write the new keys and values to `layer_cache`, and attend causally within each slot."""
        return metadata.attend(qkv, layer_cache)

    def prepare_lm_head(self, model: Qwen2, lm_head_weight: Tensor) -> None:
        """Rebuild any state derived from `lm_head_weight`. Called whenever its values change."""

    def compute_logits(self, model: Qwen2, hidden_states: Tensor, lm_head_weight: Tensor) -> Tensor:
        return model.compute_logits(hidden_states, lm_head_weight)

    def sample_and_advance(self, batch: DecodeBatch, logits: Tensor, sampling_params: SamplingParams) -> None:
        batch.sample_and_advance(logits, sampling_params)

    def merge_adapters(self, targets: Sequence[MergeTarget], adapters: Sequence[ScaledAdapter]) -> bool:
        """Set each target's active weight to its base weight plus the deltas. Returns False on overflow."""
        return merge_matrices(targets, adapters)
