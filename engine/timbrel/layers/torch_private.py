"""Every call into torch that is outside its public Python API.

A private operator can disappear in any torch release, so each has a fallback that uses only the public API. The choice
is made once, at import or on first use, and never per call.
"""

import ctypes
import logging
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)

TORCH_CPU_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
HEAD_DIM_ALIGNMENT = 8  # required by the fused CUDA attention kernels

# Arguments: begin, end, grain size, callback address, context address.
type ParallelFor = Callable[[int, int, int, int, int], object]

_ParallelForCallback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

_flash_sdpa: Any = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention", None)
_flash_forward: Any = getattr(torch.ops.aten, "_flash_attention_forward", None)
_efficient_forward: Any = getattr(torch.ops.aten, "_efficient_attention_forward", None)
_linear_pointwise: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
_is_mkldnn_bf16_supported: Any = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None)


def _flash_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Run FlashAttention on [batch, heads, time, head_dim]. The public call may select cuDNN, which starts slowly."""
    attn_output: Tensor = _flash_sdpa(query, key, value)[0]
    return attn_output


# The three varlen functions map `qkv`, [1, tokens, 3 * heads, head_dim], to a tensor that can be reshaped to
# [1, tokens, hidden_size]. They read `cu_seqlens` on the device, so a CUDA graph can capture them. torch's public
# `varlen_attn` wraps only FlashAttention, and imports the compiler stack when it is called.
def _varlen_flash_attention(qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    query, key, value = qkv[0].chunk(3, dim=1)
    # The last three arguments are dropout_p, is_causal and return_debug_mask.
    outputs = _flash_forward(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, 0, False, False)
    attn_output: Tensor = outputs[0]
    return attn_output


def _varlen_efficient_attention(qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    head_dim = qkv.shape[3]
    if padding := -head_dim % HEAD_DIM_ALIGNMENT:
        qkv = F.pad(qkv, (0, padding))
    query, key, value = qkv.chunk(3, dim=2)
    # `None` is the bias, and the two zeros are dropout_p and custom_mask_type.
    outputs = _efficient_forward(
        query, key, value, None, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, 0, 0, scale=head_dim**-0.5
    )
    attn_output: Tensor = outputs[0][..., :head_dim]
    return attn_output


def varlen_masked_attention(qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    """Run variable-length attention through the public API, with a block-diagonal mask."""
    sequence_ids = torch.bucketize(torch.arange(qkv.shape[1], device=qkv.device), cu_seqlens, right=True)
    query, key, value = qkv.transpose(1, 2).chunk(3, dim=1)
    return F.scaled_dot_product_attention(query, key, value, sequence_ids[:, None] == sequence_ids).transpose(1, 2)


def has_onednn_bfloat16() -> bool:
    """Return whether oneDNN has bfloat16 kernels for this CPU, or False if torch cannot be queried for that."""
    is_available = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return bool(is_available and _is_mkldnn_bf16_supported and _is_mkldnn_bf16_supported())


def _onednn_linear_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    """Compute SwiGLU with oneDNN, which applies the activation to each matmul tile while it is still in the cache."""
    gate = _linear_pointwise(x, gate_weight, None, "swish", [], "")
    output: Tensor = _linear_pointwise(x, gate, up_weight, None, "mul")
    return output


def _unfused_linear_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate_weight)).mul_(F.linear(x, up_weight))


def _copy_sequentially_(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


@cache
def load_parallel_for() -> ParallelFor:
    """Return `torch_parallel_for` of torch's C ABI, which runs a native callback on torch's intra-op thread pool."""
    try:
        parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / TORCH_CPU_LIBRARY)).torch_parallel_for
    except (OSError, AttributeError) as error:
        log.warning("Quantized layers will run on one thread, because torch_parallel_for is unavailable: %s", error)
        return _serial_for
    parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]
    return parallel_for


def _serial_for(begin: int, end: int, grain_size: int, callback_address: int, context_address: int) -> None:
    _ParallelForCallback(callback_address)(begin, end, context_address)


flash_attention = _flash_attention if _flash_sdpa else F.scaled_dot_product_attention
varlen_flash_attention = _varlen_flash_attention if _flash_forward else varlen_masked_attention
varlen_efficient_attention = _varlen_efficient_attention if _efficient_forward else varlen_masked_attention
linear_swiglu = _onednn_linear_swiglu if _linear_pointwise else _unfused_linear_swiglu
foreach_copy_: Callable[[list[Tensor], list[Tensor]], object] = getattr(torch, "_foreach_copy_", _copy_sequentially_)
