"""Writing a quantized copy of a model directory, in the format of compressed-tensors."""

import shutil
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from timbrel.errors import Refused
from timbrel.layers.quantized_tensor import QuantizedTensor
from timbrel.library.hub import MODEL_WEIGHTS_FILE_NAME
from timbrel.library.models import resolve_model_path
from timbrel.loader.checkpoint import write_checkpoint
from timbrel.loader.component import Component
from timbrel.loader.quantization.rtn import GROUP_SIZE, quantize, should_quantize
from timbrel.loader.weight_mapper import WeightMapper, get_linear_weights
from timbrel.models.registry import read_manifest
from timbrel.types.request import QUANTIZED_DTYPES
from timbrel.utils.files import (
    JsonObject,
    get_directory_size,
    require_absent,
    require_writable,
    write_atomically,
    write_json,
)
from timbrel.utils.paths import PathLike, expand_user_path
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

EXCLUDED_FILE_PATTERNS = (".*", "*.safetensors.index.json", "*.gguf", "optimizer*")


def quantize_model(model: PathLike, kind: str, output: PathLike, monitor: ProgressMonitor = NULL_MONITOR) -> int:
    """Write a copy of `model` at `output`, quantized to `kind`: "int8", "int4" or "fp8".

    Returns the size of the copy in bytes. Raises `Refused` if `output` exists, or `model` is already quantized.
    """
    if kind not in QUANTIZED_DTYPES:
        raise Refused(f"`kind` must be one of {', '.join(QUANTIZED_DTYPES)}, got “{kind}”.")
    output_directory = expand_user_path(output)
    require_absent(output_directory)
    require_writable(output_directory)
    manifest = read_manifest(resolve_model_path(model))
    if manifest.is_repackaged or any(map(_has_quantized_weights, manifest.components.values())):
        raise Refused(f"{model} is quantized already, or is not a complete model directory. Start from the original.")
    if output_directory.resolve().is_relative_to(manifest.path.resolve()):
        raise Refused(f"{output_directory} is inside the model's own directory. Choose another output path.")

    components = [component for component in manifest.components.values() if kind in component.quantization]
    with write_atomically(output_directory) as temporary_directory:
        _copy_unchanged_files(manifest.path, temporary_directory, components)
        for index, component in enumerate(components):
            monitor.report_progress("Quantizing", index / len(components))
            config = manifest.read_component_config(component)
            _write_component(temporary_directory, component, config, component.quantization[kind], monitor)
    return get_directory_size(output_directory)


def _has_quantized_weights(component: Component) -> bool:
    return any(map(component.mapper.is_quantized, component.mapper.shapes))


def _copy_unchanged_files(model_directory: Path, output_directory: Path, components: Collection[Component]) -> None:
    """Copy the model, without the weights of `components` and the files that inference does not need."""
    quantized_directories = {model_directory / component.directory for component in components}

    def select_excluded_names(directory: str, names: list[str]) -> set[str]:
        patterns = list(EXCLUDED_FILE_PATTERNS)
        if Path(directory) in quantized_directories:
            patterns.append("*.safetensors")
        return shutil.ignore_patterns(*patterns)(directory, names)

    shutil.copytree(model_directory, output_directory, ignore=select_excluded_names, copy_function=shutil.copyfile)


def _write_component(
    output_directory: Path, component: Component, config: JsonObject, quant_type: str, monitor: ProgressMonitor
) -> None:
    weights = get_linear_weights(component.module)
    quantized_paths = {path for path, weight in weights.items() if should_quantize(f"{path}.weight", weight.shape)}
    dense_paths = ["lm_head", *sorted(weights.keys() - quantized_paths)]
    tensors = _quantize_state_dict(component.mapper, quantized_paths, quant_type, monitor)
    directory = output_directory / component.directory
    write_checkpoint(directory / MODEL_WEIGHTS_FILE_NAME, tensors)
    quantization_config = _build_quantization_config(quant_type, dense_paths)
    write_json(directory / "config.json", config | {"quantization_config": quantization_config})


def _quantize_state_dict(
    mapper: WeightMapper, quantized_paths: set[str], quant_type: str, monitor: ProgressMonitor
) -> dict[str, Tensor]:
    """Return all tensors of a component, with the weights of the modules at `quantized_paths` quantized."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in mapper.iter_dense_tensors(list(mapper.shapes)):
        monitor.raise_if_cancelled()
        path, _, parameter_name = name.rpartition(".")
        if parameter_name == "weight" and path in quantized_paths:
            tensors |= _to_compressed_tensors(path, quantize(tensor, quant_type))
        else:
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    return tensors


def _to_compressed_tensors(path: str, weight: QuantizedTensor) -> dict[str, Tensor]:
    """Return the checkpoint tensors that represent `weight` in the module at `path`."""
    tensors = {f"{path}.weight_scale": weight.scales.bfloat16()}
    if weight.codes.is_floating_point():
        tensors[f"{path}.weight"] = weight.codes
    else:
        sign_bits = 0x88 if weight.quant_type.bits == 4 else 0x80
        unsigned_codes = weight.codes.view(torch.uint8) ^ sign_bits
        tensors[f"{path}.weight_packed"] = unsigned_codes.view(torch.int32)
        tensors[f"{path}.weight_shape"] = torch.tensor(weight.shape)
    return tensors


def _build_quantization_config(quant_type: str, dense_paths: list[str]) -> JsonObject:
    weight_args: JsonObject = {"num_bits": 4 if quant_type == "int4" else 8, "symmetric": True, "dynamic": False}
    if quant_type == "fp8":
        compression_format = "float-quantized"
        weight_args |= {"type": "float", "strategy": "channel"}
    else:
        compression_format = "pack-quantized"
        weight_args |= {"type": "int", "strategy": "group", "group_size": GROUP_SIZE}
    return {
        "quant_method": "compressed-tensors",
        "format": compression_format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": compression_format, "weights": weight_args}},
        "ignore": dense_paths,
    }
