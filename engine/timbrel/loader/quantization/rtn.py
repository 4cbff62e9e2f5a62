"""Round-to-nearest quantization to int8, int4 or FP8, which needs no calibration data."""

import math
import re

import torch
from torch import Tensor

from timbrel.layers.quantized_tensor import FP8_MAX, QuantizedTensor, pack_int4

GROUP_SIZE = 64
BLOCK_WEIGHT_PATTERN = re.compile(r"(?:_proj|pwconv\d)\.weight$")
# In memory, where each group has a float32 scale.
BYTES_PER_WEIGHT = {"int4": 0.5 + 4 / GROUP_SIZE, "int8": 1 + 4 / GROUP_SIZE, "fp8": 1}


def should_quantize(name: str, shape: tuple[int, ...]) -> bool:
    """Return whether `name` is the weight of a block's linear layer, with rows that divide into groups."""
    return bool(BLOCK_WEIGHT_PATTERN.search(name)) and shape[1] % GROUP_SIZE == 0


def estimate_quantized_bytes(shape: tuple[int, ...], quant_type: str) -> int:
    return int(math.prod(shape) * BYTES_PER_WEIGHT[quant_type])


def quantize(matrix: Tensor, quant_type: str) -> QuantizedTensor:
    """Quantize `matrix` symmetrically: "fp8" has a scale per row, and "int8" and "int4" have one per group."""
    weight = matrix.to(torch.float32, memory_format=torch.contiguous_format)
    if quant_type == "fp8":
        scales = _round_scales(weight.abs().amax(1, keepdim=True) / FP8_MAX)
        codes = (weight / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
        return QuantizedTensor("FP8", codes, scales)

    min_code, max_code = (-8, 7) if quant_type == "int4" else (-128, 127)
    groups = weight.view(len(weight), -1, GROUP_SIZE)
    minimums = groups.amin(2, keepdim=True)
    maximums = groups.amax(2, keepdim=True)
    # The range has one more code below zero than above, so the value of largest magnitude maps to `min_code`.
    scales = _round_scales(torch.where(maximums > -minimums, maximums, minimums) / min_code)
    codes = (groups / scales).round_().clamp_(min_code, max_code)
    if quant_type == "int4":  # refit the scales to those codes by least squares
        squared_norms = codes.square().sum(2, keepdim=True).clamp_(min=1)
        scales = _round_scales((codes * groups).sum(2, keepdim=True) / squared_norms)
        codes = (groups / scales).round_().clamp_(min_code, max_code)
    codes = codes.to(torch.int8).flatten(1)
    return QuantizedTensor(quant_type, pack_int4(codes) if quant_type == "int4" else codes, scales[:, :, 0])


def _round_scales(scales: Tensor) -> Tensor:
    """Round `scales` to bfloat16, so that a checkpoint stores them exactly, and replace zeros with 1."""
    rounded = scales.bfloat16().float()
    return rounded.masked_fill_(rounded == 0, 1)
