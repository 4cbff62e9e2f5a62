"""Deterministic stochastic rounding from float32 to the 16-bit dtypes.

Rounding `base + delta` to nearest erases every element of `delta` below half an ULP of `base`, so it shrinks a small
adapter. Adding a uniform dither and truncating is unbiased instead. Each element's dither is fixed by its index, so the
result is reproducible, and a value that the dtype can represent stays exact.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

DITHER_BITS = 16
DITHER_PERIOD = 65_521  # a prime, so that no two rows of a matrix share their dither
DITHER_TABLE_PERIODS = 5
DROPPED_MANTISSA_BITS = {torch.bfloat16: 16, torch.float16: 13}


@cache
def get_dither_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return several periods of the int32 dither for `dtype`. Element i of a tensor uses entry i % DITHER_PERIOD."""
    period = np.random.default_rng(0).permutation(2**DITHER_BITS)[:DITHER_PERIOD].astype(np.int32)
    period >>= DITHER_BITS - DROPPED_MANTISSA_BITS[dtype]
    return torch.from_numpy(np.tile(period, DITHER_TABLE_PERIODS)).to(device)


def round_stochastically_(values: Tensor, dtype: torch.dtype, first_index: int = 0) -> Tensor:
    """Round contiguous float32 `values` in place to numbers that `dtype` can represent, and return them.

    `first_index` is their offset in the whole tensor. They must be finite, since the dither can turn a NaN into 0.
    Nothing is done for a dtype wider than 16 bits.
    """
    if dtype not in DROPPED_MANTISSA_BITS:
        return values
    dither = get_dither_table(dtype, values.device)[first_index % DITHER_PERIOD :]
    bits = values.view(torch.int32).view(-1)
    for block in torch.split(bits, (DITHER_TABLE_PERIODS - 1) * DITHER_PERIOD):
        block.add_(dither[: len(block)])
    bits.bitwise_and_(-1 << DROPPED_MANTISSA_BITS[dtype])
    return values
