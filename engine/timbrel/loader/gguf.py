"""A GGUF reader. The `gguf` package takes seconds to parse the long arrays in a model's header."""

import math
import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from timbrel.errors import Refused
from timbrel.layers.quantized_tensor import QuantizedTensor
from timbrel.loader.quantization.ggml import BLOCK_TYPES

MAGIC = b"GGUF"
SUPPORTED_VERSIONS = (2, 3)
DEFAULT_ALIGNMENT_BYTES = 32
MAX_ITEM_COUNT = 2_000_000

# The value types of metadata. Each scalar type has its `struct` format.
SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING_TYPE = 8
ARRAY_TYPE = 9

TENSOR_TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K",
    13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL", 28: "F64", 30: "BF16", 39: "MXFP4",
}  # fmt: skip
TORCH_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
LLAMA_CPP_MODULE_NAMES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "output_norm": "model.norm",
}


def convert_llama_cpp_name(name: str) -> str:
    """Convert a llama.cpp tensor name to that of transformers. An unknown name is returned unchanged."""
    match = re.fullmatch(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)(?P<suffix>\..+)", name)
    if not match or match["module"] not in LLAMA_CPP_MODULE_NAMES:
        return name
    prefix = f"model.layers.{match['layer']}." if match["layer"] else ""
    return prefix + LLAMA_CPP_MODULE_NAMES[match["module"]] + match["suffix"]


class _TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the data section


class _HeaderReader:
    """A cursor that decodes the little-endian values of a GGUF header."""

    def __init__(self, content: mmap.mmap, offset: int) -> None:
        self.offset = offset
        self._content = content

    def read_scalar(self, struct_format: str) -> Any:
        (value,) = struct.unpack_from(f"<{struct_format}", self._content, self.offset)
        self.offset += struct.calcsize(f"<{struct_format}")
        return value

    def read_count(self, struct_format: str = "Q") -> int:
        count: int = self.read_scalar(struct_format)
        if count > MAX_ITEM_COUNT:
            raise ValueError(f"an item count of {count} exceeds {MAX_ITEM_COUNT}")
        return count

    def read_metadata_entry(self) -> tuple[str, Any]:
        key = self._read_string()
        value_type = self.read_scalar("I")
        return key, self._read_value(value_type)

    def read_tensor_info(self) -> _TensorInfo:
        name = self._read_string()
        dimension_count = self.read_count("I")
        dimensions = [self.read_scalar("Q") for _ in range(dimension_count)]  # innermost first
        type_id = self.read_scalar("I")
        offset = self.read_scalar("Q")
        return _TensorInfo(name, tuple(reversed(dimensions)), type_id, offset)

    def _read_string(self) -> str:
        byte_count = self.read_scalar("Q")
        return str(self.read_scalar(f"{byte_count}s"), "utf-8", "replace")

    def _read_value(self, value_type: int) -> Any:
        if value_type == STRING_TYPE:
            return self._read_string()
        if value_type != ARRAY_TYPE:
            return self.read_scalar(SCALAR_FORMATS[value_type])
        item_type = self.read_scalar("I")
        if item_format := SCALAR_FORMATS.get(item_type):
            byte_count = self.read_scalar("Q") * struct.calcsize(item_format)
            return np.frombuffer(self.read_scalar(f"{byte_count}s"), f"<{item_format}")
        return [self._read_value(item_type) for _ in range(self.read_count())]


class GgufFile:
    """A GGUF file, with the interface of `Checkpoint`. Only its header is read until tensors are requested."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self.byte_sizes: dict[str, int] = {}  # 0 for an unsupported type
        self._file_offsets: dict[str, int] = {}
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                self._read_header(content)
        except OSError as error:
            raise Refused(f"Cannot read {path}: {error.strerror}.") from error
        except (struct.error, LookupError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise Refused(f"{path} is not a GGUF file, or is cut short or damaged.") from error

    def iter_tensors(self, names: list[str]) -> Iterator[tuple[str, Tensor | QuantizedTensor]]:
        """Yield `(name, tensor)` in order. Quantized matrices stay quantized; other tensors are dense."""
        for name in names:
            shape = self.shapes[name]
            dtype = self.dtypes[name]
            if not self.byte_sizes[name]:
                raise Refused(f"{name} is stored as {dtype}, which is not supported.")
            data = torch.from_numpy(
                np.fromfile(self.path, np.uint8, self.byte_sizes[name], offset=self._file_offsets[name])
            )
            if dtype in TORCH_DTYPES:
                yield name, data.view(TORCH_DTYPES[dtype]).view(shape)
            else:
                matrix = BLOCK_TYPES[dtype].decode_matrix(f"GGUF {dtype}", data, row_count=math.prod(shape[:-1]))
                yield name, matrix if len(shape) == 2 else matrix.dequantize().view(shape)

    def _read_header(self, content: mmap.mmap) -> None:
        if content[: len(MAGIC)] != MAGIC:
            raise ValueError("the GGUF signature is missing")
        reader = _HeaderReader(content, offset=len(MAGIC))
        version = reader.read_scalar("I")
        if version not in SUPPORTED_VERSIONS:
            raise Refused(f"{self.path} is in version {version} of GGUF, which Timbrel does not support.")
        tensor_count = reader.read_count()
        metadata_count = reader.read_count()
        self.metadata = dict(reader.read_metadata_entry() for _ in range(metadata_count))
        infos = [reader.read_tensor_info() for _ in range(tensor_count)]

        alignment = self.metadata.get("general.alignment", DEFAULT_ALIGNMENT_BYTES)
        data_offset = reader.offset + -reader.offset % alignment
        names = self.metadata.get("audiocpp.tensor_names") or [info.name for info in infos]
        shapes = self._get_audio_cpp_shapes() or [info.shape for info in infos]
        self.shapes = dict(zip(names, shapes, strict=True))
        for name, info in zip(names, infos, strict=True):
            self.dtypes[name] = TENSOR_TYPE_NAMES.get(info.type_id, f"GGUF's type {info.type_id}")
            self.byte_sizes[name] = _compute_byte_size(self.dtypes[name], self.shapes[name])
            self._file_offsets[name] = data_offset + info.offset
            if not 0 <= self._file_offsets[name] + self.byte_sizes[name] <= len(content):
                raise ValueError(f"{name} extends beyond the end of the file")

    def _get_audio_cpp_shapes(self) -> list[tuple[int, ...]]:
        """Return the shapes that audio.cpp lists in its metadata, because ggml drops some axes of length 1."""
        dimensions = iter(self.metadata.get("audiocpp.tensor_shapes", ()))
        shapes = []
        for rank in self.metadata.get("audiocpp.tensor_ranks", ()):
            shapes.append(tuple(int(size) for _, size in zip(range(rank), dimensions, strict=False)))
        return shapes


def _compute_byte_size(dtype: str, shape: tuple[int, ...]) -> int:
    """Return the size of a tensor's data, or 0 if `dtype` is not supported."""
    block_type = BLOCK_TYPES.get(dtype)
    if min(shape, default=1) < 1 or (block_type and shape[-1] % block_type.element_count):
        raise ValueError(f"{shape} is not a valid shape for {dtype}")
    if block_type:
        return math.prod(shape) // block_type.element_count * block_type.byte_count
    return math.prod(shape) * TORCH_DTYPES[dtype].itemsize if dtype in TORCH_DTYPES else 0
