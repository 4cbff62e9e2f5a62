"""The in-memory form of every quantized matrix: value = decode(code) * scale + offset."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum

import torch
from torch import Tensor

# The values of the 16 FP4 codes.
E2M1 = torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
E2M1_MAX = 6
FP8_MAX = 448.0
INT16_MAX = 32_767
NVFP4_BLOCK_SIZE = 16


class QuantType(IntEnum):
    """The encoding of a code. The values must match `QuantType` in ops/cuda/quantized.cuh."""

    INT4 = 0
    TABLE4 = 1
    INT8 = 2
    FP8 = 3
    INT16 = 4

    @property
    def bits(self) -> int:
        return (4, 4, 8, 8, 16)[self]


QUANT_TYPES_BY_DTYPE = {torch.int8: QuantType.INT8, torch.float8_e4m3fn: QuantType.FP8, torch.int16: QuantType.INT16}


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A quantized matrix, [out_features, in_features], with a scale for each group of consecutive columns."""

    format_name: str  # shown to users
    codes: Tensor  # int8, float8 or int16; or uint8 with two codes per byte, low nibble first
    scales: Tensor  # float32 [out_features, groups]
    offsets: Tensor | None = None  # float32 [out_features, groups]
    lookup_table: Tensor | None = None  # the values of the 16 four-bit codes; if None, they are signed integers
    permutation: Tensor | None = None  # int32: the stored column of each input feature, if sorted by group
    input_scale: float | None = None  # the global scale, if the activations are quantized to NVFP4 too

    @property
    def quant_type(self) -> QuantType:
        if self.codes.dtype == torch.uint8:
            return QuantType.INT4 if self.lookup_table is None else QuantType.TABLE4
        return QUANT_TYPES_BY_DTYPE[self.codes.dtype]

    @property
    def shape(self) -> tuple[int, int]:
        codes_per_element = 2 if self.quant_type.bits == 4 else 1
        return len(self.codes), self.codes.shape[1] * codes_per_element

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._get_tensors().values())

    def to(self, device: torch.device) -> "QuantizedTensor":
        """Return a contiguous copy on `device`, which does not reference a memory-mapped file."""
        copies = {name: tensor.to(device, copy=True).contiguous() for name, tensor in self._get_tensors().items()}
        return replace(self, **copies)  # type: ignore[arg-type]

    def dequantize(self) -> Tensor:
        """Return the whole matrix in float32."""
        codes = self.codes
        if self.quant_type.bits == 4:
            signed_bytes = codes.view(torch.int8)
            codes = torch.stack([signed_bytes << 4, signed_bytes], dim=2).flatten(1) >> 4
        values = codes.float() if self.lookup_table is None else self.lookup_table[codes.int()]
        groups = values.view(*self.scales.shape, -1).mul_(self.scales[:, :, None])
        if self.offsets is not None:
            groups.add_(self.offsets[:, :, None])
        return values if self.permutation is None else values.index_select(1, self.permutation)

    def _get_tensors(self) -> dict[str, Tensor]:
        attributes = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in attributes.items() if isinstance(value, Tensor)}


def to_dense(weight: Tensor | QuantizedTensor) -> Tensor:
    return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight


def pack_int4(codes: Tensor) -> Tensor:
    """Pack signed or unsigned four-bit codes two per byte, low nibble first."""
    codes = codes.view(torch.uint8)
    return (codes[:, ::2] & 0xF) | (codes[:, 1::2] << 4)


def quantize_int16(matrix: Tensor) -> QuantizedTensor:
    """Quantize `matrix` for the quantized kernels. The error is at most 2⁻¹⁶ of the largest magnitude in each row."""
    matrix = matrix.float()
    scales = (matrix.abs().amax(1, keepdim=True) / INT16_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
    return QuantizedTensor("16-bit", (matrix / scales).round_().to(torch.int16), scales)


def fake_quantize_nvfp4(x: Tensor, global_scale: float) -> Tensor:
    """Round `x` to NVFP4: E2M1 values with an FP8 scale per block of 16. Gradients pass straight through."""
    blocks = torch.unflatten(x.detach().float(), -1, (-1, NVFP4_BLOCK_SIZE))
    fp8_scales = (blocks.abs().amax(-1, keepdim=True) * (global_scale / E2M1_MAX)).clamp_(max=FP8_MAX)
    block_scales = fp8_scales.to(torch.float8_e4m3fn).float().div_(global_scale).clamp_(min=1e-30)
    normalized = (blocks / block_scales).clamp_(-E2M1_MAX, E2M1_MAX)
    # E2M1 values are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
    spacing = 0.5 + 0.5 * (normalized.abs() > 2) + (normalized.abs() > 4)
    rounded = ((normalized / spacing).round_() * spacing * block_scales).flatten(-2).to(x.dtype)
    return rounded + (x - x.detach()) if x.requires_grad else rounded
