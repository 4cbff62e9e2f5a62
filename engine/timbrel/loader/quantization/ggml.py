"""Decoders for the block-quantized tensor types of ggml. Byte offsets follow the structs in ggml-common.h."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from timbrel.layers.quantized_tensor import E2M1, QuantizedTensor, pack_int4
from timbrel.loader.quantization.packing import build_affine_tensor, decode_e8m0, unpack_bits

# Unsigned codes [blocks, elements], then scales and offsets [blocks, groups]. A symmetric type has no offsets.
type UnpackedBlocks = tuple[Tensor, Tensor, Tensor | None]

IQ4_LOOKUP_TABLE = torch.tensor([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]).float()


@dataclass(frozen=True)
class BlockType:
    """The layout of one block of a ggml type."""

    element_count: int
    byte_count: int
    bits: int
    unpack_blocks: Callable[[Tensor], UnpackedBlocks]  # takes uint8 [blocks, byte_count]
    lookup_table: Tensor | None = None

    def decode_matrix(self, format_name: str, data: Tensor, row_count: int) -> QuantizedTensor:
        """Convert a tensor's raw bytes to Timbrel's quantized layout."""
        codes, scales, offsets = self.unpack_blocks(data.view(-1, self.byte_count))
        codes = codes.reshape(row_count, -1)
        scales = scales.reshape(row_count, -1)
        if self.lookup_table is not None:
            return QuantizedTensor(format_name, pack_int4(codes), scales, lookup_table=self.lookup_table)
        midpoint = 1 << (self.bits - 1)
        offsets = scales * -midpoint if offsets is None else offsets.reshape(row_count, -1)
        return build_affine_tensor(format_name, codes, self.bits, scales, offsets)


def _read_float16(blocks: Tensor, offset: int) -> Tensor:
    """Return the float16 at byte `offset` of each block, as float32 [blocks, 1]."""
    return blocks[:, offset : offset + 2].flatten().clone().view(torch.float16).float()[:, None]


def _unpack_planes(data: Tensor, bits: int, run_length: int) -> Tensor:
    """Unpack bit planes: `run_length` bytes hold that many codes in their lowest bits, the next codes above them."""
    runs = data.reshape(len(data), -1, run_length)
    mask = (1 << bits) - 1
    return torch.stack([(runs >> shift) & mask for shift in range(0, 8, bits)], dim=2).flatten(1)


def _unpack_5bit_codes(data: Tensor) -> Tensor:
    low_bits = _unpack_planes(data[:, 4:], bits=4, run_length=16)
    high_bits = unpack_bits(data[:, :4], bits=1)
    return low_bits | (high_bits << 4)


def _unpack_k_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales and offsets of Q4_K or Q5_K, which pack eight 6-bit values of each into 12 bytes."""
    scale_bytes, min_bytes, shared_bytes = blocks[:, 4:16].chunk(3, dim=1)
    group_scales = torch.cat([scale_bytes & 63, (shared_bytes & 15) | (scale_bytes >> 6 << 4)], dim=1)
    group_mins = torch.cat([min_bytes & 63, (shared_bytes >> 4) | (min_bytes >> 6 << 4)], dim=1)
    return _read_float16(blocks, 0) * group_scales, -_read_float16(blocks, 2) * group_mins


def _unpack_q4_0(blocks: Tensor) -> UnpackedBlocks:
    return _unpack_planes(blocks[:, 2:], bits=4, run_length=16), _read_float16(blocks, 0), None


def _unpack_q4_1(blocks: Tensor) -> UnpackedBlocks:
    return _unpack_planes(blocks[:, 4:], bits=4, run_length=16), _read_float16(blocks, 0), _read_float16(blocks, 2)


def _unpack_q5_0(blocks: Tensor) -> UnpackedBlocks:
    return _unpack_5bit_codes(blocks[:, 2:]), _read_float16(blocks, 0), None


def _unpack_q5_1(blocks: Tensor) -> UnpackedBlocks:
    return _unpack_5bit_codes(blocks[:, 4:]), _read_float16(blocks, 0), _read_float16(blocks, 2)


def _unpack_q8_0(blocks: Tensor) -> UnpackedBlocks:
    return blocks[:, 2:] ^ 128, _read_float16(blocks, 0), None


def _unpack_q2_k(blocks: Tensor) -> UnpackedBlocks:
    codes = _unpack_planes(blocks[:, 16:80], bits=2, run_length=32)
    group_scales = blocks[:, :16] & 15
    group_mins = blocks[:, :16] >> 4
    return codes, _read_float16(blocks, 80) * group_scales, -_read_float16(blocks, 82) * group_mins


def _unpack_q3_k(blocks: Tensor) -> UnpackedBlocks:
    low_bits = _unpack_planes(blocks[:, 32:96], bits=2, run_length=32)
    high_bits = _unpack_planes(blocks[:, :32], bits=1, run_length=32)
    scale_low_bits = _unpack_planes(blocks[:, 96:104], bits=4, run_length=8)
    scale_high_bits = _unpack_planes(blocks[:, 104:108], bits=2, run_length=4)
    group_scales = (scale_low_bits | (scale_high_bits << 4)).float() - 32
    return low_bits | (high_bits << 2), _read_float16(blocks, 108) * group_scales, None


def _unpack_q4_k(blocks: Tensor) -> UnpackedBlocks:
    scales, offsets = _unpack_k_scales(blocks)
    return _unpack_planes(blocks[:, 16:], bits=4, run_length=32), scales, offsets


def _unpack_q5_k(blocks: Tensor) -> UnpackedBlocks:
    low_bits = _unpack_planes(blocks[:, 48:], bits=4, run_length=32)
    high_bits = _unpack_planes(blocks[:, 16:48], bits=1, run_length=32)
    scales, offsets = _unpack_k_scales(blocks)
    return low_bits | (high_bits << 4), scales, offsets


def _unpack_q6_k(blocks: Tensor) -> UnpackedBlocks:
    low_bits = _unpack_planes(blocks[:, :128], bits=4, run_length=64)
    high_bits = _unpack_planes(blocks[:, 128:192], bits=2, run_length=32)
    group_scales = blocks[:, 192:208].view(torch.int8)
    return low_bits | (high_bits << 4), _read_float16(blocks, 208) * group_scales, None


def _unpack_mxfp4(blocks: Tensor) -> UnpackedBlocks:
    return _unpack_planes(blocks[:, 1:], bits=4, run_length=16), decode_e8m0(blocks[:, :1]), None


BLOCK_TYPES = {
    "Q4_0": BlockType(32, 18, 4, _unpack_q4_0),
    "Q4_1": BlockType(32, 20, 4, _unpack_q4_1),
    "Q5_0": BlockType(32, 22, 5, _unpack_q5_0),
    "Q5_1": BlockType(32, 24, 5, _unpack_q5_1),
    "Q8_0": BlockType(32, 34, 8, _unpack_q8_0),
    "Q2_K": BlockType(256, 84, 2, _unpack_q2_k),
    "Q3_K": BlockType(256, 110, 3, _unpack_q3_k),
    "Q4_K": BlockType(256, 144, 4, _unpack_q4_k),
    "Q5_K": BlockType(256, 176, 5, _unpack_q5_k),
    "Q6_K": BlockType(256, 210, 6, _unpack_q6_k),
    "IQ4_NL": BlockType(32, 18, 4, _unpack_q4_0, IQ4_LOOKUP_TABLE),
    "MXFP4": BlockType(32, 17, 4, _unpack_mxfp4, E2M1),
}
