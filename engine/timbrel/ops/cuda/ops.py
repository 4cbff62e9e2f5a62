"""The CUDA backend of `Ops`. Each method falls back to torch if its kernel is disabled or does not fit the shapes."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from timbrel.adapters.merge import MergeTarget
from timbrel.adapters.stack import ScaledAdapter
from timbrel.layers.basic import Linear
from timbrel.layers.quantized_linear import QuantizedLinear
from timbrel.layers.qwen2 import Qwen2
from timbrel.layers.transformer import SelfAttention
from timbrel.ops.base import Kernel, Ops
from timbrel.ops.cuda.descriptors import LayerDescriptorTable
from timbrel.ops.cuda.launcher import Launcher
from timbrel.ops.cuda.lora_merger import LoraMerger
from timbrel.ops.decode_batch import DecodeBatch
from timbrel.ops.kv_cache import AttentionMetadata
from timbrel.ops.sampler import SamplingParams

# These constants must match the kernel sources. common.cuh:
WARP_SIZE = 32
VECTOR_SIZE = 8  # 16-bit values per memory access
TILE_SIZE = 128
TILE_THREAD_COUNT = 256
# gemv.cu:
MAX_GEMV_TOKENS = 8
MAX_GEMV_WARPS = 20
PAIRED_INPUTS_PER_WARP = 128
PAIRED_OUTPUTS_PER_BLOCK = 16
RESIDUAL_INPUTS_PER_WARP = 256
RESIDUAL_OUTPUTS_PER_BLOCK = 8
LORA_A_BLOCK_COUNT = 32
# elementwise.cu:
MAX_NORM_SIZE = 8192
ROPE_THREAD_COUNT = 128
SWIGLU_THREAD_COUNT = 256
# decode_attention.cu:
MAX_HEAD_DIM = 64
ATTENTION_THREAD_COUNT = 512
# sample.cu:
MAX_LOGIT_COUNT = 20_480
MAX_TOP_K = 32
SAMPLE_THREAD_COUNT = 1024

type Epilogue = Literal["qkv_rope", "swiglu", "residual", "logits"]


class FusedOps(Ops):
    """`Ops` on fused kernels. Inputs must be contiguous with a batch size of 1, as the decoder's and solver's are."""

    def __init__(self, launch: Launcher, dtype: torch.dtype, enabled_kernels: frozenset[Kernel]) -> None:
        self.enabled_kernels = enabled_kernels
        self._launch = launch
        self._dtype = dtype
        self._descriptors = LayerDescriptorTable(MAX_GEMV_TOKENS)
        self._lora_merger = LoraMerger(launch)

    def rms_norm(self, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        hidden_size = x.shape[-1]
        if Kernel.ELEMENTWISE not in self.enabled_kernels or hidden_size % VECTOR_SIZE or hidden_size > MAX_NORM_SIZE:
            return super().rms_norm(x, norm_weight, eps)
        output = torch.empty_like(x, dtype=self._dtype)
        name = "rms_norm_float" if x.dtype == torch.float32 else "rms_norm_half"
        thread_count = _ceil_div(hidden_size, WARP_SIZE * VECTOR_SIZE) * WARP_SIZE
        self._launch(name, [x.numel() // hidden_size], thread_count, x, norm_weight, output, hidden_size, float(eps))
        return output

    def apply_rope_(self, qkv: Tensor, rotary_head_count: int, cos_sin: Tensor) -> None:
        _, token_count, total_head_count, head_dim = qkv.shape
        if Kernel.ELEMENTWISE not in self.enabled_kernels or head_dim % VECTOR_SIZE:
            super().apply_rope_(qkv, rotary_head_count, cos_sin)
            return
        grid = [token_count]
        self._launch("apply_rope", grid, ROPE_THREAD_COUNT, qkv, cos_sin, total_head_count, rotary_head_count, head_dim)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        _, token_count, gate_up_size = gate_up.shape
        if Kernel.ELEMENTWISE not in self.enabled_kernels or gate_up_size % (2 * VECTOR_SIZE):
            return super().swiglu(gate_up)
        intermediate_size = gate_up_size // 2
        output = gate_up.new_empty(1, token_count, intermediate_size)
        self._launch("swiglu", [token_count], SWIGLU_THREAD_COUNT, gate_up, output, intermediate_size)
        return output

    def norm_qkv_rope(
        self, x: Tensor, norm_weight: Tensor, eps: float, attention: SelfAttention, cos_sin: Tensor
    ) -> Tensor:
        qkv_proj = attention.qkv
        if not self._can_fuse_gemv(x, PAIRED_INPUTS_PER_WARP, qkv_proj):
            return super().norm_qkv_rope(x, norm_weight, eps, attention, cos_sin)
        head_dim = attention.head_dim
        rotary_head_count = attention.num_heads + attention.num_kv_heads
        qkv = x.new_empty(1, x.shape[1], len(qkv_proj.weight) // head_dim, head_dim)
        return self._launch_gemv(
            "qkv_rope", x, qkv_proj, qkv, qkv_proj.bias, norm_weight, eps, cos_sin, head_dim, rotary_head_count
        )

    def norm_swiglu(self, x: Tensor, norm_weight: Tensor, eps: float, gate_up: Linear) -> Tensor:
        if not self._can_fuse_gemv(x, PAIRED_INPUTS_PER_WARP, gate_up):
            return super().norm_swiglu(x, norm_weight, eps, gate_up)
        output = x.new_empty(1, x.shape[1], len(gate_up.weight) // 2)
        return self._launch_gemv("swiglu", x, gate_up, output, gate_up.bias, norm_weight, eps)

    def compute_logits(self, model: Qwen2, hidden_states: Tensor, lm_head_weight: Tensor) -> Tensor:
        if not self._can_fuse_gemv(hidden_states, PAIRED_INPUTS_PER_WARP):
            return super().compute_logits(model, hidden_states, lm_head_weight)
        logits = hidden_states.new_empty(len(hidden_states), len(lm_head_weight), dtype=torch.float32)
        eps = model.config.rms_norm_eps
        return self._launch_gemv(
            "logits", hidden_states, lm_head_weight, logits, norm_weight=model.norm.weight, eps=eps
        )

    def linear_residual(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        if residual.dtype == self._dtype and self._can_fuse_gemv(x, RESIDUAL_INPUTS_PER_WARP, linear):
            return self._launch_gemv("residual", x, linear, residual, linear.bias)
        if Kernel.ELEMENTWISE not in self.enabled_kernels or not linear.is_plain_matmul:
            return super().linear_residual(residual, x, linear)
        # cuBLAS adds the residual as it writes the result.
        output = residual[0]
        if output.dtype == self._dtype:
            output.addmm_(x[0], linear.weight.T)
        else:
            torch.addmm(output, x[0], linear.weight.T, out_dtype=torch.float32, out=output)
        return residual

    def prepare_layer(self, layer: QuantizedLinear) -> None:
        if Kernel.QUANTIZED_GEMV in self.enabled_kernels:
            self._descriptors.update(layer)

    def matmul(self, layer: QuantizedLinear, x: Tensor) -> Tensor:
        if Kernel.QUANTIZED_GEMV not in self.enabled_kernels:
            return super().matmul(layer, x)
        out_features, in_features = layer.weight.shape
        if self._fits_gemv(x, RESIDUAL_INPUTS_PER_WARP) and not x.requires_grad:
            return self._launch_gemv("residual", x.contiguous(), layer, x.new_zeros(len(x), out_features))
        weight = x.new_empty(out_features, in_features)
        max_shard_size = max(shard_weight.shape[0] for shard_weight in layer.shard_weights)
        grid = _ceil_div(in_features, TILE_SIZE), _ceil_div(max_shard_size, TILE_SIZE), len(layer.shard_weights)
        self._launch("dequantize", grid, TILE_THREAD_COUNT, self._descriptors[layer], weight)
        return x @ weight.T

    def decode_attention(self, qkv: Tensor, layer_cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        if Kernel.DECODE_ATTENTION not in self.enabled_kernels:
            return super().decode_attention(qkv, layer_cache, metadata)
        _, entry_head_count, head_dim = layer_cache.shape
        num_kv_heads = entry_head_count // 2
        num_heads = qkv.shape[2] - entry_head_count
        output = qkv.new_empty(1, qkv.shape[1], num_heads * head_dim)
        grid = num_heads, metadata.query_length, len(metadata.start_positions)
        self._launch(
            "decode_attention",
            grid,
            ATTENTION_THREAD_COUNT,
            qkv,
            layer_cache,
            metadata.start_positions,
            output,
            metadata.slot_length,
            num_kv_heads,
            head_dim,
        )
        return output

    def sample_and_advance(self, batch: DecodeBatch, logits: Tensor, sampling_params: SamplingParams) -> None:
        slot_count, logit_count = logits.shape
        top_k = min(sampling_params.top_k, logit_count)
        if Kernel.SAMPLE not in self.enabled_kernels or logit_count > MAX_LOGIT_COUNT or top_k > MAX_TOP_K:
            super().sample_and_advance(batch, logits, sampling_params)
            return
        capacity = batch.sampled_ids.shape[1]
        self._launch(
            "sample",
            [slot_count],
            SAMPLE_THREAD_COUNT,
            logits,
            batch.allowed_token_ids,
            batch.is_stop_token,
            batch.seen_mask,
            batch.uniforms,
            batch.sampled_ids,
            batch.input_ids,
            batch.positions,
            batch.end_positions,
            batch.min_stop_positions,
            logit_count,
            capacity,
            top_k,
            float(sampling_params.top_p),
            float(sampling_params.temperature),
            float(sampling_params.repetition_penalty),
        )

    def merge_adapters(self, targets: Sequence[MergeTarget], adapters: Sequence[ScaledAdapter]) -> bool:
        if Kernel.MERGE not in self.enabled_kernels:
            return super().merge_adapters(targets, adapters)
        non_lora_paths = {path for entry in adapters for path in entry.adapter.non_lora_paths}
        kernel_targets = []
        fallback_targets = []
        for target in targets:
            weight = target.active_weight
            if target.path in non_lora_paths or weight.dtype != self._dtype or weight.shape[1] % VECTOR_SIZE:
                fallback_targets.append(target)
            else:
                kernel_targets.append(target)
        if not super().merge_adapters(fallback_targets, adapters):
            return False
        return not kernel_targets or self._lora_merger.merge_adapters(kernel_targets, adapters)

    def _fits_gemv(self, x: Tensor, inputs_per_warp: int) -> bool:
        """Return whether the GEMV kernels support the shape and dtype of `x`."""
        *_, token_count, in_features = x.shape
        return (
            token_count <= MAX_GEMV_TOKENS
            and in_features % VECTOR_SIZE == 0
            and in_features <= MAX_GEMV_WARPS * inputs_per_warp
            and x.dtype == self._dtype
        )

    def _can_fuse_gemv(self, x: Tensor, inputs_per_warp: int, layer: Linear | None = None) -> bool:
        """Return whether an enabled GEMV kernel can multiply `x` by `layer`, or by a dense weight if that is None."""
        if not self._fits_gemv(x, inputs_per_warp):
            return False
        if isinstance(layer, QuantizedLinear):
            return Kernel.QUANTIZED_GEMV in self.enabled_kernels and not layer.quantizes_inputs
        return Kernel.GEMV in self.enabled_kernels

    def _launch_gemv(
        self,
        epilogue: Epilogue,
        x: Tensor,
        layer: Linear | Tensor,
        output: Tensor,
        bias: Tensor | None = None,
        norm_weight: Tensor | None = None,
        eps: float = 0,
        cos_sin: Tensor | None = None,
        head_dim: int = 0,
        rotary_head_count: int = 0,
    ) -> Tensor:
        """Multiply `x` by a layer or a dense weight, apply `epilogue`, and return `output`."""
        weight = layer if isinstance(layer, Tensor) else layer.weight
        out_features, in_features = weight.shape
        if epilogue == "residual":
            block_count = _ceil_div(out_features, RESIDUAL_OUTPUTS_PER_BLOCK)
            warp_count = _ceil_div(in_features, RESIDUAL_INPUTS_PER_WARP)
        else:
            block_count = _ceil_div(out_features, PAIRED_OUTPUTS_PER_BLOCK)
            warp_count = _ceil_div(in_features, PAIRED_INPUTS_PER_WARP)
        name = f"gemv_{epilogue}"
        if isinstance(layer, QuantizedLinear):
            name = f"quantized_{name}"
            block_count += LORA_A_BLOCK_COUNT
            weight = self._descriptors[layer]
        token_count = x.shape[-2]
        self._launch(
            name,
            [block_count],
            warp_count * WARP_SIZE,
            x,
            weight,
            norm_weight,
            bias,
            cos_sin,
            output,
            token_count,
            in_features,
            out_features,
            head_dim,
            rotary_head_count,
            float(eps),
        )
        return output


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
