"""Bidirectional attention over variable-length sequences that are concatenated along time."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from timbrel.layers.attention import bidirectional_attention, has_flash_attention
from timbrel.layers.torch_private import varlen_efficient_attention, varlen_flash_attention


class VarlenAttention:
    """Restricts attention to each sequence.

    On CUDA the lengths are read from `cu_seqlens` on the device, so one graph serves all lengths with the same sum.
    """

    def __init__(self, sequence_count: int, max_seqlen: int, device: torch.device) -> None:
        self.cu_seqlens = torch.zeros(sequence_count + 1, dtype=torch.int32, device=device)
        self._max_seqlen = max_seqlen
        self._nonzero_lengths: list[int] = []

    def set_lengths(self, lengths: Sequence[int]) -> None:
        self._nonzero_lengths = [length for length in lengths if length]
        self.cu_seqlens.copy_(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))

    def attend(self, qkv: Tensor) -> Tensor:
        """Map `qkv`, [1, tokens, 3 * num_heads, head_dim], to [1, tokens, hidden_size]."""
        if has_flash_attention(qkv):
            attn_output = varlen_flash_attention(qkv, self.cu_seqlens, self._max_seqlen)
        elif qkv.is_cuda:
            attn_output = varlen_efficient_attention(qkv, self.cu_seqlens, self._max_seqlen)
        else:
            outputs = []
            for sequence in qkv.transpose(1, 2).split_with_sizes(self._nonzero_lengths, dim=2):
                query, key, value = sequence.chunk(3, dim=1)
                outputs.append(bidirectional_attention(query, key, value).transpose(1, 2))
            attn_output = torch.cat(outputs, dim=1)
        return attn_output.reshape(1, qkv.shape[1], -1)
