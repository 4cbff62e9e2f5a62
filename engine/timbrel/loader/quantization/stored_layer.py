"""Validated access to the tensors of one quantized layer in a checkpoint."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from timbrel.errors import Refused
from timbrel.layers.quantized_tensor import QuantizedTensor
from timbrel.loader.quantization.config import QuantizationConfig
from timbrel.loader.quantization.packing import ceil_div, count_words

WORD_DTYPES = ("I32", "U32")
SUPPORTED_BIT_WIDTHS = range(2, 9)


class TensorSource(Protocol):
    """The checkpoint interface that the quantized formats read from."""

    path: Path
    quantization_config: QuantizationConfig
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]

    def read_tensor(self, name: str) -> Tensor | QuantizedTensor: ...


class StoredLayer:
    """The tensors of the layer at `path`, whose dequantized weight has `shape`.

    A tensor is addressed by its `suffix`: what follows `path` in its name, including any dot. Methods raise `Refused`
    for a tensor that is missing or invalid.
    """

    def __init__(self, checkpoint: TensorSource, path: str, shape: tuple[int, ...]) -> None:
        self.checkpoint = checkpoint
        self.path = path
        self.config = checkpoint.quantization_config
        self.out_features, self.in_features = shape

    @property
    def weight_shape(self) -> list[int]:
        return [self.out_features, self.in_features]

    def has_tensor(self, suffix: str) -> bool:
        return self.path + suffix in self.checkpoint.dtypes

    def get_dtype(self, suffix: str) -> str | None:
        """Return the tensor's safetensors dtype, or None if it is absent."""
        return self.checkpoint.dtypes.get(self.path + suffix)

    def get_shape(self, suffix: str) -> tuple[int, ...]:
        if not self.has_tensor(suffix):
            raise self.create_error(suffix, "is missing")
        return self.checkpoint.shapes[self.path + suffix]

    def read_tensor(self, suffix: str, dtypes: tuple[str, ...] = (), shape: tuple[int, ...] | None = None) -> Tensor:
        """Read a non-empty tensor, which must match `dtypes` and `shape` if given. uint32 is viewed as int32."""
        stored_shape = self.get_shape(suffix)
        if dtypes and self.get_dtype(suffix) not in dtypes:
            raise self.create_error(suffix, f"is stored as {self.get_dtype(suffix)}, not {' or '.join(dtypes)}")
        if 0 in stored_shape or (shape is not None and stored_shape != shape):
            raise self.create_shape_error(suffix)
        tensor = self.checkpoint.read_tensor(self.path + suffix)
        if not isinstance(tensor, Tensor):
            raise self.create_error(suffix, "is itself quantized")
        return tensor.view(torch.int32) if tensor.dtype == torch.uint32 else tensor

    def read_positive_scalar(self, suffix: str) -> float:
        tensor = self.read_tensor(suffix)
        if tensor.numel() != 1 or not 0 < float(tensor.float()) < torch.inf:
            raise self.create_error(suffix, "is not one positive number")
        return float(tensor.float())

    def infer_bit_width(self, suffix: str, packed_axis: int) -> int:
        """Return the bits per code, from the number of 32-bit words along `packed_axis`."""
        shape = self.get_shape(suffix)
        if len(shape) != 2 or shape[1 - packed_axis] != self.out_features or self.in_features % 2:
            raise self.create_shape_error(suffix)
        candidates = [
            bits for bits in SUPPORTED_BIT_WIDTHS if count_words(self.in_features, bits) == shape[packed_axis]
        ]
        if len(candidates) != 1:
            raise self.create_shape_error(suffix)
        return candidates[0]

    def read_group_indices(self, scales_suffix: str, group_count: int, indices_suffix: str) -> Tensor:
        """Return the group of each column: the tensor `indices_suffix` if it exists, or else consecutive groups."""
        if self.has_tensor(indices_suffix):
            indices = self.read_tensor(indices_suffix, ("I32", "I64"), (self.in_features,)).long()
            if int(indices.min()) < 0 or int(indices.max()) >= group_count:
                raise self.create_error(indices_suffix, f"has a group index outside [0, {group_count - 1}]")
            return indices
        group_sizes = list(self.config.group_sizes)
        if self.in_features % group_count == 0:
            group_sizes.append(self.in_features // group_count)
        for group_size in group_sizes:
            if ceil_div(self.in_features, group_size) == group_count:
                return torch.arange(self.in_features) // group_size
        raise self.create_shape_error(scales_suffix)

    def create_shape_error(self, suffix: str) -> Refused:
        shape = list(self.get_shape(suffix))
        return self.create_error(suffix, f"has shape {shape}, which no supported format has for {self.weight_shape}")

    def create_error(self, suffix: str, reason: str) -> Refused:
        return Refused(f"{self.checkpoint.path} cannot be loaded: {self.path}{suffix} {reason}.")
