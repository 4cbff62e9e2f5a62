"""The properties of a quantized checkpoint that cannot be inferred from its tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timbrel.errors import Refused
from timbrel.utils.files import JsonObject

MAX_SEARCH_DEPTH = 8
MAX_GROUP_SIZE = 2**31 - 1
DEFAULT_BLOCK_SHAPE = (128, 128)
WEIGHT_TRANSFORM_LOCATIONS = ("weight_input", "weight_output")  # these transforms are already in the weights


@dataclass(frozen=True)
class QuantizationConfig:
    """The candidate group sizes and block shapes of a checkpoint. A layer uses the first that matches its scales."""

    group_sizes: tuple[int, ...] = ()  # needed where the last group is incomplete
    block_shapes: tuple[tuple[int, int], ...] = (DEFAULT_BLOCK_SHAPE,)
    variant: str = ""  # the packing variant, such as "gemm" for AWQ or "gptq_v2"
    rescales_channels: bool = False  # whether the recipe beside the checkpoint applied AWQ or SmoothQuant


def parse_quantization_config(config: JsonObject, path: Path) -> QuantizationConfig:
    """Collect the quantization options in `config`. `path` is named in errors.

    There is no common schema: each tool nests the options differently and uses placeholders such as -1. Keys are
    therefore searched at any depth, and unusable values are skipped.
    """
    entries = list(_iter_nested_entries(config, MAX_SEARCH_DEPTH))

    def find_values(*keys: str) -> list[Any]:
        values = []
        for key in keys:
            values += [value for entry_key, value in entries if entry_key == key]
        return values

    if any(location not in WEIGHT_TRANSFORM_LOCATIONS for location in find_values("location")):
        raise Refused(f"{path}: its “transform_config” rotates activations, which Timbrel does not support.")
    block_shapes = [
        (shape[0], shape[1])
        for shape in find_values("block_structure", "weight_block_size")
        if isinstance(shape, list) and len(shape) == 2 and all(map(_is_valid_group_size, shape))
    ]
    variants = [
        name.lower()
        for name in find_values("checkpoint_format", "format", "version")
        if isinstance(name, str) and name[:1].isalpha()
    ]
    return QuantizationConfig(
        group_sizes=tuple(filter(_is_valid_group_size, find_values("group_size"))),
        block_shapes=(*block_shapes, DEFAULT_BLOCK_SHAPE),
        variant=variants[0] if variants else "",
    )


def _is_valid_group_size(value: object) -> bool:
    return type(value) is int and 0 < value <= MAX_GROUP_SIZE


def _iter_nested_entries(container: object, max_depth: int) -> Iterator[tuple[object, object]]:
    """Yield the `(key or index, value)` pairs of nested dicts and lists, depth first."""
    if max_depth == 0 or not isinstance(container, dict | list):
        return
    entries = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in entries:
        yield key, value
        yield from _iter_nested_entries(value, max_depth - 1)
