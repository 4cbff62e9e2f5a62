"""Writing deltas as standard PEFT directories, one for each model component, together with an adapter card."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from timbrel.adapters.deltas import Delta, LoraDelta
from timbrel.adapters.targets import TargetModules, get_module_path
from timbrel.library.adapter_files import CONFIG_FILE_NAME, WEIGHTS_FILE_NAMES
from timbrel.library.adapter_metadata import AdapterCard, write_card
from timbrel.library.models import get_model_name
from timbrel.loader.checkpoint import write_checkpoint
from timbrel.types.voice import VoiceClip
from timbrel.utils.archives import write_archive
from timbrel.utils.files import JsonObject, write_atomically

PEFT_KEY_PREFIX = "base_model.model."


def create_adapter_card(
    targets: TargetModules, name: str, description: str, voice: VoiceClip | None = None
) -> AdapterCard:
    """Create the card of an adapter whose base model is that of `targets`."""
    return AdapterCard(name, description, get_model_name(targets.model.path), targets.fingerprint, voice)


def write_adapter(
    path: Path,
    deltas: Mapping[str, Delta],
    card: AdapterCard,
    targets: TargetModules,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write an adapter atomically, as a directory or, if `path` ends in .zip, as an archive.

    `dtype` applies to the LoRA factors. Modules that are saved in full are float32.
    """
    is_archive = path.suffix.lower() == ".zip"
    with write_atomically(path) as temporary_path:
        directory = temporary_path.with_name("contents") if is_archive else temporary_path
        directory.mkdir()
        for component in dict.fromkeys(map(targets.get_component, deltas)):
            component_deltas = {key: delta for key, delta in deltas.items() if targets.get_component(key) is component}
            task_type = "CAUSAL_LM" if component.module is targets.model.language_model else None
            component_directory = directory / component.name.lower()
            _write_peft_directory(component_directory, component_deltas, card.model_name, task_type, targets, dtype)
        write_card(directory, card)
        if is_archive:
            write_archive(temporary_path, {"": directory})


def _write_peft_directory(
    directory: Path,
    deltas: Mapping[str, Delta],
    base_model_name: str,
    task_type: str | None,
    targets: TargetModules,
    dtype: torch.dtype,
) -> None:
    """Write one component's adapter. A module that a LoRA cannot express is saved in full, as `modules_to_save`."""
    modules_to_save = {
        get_module_path(path) for path, delta in deltas.items() if not _is_linear_lora(path, delta, targets)
    }
    lora_deltas = {
        path: delta for path, delta in deltas.items() if isinstance(delta, LoraDelta) and path not in modules_to_save
    }
    tensors = _merge_saved_modules(modules_to_save, deltas, targets)
    for path, delta in lora_deltas.items():
        tensors[f"{path}.lora_A.weight"] = delta.lora_a.to(dtype)
        tensors[f"{path}.lora_B.weight"] = delta.lora_b.to(dtype)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model_name,
        "task_type": task_type,
        **_build_scaling_config(lora_deltas),
        "target_modules": sorted(lora_deltas),
        "modules_to_save": sorted(modules_to_save) or None,
    }
    directory.mkdir()
    (directory / CONFIG_FILE_NAME).write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")
    state_dict = {PEFT_KEY_PREFIX + name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_checkpoint(directory / WEIGHTS_FILE_NAMES[0], state_dict)


def _merge_saved_modules(
    module_paths: Collection[str], deltas: Mapping[str, Delta], targets: TargetModules
) -> dict[str, torch.Tensor]:
    """Return every tensor of the modules at `module_paths`, by checkpoint name, with its delta added."""
    tensors = {}
    for path in targets.active_weights:
        if get_module_path(path) not in module_paths:
            continue
        weight = targets.read_base_weight(path)
        if path in deltas:
            weight = weight + deltas[path].get_delta_weight(weight)
        name = f"{path}.weight" if path in module_paths else path
        tensors[name] = weight.view(targets.shapes[path])
    return tensors


def _build_scaling_config(deltas: Mapping[str, LoraDelta]) -> JsonObject:
    """Return PEFT's rank and alpha keys: the most common pair, and a pattern for each module that differs."""
    ranks = {f"^{re.escape(path)}": delta.rank for path, delta in deltas.items()}
    alphas = {f"^{re.escape(path)}": delta.scale * delta.rank for path, delta in deltas.items()}
    pair_counts = Counter(zip(ranks.values(), alphas.values(), strict=True))
    default_rank, default_alpha = pair_counts.most_common(1)[0][0] if deltas else (1, 1)
    return {
        "r": default_rank,
        "lora_alpha": default_alpha,
        "rank_pattern": {pattern: rank for pattern, rank in ranks.items() if rank != default_rank},
        "alpha_pattern": {pattern: alpha for pattern, alpha in alphas.items() if alpha != default_alpha},
    }


def _is_linear_lora(path: str, delta: Delta, targets: TargetModules) -> bool:
    return isinstance(delta, LoraDelta) and len(targets.shapes[path]) == 2 and path not in targets.embedding_paths
