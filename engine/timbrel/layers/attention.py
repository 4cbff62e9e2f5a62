"""Attention and rotary position embeddings (RoPE). Queries, keys and values are [batch, heads, time, head_dim]."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from timbrel.layers.torch_private import HEAD_DIM_ALIGNMENT, flash_attention

MAX_SCORES_PER_CHUNK = 1_200_000  # about as many attention scores as fit in the CPU cache


def bidirectional_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend from every query to every key, or to the keys for which `mask` is True."""
    if mask is None and _is_matmul_attention_faster(query):
        return _matmul_attention(query, key, value)
    if mask is None and has_flash_attention(query):
        return flash_attention(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, mask)


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Apply causal grouped-query attention. The queries are aligned with the last positions of the keys."""
    _, num_heads, query_length, _ = query.shape
    batch_size, num_kv_heads, key_length, _ = key.shape
    if query_length == 1 and num_heads == num_kv_heads:
        return bidirectional_attention(query, key, value)
    if query.requires_grad and query_length == key_length and _is_matmul_attention_faster(query):
        queries_per_kv = num_heads // num_kv_heads
        causal_bias = query.new_full((query_length, query_length), -torch.inf).triu(1).repeat(queries_per_kv, 1)
        grouped_query = query.reshape(batch_size, num_kv_heads, queries_per_kv * query_length, -1)
        return _matmul_attention(grouped_query, key, value, causal_bias).view(query.shape)
    mask = None
    if query_length != key_length:
        mask = torch.ones(query_length, key_length, dtype=torch.bool, device=query.device)
        mask = mask.tril(key_length - query_length)
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)


def has_flash_attention(x: Tensor) -> bool:
    """Return whether FlashAttention supports the device, dtype and head_dim of `x`. torch for Windows lacks it."""
    if not (x.is_cuda and x.itemsize == 2 and x.shape[-1] % HEAD_DIM_ALIGNMENT == 0):
        return False
    return _gpu_has_flash_attention()


def merge_heads(attn_output: Tensor) -> Tensor:
    """Reshape [batch, heads, time, head_dim] to [batch, time, hidden_size]."""
    return attn_output.transpose(1, 2).flatten(2)


def compute_rope(positions: Tensor, head_dim: int, theta: float, dtype: torch.dtype) -> Tensor:
    """Return `cos_sin`, [time, 2, head_dim]: the cosines and the signed sines for `apply_rope_`."""
    inverse_frequencies = 1 / theta ** (torch.arange(0, head_dim, 2, device=positions.device).float() / head_dim)
    angles = positions.float()[:, None] * inverse_frequencies
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([cos, cos, -sin, sin], dim=1).view(-1, 2, head_dim).to(dtype)


def apply_rope_(x: Tensor, cos_sin: Tensor) -> None:
    """Rotate each channel pair (i, i + head_dim / 2) of `x`, [batch, time, heads, head_dim], in place."""
    cos, sin = cos_sin.chunk(2, dim=1)
    swapped_halves = x.roll(x.shape[-1] // 2, -1)
    x.mul_(cos).addcmul_(swapped_halves, sin)


@cache
def _gpu_has_flash_attention() -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability() >= (8, 0)


@cache
def _cpu_has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _is_matmul_attention_faster(query: Tensor) -> bool:
    """Return True for bfloat16 on a CPU without AMX, where matmuls gain from bfloat16 but torch's SDPA does not."""
    return query.is_cpu and query.dtype == torch.bfloat16 and not _cpu_has_amx()


def _matmul_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute attention with explicit matmuls, on as many heads at a time as keep the scores in the CPU cache."""
    heads_per_chunk = max(1, MAX_SCORES_PER_CHUNK // (query.shape[2] * key.shape[2]))
    scaled_query = query * query.shape[3] ** -0.5
    chunks = (torch.split(x.contiguous().flatten(0, 1), heads_per_chunk) for x in (scaled_query, key, value))
    outputs = []
    for query_chunk, key_chunk, value_chunk in zip(*chunks, strict=True):
        scores = query_chunk @ key_chunk.mT
        if bias is not None:
            scores.add_(bias)
        outputs.append(scores.softmax(-1) @ value_chunk)
    return torch.cat(outputs).view(query.shape)
