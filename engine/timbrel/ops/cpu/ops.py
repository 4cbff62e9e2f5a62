"""The CPU backend of `Ops`, which minimizes torch calls and passes over memory. It cannot be captured in a graph.

For one token of a small model, dispatch overhead exceeds the arithmetic, so that case uses preallocated views.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from timbrel.layers.basic import Linear
from timbrel.layers.quantized_linear import QuantizedLinear, find_quantized_layers
from timbrel.layers.quantized_tensor import quantize_int16
from timbrel.layers.qwen2 import Qwen2
from timbrel.layers.torch_private import has_onednn_bfloat16, linear_swiglu
from timbrel.layers.transformer import SelfAttention
from timbrel.ops.base import Ops
from timbrel.ops.kv_cache import AttentionMetadata


class DecodeQkvBuffer:
    """The `qkv` of a single token, with every view that a decode step needs."""

    def __init__(self, attention: SelfAttention) -> None:
        num_heads = attention.num_heads
        num_kv_heads = attention.num_kv_heads
        head_dim = attention.head_dim
        self.qkv = torch.zeros(1, 1, num_heads + 2 * num_kv_heads, head_dim, dtype=attention.qkv.weight.dtype)
        self.flat = self.qkv.view(-1)
        self.cache_entry = self.qkv[0, 0, num_heads:]
        self.queries = self.qkv[0, 0, :num_heads].view(1, num_kv_heads, -1, head_dim)
        self._rotary_head_count = num_heads + num_kv_heads
        self._rotary_channels = self.flat[: self._rotary_head_count * head_dim]
        channel_indices = torch.arange(len(self._rotary_channels))
        self._swapped_indices = channel_indices.view(-1, head_dim).roll(head_dim // 2, 1).flatten()
        self._cos_sin: Tensor | None = None

    def apply_rope_(self, cos_sin: Tensor) -> None:
        if cos_sin is not self._cos_sin:  # all layers of a step pass the same tensor
            self._cos_sin = cos_sin
            self._cos, self._sin = cos_sin[0].repeat(1, self._rotary_head_count)
        swapped_halves = self._rotary_channels.index_select(0, self._swapped_indices)
        self._rotary_channels.mul_(self._cos).addcmul_(swapped_halves, self._sin)


class CpuOps(Ops):
    """`Ops` for a batch size of 1. Results may alias its buffers or be written into the residual."""

    def __init__(self) -> None:
        self._zeros = {dtype: torch.zeros((), dtype=dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)}
        self._qkv_buffer: DecodeQkvBuffer | None = None
        self._quantized_lm_head: QuantizedLinear | None = None
        self._has_onednn_bfloat16 = has_onednn_bfloat16()

    def rms_norm(self, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        hidden_size = x.shape[-1]
        if x.numel() == hidden_size:
            l2_norm = torch.linalg.vector_norm(x, dtype=torch.float32).item()
            inverse_rms = (l2_norm * l2_norm / hidden_size + eps) ** -0.5
            return torch.addcmul(self._zeros[x.dtype], x, norm_weight, value=inverse_rms)
        if x.dtype != torch.float32:
            return super().rms_norm(x, norm_weight, eps)
        mean_squares: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(hidden_size)
        return (x * mean_squares.add_(eps).rsqrt_()).mul_(norm_weight)

    def norm_qkv_rope(
        self, x: Tensor, norm_weight: Tensor, eps: float, attention: SelfAttention, cos_sin: Tensor
    ) -> Tensor:
        qkv_proj = attention.qkv
        bias = qkv_proj.bias
        if x.shape[1] > 1 or bias is None:  # the buffer is sized for the language model, the only one with a bias
            return super().norm_qkv_rope(x, norm_weight, eps, attention, cos_sin)
        if self._qkv_buffer is None:
            self._qkv_buffer = DecodeQkvBuffer(attention)
        buffer = self._qkv_buffer
        normalized = self.rms_norm(x.view(-1), norm_weight, eps)
        if qkv_proj.is_dense:
            torch.addmv(bias, qkv_proj.weight, normalized, out=buffer.flat)
        else:
            buffer.flat.copy_(qkv_proj.forward(normalized))
        buffer.apply_rope_(cos_sin)
        return buffer.qkv

    def decode_attention(self, qkv: Tensor, layer_cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        buffer = self._qkv_buffer
        if buffer is None or qkv is not buffer.qkv or not metadata.is_key_length_exact:
            return super().decode_attention(qkv, layer_cache, metadata)
        layer_cache[metadata.key_length - 1] = buffer.cache_entry
        keys, values = metadata.get_keys_and_values(layer_cache)
        return F.scaled_dot_product_attention(buffer.queries, keys, values).reshape(1, 1, -1)

    def prepare_lm_head(self, model: Qwen2, lm_head_weight: Tensor) -> None:
        """Convert the LM head of a quantized model to int16. torch's matmul would take a sixth of each decode step."""
        if quantized_layers := find_quantized_layers(model):
            out_features, in_features = lm_head_weight.shape
            self._quantized_lm_head = QuantizedLinear(
                Linear(in_features, out_features, bias=False), [quantize_int16(lm_head_weight)], lm_head_weight.dtype
            )
            self._quantized_lm_head.set_backend(quantized_layers[0].backend)

    def compute_logits(self, model: Qwen2, hidden_states: Tensor, lm_head_weight: Tensor) -> Tensor:
        if self._quantized_lm_head is None:
            return super().compute_logits(model, hidden_states, lm_head_weight)
        normalized = self.rms_norm(hidden_states, model.norm.weight, model.config.rms_norm_eps)
        return self._quantized_lm_head.forward(normalized).float()

    def norm_swiglu(self, x: Tensor, norm_weight: Tensor, eps: float, gate_up: Linear) -> Tensor:
        if not gate_up.is_plain_matmul:
            return super().norm_swiglu(x, norm_weight, eps, gate_up)
        weight = gate_up.weight
        if x.shape[1] == 1 and x.dtype == weight.dtype:
            return self.swiglu(weight.mv(self.rms_norm(x.view(-1), norm_weight, eps))).view(1, 1, -1)
        if not (weight.dtype == torch.bfloat16 and self._has_onednn_bfloat16):
            return super().norm_swiglu(x, norm_weight, eps, gate_up)
        gate_weight, up_weight = weight.chunk(2)
        return linear_swiglu(self.rms_norm(x, norm_weight, eps).to(weight.dtype), gate_weight, up_weight)

    def linear_residual(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        weight = linear.weight
        if residual.dtype != weight.dtype or not linear.is_plain_matmul:
            return residual.add_(linear(x))
        if residual.shape[1] > 1:
            residual[0].addmm_(x[0], weight.T)
        else:
            residual.view(-1).addmv_(weight, x.view(-1))
        return residual
