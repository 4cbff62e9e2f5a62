"""The tensors of one network, in one or several safetensors or GGUF files."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from torch import Tensor

from timbrel.errors import Refused, format_truncated_list
from timbrel.layers.quantized_tensor import QuantizedTensor
from timbrel.library.hub import MODEL_WEIGHTS_FILE_NAME
from timbrel.loader.checkpoint import Checkpoint
from timbrel.loader.gguf import GgufFile, convert_llama_cpp_name
from timbrel.loader.quantization.config import QuantizationConfig, parse_quantization_config
from timbrel.utils.files import read_json

type TensorFile = Checkpoint | GgufFile

LLM_COMPRESSOR_RECIPE_FILE_NAME = "recipe.yaml"
RESCALING_MODIFIER_PATTERN = re.compile(rb"\b(AWQ|SmoothQuant)Modifier\b")
QUANTIZER_CONFIG_FILE_NAMES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


class ShardedCheckpoint:
    """The tensors of `files` in one namespace. `path` identifies the checkpoint in error messages.

    `convert_name` maps each stored name to the network's name, or to None for a tensor of another network.
    """

    def __init__(
        self,
        path: Path,
        files: Sequence[TensorFile],
        convert_name: Callable[[str], str | None] = str,
        quantization_config: QuantizationConfig | None = None,
    ) -> None:
        self.path = path
        self.quantization_config = quantization_config or QuantizationConfig()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self.byte_sizes: dict[str, int] = {}
        self._files: dict[str, TensorFile] = {}
        self._stored_names: dict[str, str] = {}
        for file in files:
            for stored_name, shape in file.shapes.items():
                if name := convert_name(stored_name):
                    self.shapes[name] = shape
                    self.dtypes[name] = file.dtypes[stored_name]
                    self.byte_sizes[name] = file.byte_sizes[stored_name]
                    self._files[name] = file
                    self._stored_names[name] = stored_name

    def read_tensor(self, name: str) -> Tensor | QuantizedTensor:
        _, tensor = next(self.iter_tensors([name]))
        return tensor

    def iter_tensors(self, names: list[str]) -> Iterator[tuple[str, Tensor | QuantizedTensor]]:
        """Yield `(name, tensor)` in order. Tensors may be memory-mapped: copy any that must survive a file change."""
        for file, consecutive_names in groupby(names, lambda name: self._files[name]):
            names_by_stored_name = {self._stored_names[name]: name for name in consecutive_names}
            for stored_name, tensor in file.iter_tensors(list(names_by_stored_name)):
                yield names_by_stored_name[stored_name], tensor


def open_checkpoint(directory: Path, quantization_section: object) -> ShardedCheckpoint:
    """Open the model.safetensors in `directory`, or its shards, or its only tensor file.

    `quantization_section` is the "quantization_config" value of the network's config.json, or None.
    """
    paths = _find_tensor_files(directory)
    if paths[0].suffix.lower() == ".gguf":
        return ShardedCheckpoint(paths[0], [GgufFile(paths[0])], convert_llama_cpp_name)
    configs = {"config.json": quantization_section}
    for file_name in QUANTIZER_CONFIG_FILE_NAMES:
        if (directory / file_name).is_file():
            configs[file_name] = read_json(directory / file_name)
    quantization_config = parse_quantization_config(configs, directory / "config.json")
    recipe_path = directory / LLM_COMPRESSOR_RECIPE_FILE_NAME
    if recipe_path.is_file() and RESCALING_MODIFIER_PATTERN.search(recipe_path.read_bytes()):
        quantization_config = replace(quantization_config, rescales_channels=True)
    files = [Checkpoint(path) for path in paths]
    return ShardedCheckpoint(paths[0] if len(paths) == 1 else directory, files, quantization_config=quantization_config)


def _find_tensor_files(directory: Path) -> list[Path]:
    """Return the checkpoint's files. If there are none, return the default path, so that the error names it."""
    default_path = directory / MODEL_WEIGHTS_FILE_NAME
    if default_path.is_file():
        return [default_path]
    index_path = directory / f"{MODEL_WEIGHTS_FILE_NAME}.index.json"
    if index_path.is_file():
        weight_map = read_json(index_path).get("weight_map")
        if not (isinstance(weight_map, dict) and weight_map):
            raise Refused(f"{index_path} has no “weight_map”.")
        return sorted({directory / Path(str(file_name)).name for file_name in weight_map.values()})
    paths = sorted([*directory.glob("[!.]*.safetensors"), *directory.glob("[!.]*.gguf")])
    if len(paths) > 1:
        file_names = format_truncated_list([path.name for path in paths])
        raise Refused(f"{directory} contains {file_names}. Keep one of them there.")
    return paths or [default_path]
