"""Loading an adapter of any format into deltas that are validated against the model.

Error messages in this package give only the reason. The caller adds the adapter's path.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from torch import Tensor

from timbrel.adapters.deltas import Delta
from timbrel.adapters.formats.config import (
    AdapterConfig,
    GgufAdapterConfig,
    parse_adapter_config,
    parse_diffusers_metadata,
)
from timbrel.adapters.formats.keys import convert_gguf_tensor, group_by_module, has_adapter_tensors
from timbrel.adapters.formats.layer_parser import AdapterLayerParser
from timbrel.adapters.formats.module_matching import WRONG_BASE_MODEL_MESSAGE, match_modules, split_component_prefix
from timbrel.adapters.stack import Adapter
from timbrel.adapters.targets import TargetModules, get_module_path
from timbrel.errors import Refused, format_truncated_list
from timbrel.layers.quantized_tensor import to_dense
from timbrel.library.adapter_files import CONFIG_FILE_NAME, AdapterFile, find_adapter_files, get_adapter_name
from timbrel.library.adapter_metadata import CARD_FILE_NAME, read_card
from timbrel.loader import gguf
from timbrel.loader.checkpoint import Checkpoint, read_pickled_tensors
from timbrel.utils.archives import extract_archive, is_archive
from timbrel.utils.files import parse_json, read_json

# A file's tensors, and its config for each component. The key "" applies to all components.
type FileContents = tuple[Mapping[str, Tensor], dict[str, AdapterConfig]]

MAX_FILE_BYTES = 2 * 2**30
MAX_TENSOR_COUNT = 20_000
SIGNATURE_BYTES = 64
DIFFUSERS_METADATA_KEY = "lora_adapter_metadata"
# What a failed download may have saved instead of the weights.
NON_TENSOR_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer",
    b"<!doctype": "a web page",
    b"<html": "a web page",
}


def read_adapter(path: Path, targets: TargetModules) -> Adapter:
    """Load the adapter in a file, directory or archive. Raises `Refused` if it is invalid or does not match."""
    if is_archive(path):
        with extract_archive(path) as directory:
            adapter = _read_adapter_files(directory, path.stem, targets)
    else:
        content_path = path.parent if path.name == CARD_FILE_NAME else path
        adapter = _read_adapter_files(content_path, get_adapter_name(path), targets)
    return replace(adapter, path=path.absolute())


def _read_adapter_files(path: Path, default_name: str, targets: TargetModules) -> Adapter:
    card = read_card(path) if path.is_dir() else None
    if card and card.model_fingerprint != targets.fingerprint:
        raise Refused(
            f"{WRONG_BASE_MODEL_MESSAGE}, “{card.model_name}” ({card.model_fingerprint}). "
            f"This one is {targets.fingerprint}."
        )
    deltas: dict[str, Delta] = {}
    assumed_scales: set[float] = set()
    for file in find_adapter_files(path):
        tensors, configs = _read_file(file)
        file_deltas, file_scales = _parse_deltas(tensors, configs, targets)
        if not card:  # whose fingerprint has been checked, and covers the norm weights that rescaling changes
            _require_matching_scales(file_deltas, configs.values(), targets)
        if deltas.keys() & file_deltas.keys():
            raise Refused("the directory contains several adapters for the same layers. Add them one by one.")
        deltas |= file_deltas
        assumed_scales |= file_scales
    effective_deltas = {tensor_path: delta for tensor_path, delta in deltas.items() if delta.has_effect}
    if not effective_deltas:
        raise Refused("it changes nothing, because its matrices are all zero. It may have been saved untrained.")
    notes = tuple(
        f"No {CONFIG_FILE_NAME} beside it, so a scale of {scale:g} is assumed." for scale in sorted(assumed_scales)
    )
    return targets.create_adapter(card.name if card else default_name, effective_deltas, notes, card)


def _require_matching_scales(paths: Iterable[str], configs: Iterable[AdapterConfig], targets: TargetModules) -> None:
    """Refuse an adapter for a component whose channels were rescaled, unless its config names that checkpoint."""
    components = {targets.get_component(path) for path in paths}
    if not any(component.mapper.has_rescaled_channels for component in components):
        return
    model_path = targets.model.path.resolve()
    if not any(_names_model(config.base_model_name, model_path) for config in configs):
        raise Refused(
            f"AWQ or SmoothQuant has rescaled the weights of {model_path.name}, and the adapter's {CONFIG_FILE_NAME} "
            "does not name that checkpoint as its base model. Use the original model, or a quantization without "
            "rescaling, such as --dtype int4."
        )


def _names_model(base_model_name: str, model_path: Path) -> bool:
    """Return whether a path or hub name ends in the model directory's name, or is its repository in the hub cache."""
    if not base_model_name:
        return False
    is_same_directory_name = PureWindowsPath(base_model_name).name == model_path.name  # accepts both separators
    return is_same_directory_name or f"models--{base_model_name.replace('/', '--')}" in model_path.parts


def _parse_deltas(
    tensors: Mapping[str, Tensor], configs: dict[str, AdapterConfig], targets: TargetModules
) -> tuple[dict[str, Delta], set[float]]:
    """Return the deltas in one weights file, and the scales that were assumed because it has no config."""
    if len(tensors) > MAX_TENSOR_COUNT:
        raise Refused(f"it contains more than {MAX_TENSOR_COUNT:,} tensors.")
    layers = group_by_module(tensors)
    if not configs and not has_adapter_tensors(layers):
        raise Refused(f"it contains no LoRA matrices ({format_truncated_list(list(tensors))}).")

    modules_by_prefix: dict[str, dict[str, str]] = {}
    parsers: dict[str, AdapterLayerParser] = {}
    for module, layer in layers.items():
        prefix, name = split_component_prefix(module, configs.keys() - {""})
        modules_by_prefix.setdefault(prefix, {})[module] = name
        config = configs.get(prefix.rstrip(".")) or configs.get("") or AdapterConfig()
        parsers[module] = AdapterLayerParser(name, layer, config, targets)

    def find_mismatch(module: str, path: str) -> str | None:
        return parsers[module].find_mismatch(path)

    model_paths = {get_module_path(path) for path in targets.active_weights}
    component_names_by_root = {
        component.adapter_root: component.name for component in targets.components if component.adapter_root
    }
    deltas: dict[str, Delta] = {}
    for names_by_module in modules_by_prefix.values():
        paths_by_module = match_modules(names_by_module, model_paths, find_mismatch, component_names_by_root)
        modules_by_path = {path: module for module, path in paths_by_module.items()}
        if deltas.keys() & modules_by_path.keys() or len(modules_by_path) < len(paths_by_module):
            raise Refused("it contains several adapters for the same layers.")
        # In reverse order `lm_head` comes last, so its own delta overrides one inherited from the embedding.
        for path in sorted(modules_by_path, reverse=True):
            deltas |= parsers[modules_by_path[path]].parse_deltas(path)
    return deltas, {parser.assumed_scale for parser in parsers.values() if parser.assumed_scale}


def _read_file(file: AdapterFile) -> FileContents:
    """Read a weights file and its config. The format is detected from the content, not from the suffix."""
    path = file.weights_path
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Refused(f"it is larger than {MAX_FILE_BYTES // 2**30} GB, so it is probably a whole model.")
    with path.open("rb") as stream:
        header = stream.read(SIGNATURE_BYTES)
    for signature, description in NON_TENSOR_SIGNATURES.items():
        if header.lower().lstrip().startswith(signature):
            raise Refused(f"it is {description}, not the file itself. Download it again.")
    if header.startswith(gguf.MAGIC):
        return _read_gguf_file(path)

    tensors: Mapping[str, Tensor]
    # A safetensors file starts with an 8-byte length, which can look like a ZIP or pickle signature, and then JSON.
    is_safetensors = header[8:9] == b"{"
    if not is_safetensors and header.startswith((b"PK", b"\x80")):
        tensors = read_pickled_tensors(path)
    else:
        checkpoint = Checkpoint(path)
        tensors = dict(checkpoint.iter_tensors(list(checkpoint.shapes)))
        if metadata_json := checkpoint.metadata.get(DIFFUSERS_METADATA_KEY):
            metadata = parse_json(metadata_json.encode(), f"its {DIFFUSERS_METADATA_KEY}")
            return tensors, parse_diffusers_metadata(metadata)
    if not file.config_path:
        return tensors, {}
    return tensors, {"": parse_adapter_config(read_json(file.config_path))}


def _read_gguf_file(path: Path) -> FileContents:
    file = gguf.GgufFile(path)
    if str(file.metadata.get("general.type")) != "adapter":
        raise Refused("it is a whole model in GGUF, not an adapter.")
    adapter_type = str(file.metadata.get("adapter.type"))
    if adapter_type == "lora" and "adapter.alora.invocation_tokens" in file.metadata:
        adapter_type = "aLoRA"
    if adapter_type != "lora":
        raise Refused(f"it is a GGUF adapter of type “{adapter_type}”, not a LoRA.")
    architecture = str(file.metadata.get("general.architecture"))
    if architecture != "qwen2":
        raise Refused(f"{WRONG_BASE_MODEL_MESSAGE}: its architecture is {architecture}, not qwen2.")
    tensors = dict(convert_gguf_tensor(name, to_dense(tensor)) for name, tensor in file.iter_tensors(list(file.shapes)))
    return tensors, {"": GgufAdapterConfig(file.metadata.get("adapter.lora.alpha", 0))}
