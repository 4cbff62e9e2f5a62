"""Bit unpacking and group-wise scales, which the quantized formats share."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from timbrel.layers.quantized_tensor import QuantizedTensor, pack_int4

WORD_BITS = 32
E8M0_BIAS = 127


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def count_words(code_count: int, bits: int) -> int:
    """Return the number of 32-bit words that `code_count` packed codes occupy."""
    return ceil_div(code_count * bits, WORD_BITS)


def view_as_bytes(words: Tensor) -> Tensor:
    """Reinterpret the last axis of `words` as uint8."""
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def unpack_bits(words: Tensor, bits: int, code_count: int | None = None) -> Tensor:
    """Unpack each row, a little-endian stream of unsigned `bits`-bit codes, into its first `code_count` as uint8."""
    data = view_as_bytes(words)
    if 8 % bits == 0:
        mask = (1 << bits) - 1
        codes = torch.stack([(data >> shift) & mask for shift in range(0, 8, bits)], -1).flatten(-2)
        return codes[..., :code_count]
    bit_stream = np.unpackbits(data.numpy(), axis=-1, bitorder="little")
    used_bit_count = bit_stream.shape[-1] // bits * bits
    code_bits = bit_stream[..., :used_bit_count].reshape(*data.shape[:-1], -1, bits)
    return torch.from_numpy(np.packbits(code_bits, axis=-1, bitorder="little"))[..., :code_count, 0]


def decode_e8m0(exponents: Tensor) -> Tensor:
    """Convert biased 8-bit exponents to float32 powers of two."""
    return torch.exp2(exponents.view(torch.uint8).float() - E8M0_BIAS)


def build_affine_tensor(format_name: str, codes: Tensor, bits: int, scales: Tensor, offsets: Tensor) -> QuantizedTensor:
    """Build the matrix `codes * scales + offsets` from unsigned codes. Scales and offsets are [rows, groups].

    The codes are re-centered to signed values, so a symmetric format needs no offsets.
    """
    midpoint = 1 << (bits - 1)
    signed_codes = (codes - midpoint).view(torch.int8)
    if bits <= 4:
        signed_codes = pack_int4(signed_codes)
    scales = scales.float()
    offsets = offsets.float() + midpoint * scales
    return QuantizedTensor(format_name, signed_codes, scales, offsets if offsets.any() else None)


def build_grouped_tensor(
    format_name: str, codes: Tensor, bits: int, scales: Tensor, zero_points: Tensor, group_indices: Tensor
) -> QuantizedTensor:
    """Build the matrix `(codes - zero_points) * scales`, where `group_indices` gives the group of each column.

    Groups need not be consecutive: the columns are sorted by group, and the result records the permutation.
    """
    sorted_indices, column_order = group_indices.long().sort(stable=True)
    is_permuted = not torch.equal(sorted_indices, group_indices.long())
    if is_permuted:
        codes = codes[:, column_order]
    uniform_indices = get_uniform_group_indices(sorted_indices)
    scales = scales.float()[:, uniform_indices]
    matrix = build_affine_tensor(format_name, codes, bits, scales, -scales * zero_points[:, uniform_indices])
    return replace(matrix, permutation=column_order.argsort().int()) if is_permuted else matrix


def get_uniform_group_indices(group_indices: Tensor) -> Tensor:
    """Split sorted per-column `group_indices` into the largest equal-sized groups, and return the index of each."""
    uniform_size = math.gcd(*torch.bincount(group_indices).tolist())
    return group_indices[::uniform_size]
