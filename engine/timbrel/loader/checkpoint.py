"""Reading and writing files of tensors. Reading one never executes code from it."""

import math
import re
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from timbrel.errors import Refused

DENSE_DTYPES = ("F64", "F32", "F16", "BF16")
MAX_MAPPED_BYTES = 128 * 2**20


class Checkpoint:
    """A safetensors file. Only its header is read until tensors are requested."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open_file() as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            self.shapes = {name: tuple(view.get_shape()) for name, view in slices.items()}
            self.dtypes: dict[str, str] = {name: view.get_dtype() for name, view in slices.items()}
            self.metadata: dict[str, str] = file.metadata() or {}
        self.byte_sizes = {
            name: math.prod(shape) * _get_bit_width(self.dtypes[name]) // 8 for name, shape in self.shapes.items()
        }

    def iter_tensors(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield `(name, tensor)` in order. Tensors may be memory-mapped: copy any that must survive a file change."""
        pending_names = deque(names)
        while pending_names:
            # Mapped pages count as resident memory until the file is closed, so it is reopened periodically.
            with self._open_file() as file:
                mapped_bytes = 0
                while pending_names and mapped_bytes < MAX_MAPPED_BYTES:
                    name = pending_names.popleft()
                    tensor = file.get_tensor(name)
                    mapped_bytes += tensor.nbytes
                    yield name, tensor

    def _open_file(self) -> safe_open:
        if not self.path.is_file():
            raise Refused(f"{self.path} is missing.")
        try:
            return safe_open(self.path, framework="pt")
        except OSError as error:
            raise Refused(f"Cannot read {self.path}: {error}.") from error
        except SafetensorError as error:
            raise Refused(f"{self.path} is cut short, damaged, or not a safetensors file ({error}).") from error


def write_checkpoint(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write contiguous `tensors` as a safetensors file that transformers and peft accept."""
    path.write_bytes(save(tensors, {"format": "pt"}))


def read_pickled_tensors(path: Path) -> dict[str, Tensor]:
    """Read a state dict that `torch.save` wrote. Raises `Refused` if the file contains anything else."""
    if not path.is_file():
        raise Refused(f"{path} is missing.")
    try:
        with path.open("rb") as file:  # given a path, torch would choose the format by its suffix
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise Refused(f"{path} is damaged, or contains code or objects other than tensors.") from error
    if not isinstance(content, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()
    ):
        raise Refused(f"{path} contains something other than named tensors.")
    return dict(content)


def _get_bit_width(dtype: str) -> int:
    """Return the bits per element of a safetensors dtype, such as "BF16" or "BOOL"."""
    match = re.search(r"\d+", dtype)
    return int(match[0]) if match else 8
