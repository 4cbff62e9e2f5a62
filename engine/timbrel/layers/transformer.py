"""The pre-norm transformer block of the language model and the flow model.

`qkv` is the queries, keys and values concatenated along the head dimension:
[batch, time, num_heads + 2 * num_kv_heads, head_dim].
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from timbrel.layers.attention import apply_rope_
from timbrel.layers.basic import Linear

# Maps `qkv` to the attention output, [batch, time, hidden_size].
type AttentionFunction = Callable[[Tensor], Tensor]


def rms_norm(x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm. `norm_weight` is [hidden_size], or [batch, 1, hidden_size] for a weight per batch item."""
    if norm_weight.ndim == 1:
        return F.rms_norm(x, norm_weight.shape, norm_weight, eps)
    return F.rms_norm(x, x.shape[-1:], None, eps) * norm_weight


class SelfAttention(nn.Module):
    """The weights of grouped-query self-attention, with the query, key and value projections fused."""

    def __init__(self, hidden_size: int, num_heads: int, num_kv_heads: int, bias: bool) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_dim = hidden_size // num_heads
        kv_size = num_kv_heads * self.head_dim
        self.qkv = Linear(hidden_size, {"q_proj": hidden_size, "k_proj": kv_size, "v_proj": kv_size}, bias)
        self.o_proj = Linear(hidden_size, hidden_size, bias=False)

    def split_qkv(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Split `qkv` into queries, keys and values, each [batch, heads, time, head_dim]."""
        return qkv.transpose(1, 2).split_with_sizes([self.num_heads, self.num_kv_heads, self.num_kv_heads], dim=1)


class GatedMlp(nn.Module):
    """The weights of a SwiGLU MLP, with the gate and up projections fused."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_up = Linear(hidden_size, {"gate_proj": intermediate_size, "up_proj": intermediate_size}, bias=False)
        self.down_proj = Linear(intermediate_size, hidden_size, bias=False)


class BlockOps:
    """The operations of a block in plain torch. Each method is a unit that a subclass can replace with one kernel."""

    def rms_norm(self, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, norm_weight, eps)

    def apply_rope_(self, qkv: Tensor, rotary_head_count: int, cos_sin: Tensor) -> None:
        """Apply RoPE in place to the first `rotary_head_count` heads, which are the queries and keys."""
        apply_rope_(qkv[:, :, :rotary_head_count], cos_sin)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """Return silu(gate) * up, for the two halves of the last dimension."""
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def norm_qkv_rope(
        self, x: Tensor, norm_weight: Tensor, eps: float, attention: SelfAttention, cos_sin: Tensor
    ) -> Tensor:
        """Apply RMSNorm, the QKV projection and RoPE, and return `qkv`."""
        qkv: Tensor = attention.qkv(self.rms_norm(x, norm_weight, eps)).view(*x.shape[:2], -1, attention.head_dim)
        self.apply_rope_(qkv, attention.num_heads + attention.num_kv_heads, cos_sin)
        return qkv

    def norm_swiglu(self, x: Tensor, norm_weight: Tensor, eps: float, gate_up: Linear) -> Tensor:
        """Apply RMSNorm, the gate and up projections, and SwiGLU."""
        return self.swiglu(gate_up(self.rms_norm(x, norm_weight, eps)))

    def linear_residual(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        """Return `residual + linear(x)`. An override may write the result into `residual`."""
        output: Tensor = residual + linear(x)
        return output


REFERENCE_OPS = BlockOps()


class TransformerBlock[Norm: nn.Module](nn.Module):
    """Self-attention and an MLP. The caller passes the norm weights, which a flow model computes from the timestep."""

    def __init__(self, attention: SelfAttention, mlp: GatedMlp, norms: tuple[Norm, Norm], eps: float) -> None:
        super().__init__()
        self.self_attn = attention
        self.mlp = mlp
        self.eps = eps
        self.input_layernorm, self.post_attention_layernorm = norms

    def forward(
        self,
        x: Tensor,
        attention_norm_weight: Tensor,
        mlp_norm_weight: Tensor,
        cos_sin: Tensor,
        attend: AttentionFunction,
        ops: BlockOps = REFERENCE_OPS,
        output_indices: Tensor | None = None,
    ) -> Tensor:
        """Transform `x`, [batch, time, hidden_size].

        With `output_indices`, only those positions are returned, and the others serve only as keys and values.
        """
        attention = self.self_attn
        mlp = self.mlp
        attn_output = attend(ops.norm_qkv_rope(x, attention_norm_weight, self.eps, attention, cos_sin))
        if output_indices is not None:
            x = x.index_select(1, output_indices)
            attn_output = attn_output.index_select(1, output_indices)
        x = ops.linear_residual(x, attn_output, attention.o_proj)
        activations = ops.norm_swiglu(x, mlp_norm_weight, self.eps, mlp.gate_up)
        return ops.linear_residual(x, activations, mlp.down_proj)
