"""The quantized formats of safetensors checkpoints: how each is detected, and how its tensors are read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from timbrel.layers.quantized_tensor import E2M1, QuantizedTensor
from timbrel.loader.checkpoint import DENSE_DTYPES
from timbrel.loader.quantization.config import MAX_GROUP_SIZE
from timbrel.loader.quantization.packing import (
    build_affine_tensor,
    build_grouped_tensor,
    ceil_div,
    count_words,
    decode_e8m0,
    get_uniform_group_indices,
    unpack_bits,
    view_as_bytes,
)
from timbrel.loader.quantization.stored_layer import WORD_DTYPES, StoredLayer
from timbrel.utils.files import parse_json
from timbrel.utils.validation import parse_record

MX_GROUP_SIZE = 32
NVFP4_GROUP_SIZE = 16
E8M0_DTYPES = ("U8", "F8_E8M0")
SCALED_8BIT_DTYPES = ("I8", "F8_E4M3")
AWQ_NIBBLE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibbles of a word that hold eight consecutive outputs
BNB_STATE_SUFFIXES = (".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4")
BNB_TABLE_SUFFIXES = (".weight.absmax", ".weight.quant_map", ".weight.nested_absmax", ".weight.nested_quant_map")
SCALE_SUFFIXES = (".weight_scale", ".weight_scale_inv")  # under either name, the codes are multiplied by it
QPARAM_SUFFIXES = (*SCALE_SUFFIXES, ".weight_zero_point", ".weight_g_idx")
NVFP4_GLOBAL_SCALE_SUFFIXES = (".weight_scale_2", ".weight_global_scale", ".input_global_scale")

BlockSize = Annotated[int, Field(strict=True, gt=0, le=MAX_GROUP_SIZE)]


@dataclass(frozen=True)
class QuantFormat:
    """The reader of a format, and the suffixes of all tensors that it recognizes."""

    read: Callable[[StoredLayer], QuantizedTensor]
    suffixes: tuple[str, ...]
    rescales_channels: bool = False  # whether the method moves per-channel scales between adjacent layers


@dataclass(frozen=True)
class _BitsAndBytesState:
    """The JSON that bitsandbytes stores in a layer's `quant_state` tensor."""

    shape: list[Annotated[int, Field(strict=True)]]
    blocksize: BlockSize
    nested_blocksize: BlockSize | None = None  # set if the absmax values are themselves quantized
    nested_offset: Annotated[float, Field(strict=True)] = 0.0


def detect_format(layer: StoredLayer) -> QuantFormat | None:
    """Identify the layer's format from its tensor names and dtypes. Returns None if it is dense or unknown."""
    weight_dtype = layer.get_dtype(".weight")
    if any(map(layer.has_tensor, BNB_STATE_SUFFIXES)):
        return QuantFormat(_read_bitsandbytes, (".weight", *BNB_STATE_SUFFIXES, *BNB_TABLE_SUFFIXES))
    if layer.has_tensor(".qweight"):
        is_awq = layer.get_shape(".qweight")[:1] == (layer.in_features,)
        suffixes = (".qweight", ".qzeros", ".scales", ".g_idx")
        return QuantFormat(_read_awq if is_awq else _read_gptq, suffixes, rescales_channels=is_awq)
    if weight_dtype in WORD_DTYPES and layer.has_tensor(".scales"):
        return QuantFormat(_read_mlx, (".weight", ".scales", ".biases"))
    if layer.get_dtype(".weight_packed") in WORD_DTYPES:
        return QuantFormat(_read_pack_quantized, (".weight_packed", ".weight_shape", *QPARAM_SUFFIXES))
    if layer.has_tensor(".weight_packed") or (weight_dtype == "U8" and layer.has_tensor(".weight_scale")):
        return QuantFormat(_read_fp4, (_get_fp4_suffix(layer), ".weight_scale", *NVFP4_GLOBAL_SCALE_SUFFIXES))
    if weight_dtype in SCALED_8BIT_DTYPES and any(map(layer.has_tensor, SCALE_SUFFIXES)):
        return QuantFormat(_read_8bit, (".weight", *QPARAM_SUFFIXES))
    if layer.has_tensor("_blocks"):
        return QuantFormat(_read_gpt_oss, ("_blocks", "_scales"))
    return None


def _read_mlx(layer: StoredLayer) -> QuantizedTensor:
    """Read MLX's affine, MXFP8, NVFP4 or MXFP4 mode."""
    words = layer.read_tensor(".weight")
    bits = layer.infer_bit_width(".weight", packed_axis=1)
    if layer.get_dtype(".scales") != "U8":
        scales = _read_group_scales(layer)
        offsets = layer.read_tensor(".biases", DENSE_DTYPES, scales.shape)
        if layer.in_features % scales.shape[1]:
            raise layer.create_shape_error(".scales")
        codes = unpack_bits(words, bits, layer.in_features)
        return build_affine_tensor(f"affine int{bits}", codes, bits, scales, offsets)
    codes = view_as_bytes(words)
    if bits == 8 and layer.in_features % MX_GROUP_SIZE == 0:
        return QuantizedTensor("MXFP8", codes.view(torch.float8_e4m3fn), _read_mx_scales(layer, ".scales"))
    if bits != 4 or layer.in_features % NVFP4_GROUP_SIZE:
        raise layer.create_shape_error(".weight")
    if layer.get_shape(".scales") == (layer.out_features, layer.in_features // NVFP4_GROUP_SIZE):
        scales = layer.read_tensor(".scales").view(torch.float8_e4m3fn).float()
        return QuantizedTensor("NVFP4", codes, scales, lookup_table=E2M1)
    return QuantizedTensor("MXFP4", codes, _read_mx_scales(layer, ".scales"), lookup_table=E2M1)


def _read_fp4(layer: StoredLayer) -> QuantizedTensor:
    """Read the MXFP4 or NVFP4 of compressed-tensors or ModelOpt."""
    codes_suffix = _get_fp4_suffix(layer)
    codes = layer.read_tensor(codes_suffix, ("U8",), (layer.out_features, layer.in_features // 2))
    if layer.get_dtype(".weight_scale") in E8M0_DTYPES:
        return QuantizedTensor("MXFP4", codes, _read_mx_scales(layer, ".weight_scale"), lookup_table=E2M1)
    if layer.in_features % NVFP4_GROUP_SIZE:
        raise layer.create_shape_error(codes_suffix)
    scales_shape = (layer.out_features, layer.in_features // NVFP4_GROUP_SIZE)
    scales = layer.read_tensor(".weight_scale", ("F8_E4M3",), scales_shape).float()
    input_scale = None
    if layer.has_tensor(".weight_scale_2"):  # ModelOpt stores the reciprocals of compressed-tensors' global scales
        scales *= layer.read_positive_scalar(".weight_scale_2")
        if layer.has_tensor(".input_scale"):
            input_scale = 1 / layer.read_positive_scalar(".input_scale")
    else:
        scales /= layer.read_positive_scalar(".weight_global_scale")
        if layer.has_tensor(".input_global_scale"):
            input_scale = layer.read_positive_scalar(".input_global_scale")
    if layer.config.variant.startswith("w4a8"):  # its input scale is for FP8 activations
        input_scale = None
    return QuantizedTensor("NVFP4", codes, scales, lookup_table=E2M1, input_scale=input_scale)


def _read_gpt_oss(layer: StoredLayer) -> QuantizedTensor:
    blocks_shape = (layer.out_features, layer.in_features // MX_GROUP_SIZE, MX_GROUP_SIZE // 2)
    codes = layer.read_tensor("_blocks", ("U8",), blocks_shape).flatten(1)
    return QuantizedTensor("MXFP4", codes, _read_mx_scales(layer, "_scales"), lookup_table=E2M1)


def _read_8bit(layer: StoredLayer) -> QuantizedTensor:
    """Read int8, FP8 or MXFP8 codes, with scales per tensor, row, group or block."""
    codes = layer.read_tensor(".weight", shape=(layer.out_features, layer.in_features))
    scales_suffix = next(filter(layer.has_tensor, SCALE_SUFFIXES))
    scales_shape = layer.get_shape(scales_suffix)
    if layer.get_dtype(scales_suffix) not in E8M0_DTYPES:
        scales = layer.read_tensor(scales_suffix, DENSE_DTYPES).float()
    elif codes.is_floating_point() and math.prod(scales_shape) * MX_GROUP_SIZE == codes.numel():
        return QuantizedTensor("MXFP8", codes, _read_mx_scales(layer, scales_suffix))
    else:
        scales = decode_e8m0(layer.read_tensor(scales_suffix))
    scales, group_indices = _expand_to_groups(layer, scales_suffix, scales)
    zero_points = torch.zeros_like(scales)
    if layer.has_tensor(".weight_zero_point"):
        stored_zero_points = layer.read_tensor(".weight_zero_point", shape=scales_shape).float()
        zero_points, _ = _expand_to_groups(layer, scales_suffix, stored_zero_points)
    if not codes.is_floating_point():
        unsigned_codes = codes.view(torch.uint8) ^ 128
        return build_grouped_tensor("int8", unsigned_codes, 8, scales, zero_points + 128, group_indices)
    if zero_points.any() or layer.has_tensor(".weight_g_idx"):
        raise layer.create_error(".weight", "is FP8 with zero points or an activation order, which is not supported")
    return QuantizedTensor("FP8", codes, scales[:, get_uniform_group_indices(group_indices)])


def _read_pack_quantized(layer: StoredLayer) -> QuantizedTensor:
    """Read the integer format of compressed-tensors."""
    if layer.read_tensor(".weight_shape", ("I64", "I32"), (2,)).tolist() != layer.weight_shape:
        raise layer.create_error(".weight_shape", f"is not {layer.weight_shape}")
    bits = layer.infer_bit_width(".weight_packed", packed_axis=1)
    scales, group_indices = _expand_to_groups(layer, ".weight_scale", layer.read_tensor(".weight_scale", DENSE_DTYPES))
    if layer.has_tensor(".weight_zero_point"):
        packed_shape = (count_words(layer.out_features, bits), scales.shape[1])
        words = layer.read_tensor(".weight_zero_point", WORD_DTYPES, packed_shape)
        zero_points = unpack_bits(words.T, bits, layer.out_features).T
    else:
        zero_points = torch.full(scales.shape, 1 << (bits - 1))
    codes = unpack_bits(layer.read_tensor(".weight_packed"), bits, layer.in_features)
    return build_grouped_tensor(f"int{bits}", codes, bits, scales, zero_points, group_indices)


def _read_awq(layer: StoredLayer) -> QuantizedTensor:
    variant = layer.config.variant or "gemm"
    if variant != "gemm":
        raise layer.create_error(".qweight", f"is in AWQ's “{variant}” order. Timbrel reads “gemm”")
    scales = _read_group_scales(layer, transposed=True)
    group_count = scales.shape[1]

    def read_nibbles(suffix: str, row_count: int) -> Tensor:
        words = layer.read_tensor(suffix, WORD_DTYPES, (row_count, count_words(layer.out_features, bits=4)))
        nibbles = unpack_bits(words, bits=4).view(row_count, -1, 8)[:, :, AWQ_NIBBLE_ORDER]
        return nibbles.flatten(1)[:, : layer.out_features].T.contiguous()

    codes = read_nibbles(".qweight", layer.in_features)
    zero_points = read_nibbles(".qzeros", group_count)
    group_indices = layer.read_group_indices(".scales", group_count, ".g_idx")
    return build_grouped_tensor("AWQ int4", codes, 4, scales, zero_points, group_indices)


def _read_gptq(layer: StoredLayer) -> QuantizedTensor:
    variant = layer.config.variant or "gptq"
    if variant not in ("gptq", "gptq_v2"):
        reason = f"is in the “{variant}” order. Timbrel reads “gptq”, “gptq_v2” and AWQ's “gemm”"
        raise layer.create_error(".qweight", reason)
    bits = layer.infer_bit_width(".qweight", packed_axis=0)
    scales = _read_group_scales(layer, transposed=True)
    group_count = scales.shape[1]
    zero_words = layer.read_tensor(".qzeros", WORD_DTYPES, (group_count, count_words(layer.out_features, bits)))
    zero_points = unpack_bits(zero_words, bits, layer.out_features).T.int()
    if variant == "gptq":  # version 1 stores each zero point minus 1
        zero_points = (zero_points + 1) % (1 << bits)
    codes = unpack_bits(layer.read_tensor(".qweight", WORD_DTYPES).T, bits, layer.in_features)
    group_indices = layer.read_group_indices(".scales", group_count, ".g_idx")
    return build_grouped_tensor(f"GPTQ int{bits}", codes, bits, scales, zero_points, group_indices)


def _read_bitsandbytes(layer: StoredLayer) -> QuantizedTensor:
    state_suffix = next(filter(layer.has_tensor, BNB_STATE_SUFFIXES))
    state_name = f"{layer.path}{state_suffix} in {layer.checkpoint.path}"
    state_json = layer.read_tensor(state_suffix, ("U8",)).numpy().tobytes()
    state = parse_record(_BitsAndBytesState, parse_json(state_json, state_name), state_name)
    if state.shape != layer.weight_shape:
        raise layer.create_error(state_suffix, f"does not describe a matrix of {layer.weight_shape}")
    element_count = layer.out_features * layer.in_features
    data = view_as_bytes(layer.read_tensor(".weight").flatten())
    if 2 * len(data) != element_count or layer.in_features % 2:
        raise layer.create_shape_error(".weight")
    absmax = _read_bitsandbytes_absmax(layer, state, ceil_div(element_count, state.blocksize))
    # A block may continue into the next row, so blocks are split into groups that do not.
    group_starts = torch.arange(0, element_count, math.gcd(state.blocksize, layer.in_features))
    scales = absmax[group_starts // state.blocksize].view(layer.out_features, -1)
    codes = ((data << 4) | (data >> 4)).view(layer.out_features, -1)  # bitsandbytes stores the high nibble first
    lookup_table = layer.read_tensor(".weight.quant_map", ("F32",), (16,))
    quant_type = state_suffix.rpartition("__")[2].upper()
    return QuantizedTensor(f"bitsandbytes {quant_type}", codes, scales, lookup_table=lookup_table)


def _read_bitsandbytes_absmax(layer: StoredLayer, state: _BitsAndBytesState, block_count: int) -> Tensor:
    """Return the scale of each block, undoing any double quantization."""
    if state.nested_blocksize is None:
        return layer.read_tensor(".weight.absmax", ("F32",), (block_count,))
    lookup_table = layer.read_tensor(".weight.nested_quant_map", ("F32",), (256,))
    nested_block_count = ceil_div(block_count, state.nested_blocksize)
    nested_absmax = layer.read_tensor(".weight.nested_absmax", ("F32",), (nested_block_count,))
    codes = layer.read_tensor(".weight.absmax", ("U8",), (block_count,)).long()
    nested_indices = torch.arange(block_count) // state.nested_blocksize
    return lookup_table[codes] * nested_absmax[nested_indices] + state.nested_offset


def _get_fp4_suffix(layer: StoredLayer) -> str:
    return ".weight_packed" if layer.has_tensor(".weight_packed") else ".weight"


def _read_group_scales(layer: StoredLayer, transposed: bool = False) -> Tensor:
    """Read the ".scales" tensor as [out_features, groups]."""
    scales = layer.read_tensor(".scales", DENSE_DTYPES)
    output_axis = 1 if transposed else 0
    if scales.ndim != 2 or scales.shape[output_axis] != layer.out_features:
        raise layer.create_shape_error(".scales")
    return scales.T if transposed else scales


def _read_mx_scales(layer: StoredLayer, suffix: str) -> Tensor:
    """Read the E8M0 scales of a microscaling format as float32 [out_features, groups]."""
    exponents = layer.read_tensor(suffix, E8M0_DTYPES)
    if layer.in_features % MX_GROUP_SIZE or exponents.numel() * MX_GROUP_SIZE != layer.out_features * layer.in_features:
        raise layer.create_shape_error(suffix)
    return decode_e8m0(exponents).view(layer.out_features, -1)


def _expand_to_groups(layer: StoredLayer, suffix: str, values: Tensor) -> tuple[Tensor, Tensor]:
    """Expand per-tensor, per-row, per-group or per-block `values` to [out_features, groups].

    Also returns the group index of each column. `suffix` is the tensor that errors name.
    """
    if values.ndim == 4:
        values = values.squeeze(1, 3)
    elif values.ndim < 2:
        values = values.reshape(-1, 1)
    if values.ndim == 2 and (len(values) == layer.out_features or values.numel() == 1):
        group_indices = layer.read_group_indices(suffix, values.shape[1], ".weight_g_idx")
        return values.expand(layer.out_features, -1), group_indices
    for block_rows, block_columns in layer.config.block_shapes:
        if values.shape == (ceil_div(layer.out_features, block_rows), ceil_div(layer.in_features, block_columns)):
            row_indices = torch.arange(layer.out_features) // block_rows
            return values[row_indices], torch.arange(layer.in_features) // block_columns
    raise layer.create_shape_error(suffix)
