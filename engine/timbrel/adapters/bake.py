"""Baking a stack into one adapter, or into a copy of the model."""

import shutil
from collections.abc import Mapping
from functools import reduce
from pathlib import Path

import torch

from timbrel.adapters.deltas import Delta, DenseDelta, LoraDelta, concatenate_lora
from timbrel.adapters.export import create_adapter_card, write_adapter
from timbrel.adapters.merge import OVERFLOW_MESSAGE
from timbrel.adapters.rounding import round_stochastically_
from timbrel.adapters.stack import AdapterStack
from timbrel.adapters.targets import EMBEDDING_PATH, LM_HEAD_PATH, TargetModules
from timbrel.errors import Refused
from timbrel.library.hub import MODEL_WEIGHTS_FILE_NAME
from timbrel.loader.checkpoint import Checkpoint, write_checkpoint
from timbrel.loader.component import Component
from timbrel.utils.files import require_absent, write_atomically
from timbrel.utils.progress import ProgressMonitor


def bake_adapter(stack: AdapterStack, path: Path, targets: TargetModules, monitor: ProgressMonitor) -> None:
    """Write one adapter at `path` that equals `stack` at strength 1."""
    require_absent(path)
    sources = ", ".join(f"{adapter.name} at {strength:g}" for adapter, strength in stack.enabled.entries)
    card = create_adapter_card(targets, path.stem, f"Baked from {sources}.", stack.voice)
    write_adapter(path, _sum_deltas(stack, targets, monitor), card, targets)


def bake_model(stack: AdapterStack, output_directory: Path, targets: TargetModules, monitor: ProgressMonitor) -> None:
    """Write a copy of the model with `stack` merged in. Each changed tensor is rounded once, to its stored dtype."""
    model = targets.model
    if not model.capabilities.allows_derivatives:
        raise Refused(
            "This model's licence does not allow changed copies, as far as Timbrel knows: Vevo2's is "
            "CC BY-NC-ND 4.0. Bake the stack into an adapter instead."
        )
    require_absent(output_directory)
    if output_directory.resolve().is_relative_to(model.path.resolve()):
        raise Refused(f"{output_directory} is inside the model's own directory. Choose another output path.")
    deltas = _sum_deltas(stack, targets, monitor)
    _require_original_layout(deltas, targets)
    if model.language_model.lm_head is None:
        _remove_tied_head_delta(deltas, targets)
    with write_atomically(output_directory) as temporary_directory:
        shutil.copytree(model.path, temporary_directory, copy_function=shutil.copyfile)
        for component in {targets.get_component(path) for path in deltas}:
            weights_path = temporary_directory / component.directory / MODEL_WEIGHTS_FILE_NAME
            write_checkpoint(weights_path, _merge_into_checkpoint(component, deltas, targets, monitor))


def _sum_deltas(stack: AdapterStack, targets: TargetModules, monitor: ProgressMonitor) -> dict[str, Delta]:
    """Return the stack's total delta for each path. It stays low-rank where all terms are plain LoRAs."""
    terms_by_path: dict[str, list[tuple[float, Delta]]] = {}
    for adapter, strength in stack.enabled.entries:
        for path, delta in adapter.deltas.items():
            terms_by_path.setdefault(path, []).append((strength, delta))
    if not terms_by_path:
        raise Refused("There is nothing to bake: no adapter is enabled.")
    totals: dict[str, Delta] = {}
    for path, terms in terms_by_path.items():
        monitor.report_progress("Baking", len(totals) / len(terms_by_path))
        lora_terms = [(strength, delta) for strength, delta in terms if isinstance(delta, LoraDelta)]
        if len(lora_terms) == len(terms):
            lora_a, lora_b = concatenate_lora(lora_terms)
            totals[path] = LoraDelta(lora_a, lora_b, scale=1.0)
        else:
            base_weight = targets.read_base_weight(path)
            delta_weights = (strength * delta.get_delta_weight(base_weight) for strength, delta in terms)
            totals[path] = DenseDelta(reduce(torch.add, delta_weights))
    return totals


def _require_original_layout(deltas: Mapping[str, Delta], targets: TargetModules) -> None:
    """Raise `Refused` unless each component is one safetensors file that holds the changed tensors as they are."""
    model = targets.model
    has_original_files = all(
        component.mapper.checkpoint.path == model.path / component.directory / MODEL_WEIGHTS_FILE_NAME
        for component in model.components.values()
    )
    locations = [targets.checkpoint_locations[path] for path in deltas]
    has_original_tensors = all(component.mapper.has_original_layout(name) for component, name in locations)
    if not (has_original_files and has_original_tensors):
        raise Refused("This model is quantized or repacked. Bake into its original, or into an adapter.")


def _remove_tied_head_delta(deltas: dict[str, Delta], targets: TargetModules) -> None:
    """Remove the LM head's entry from `deltas`. Raises `Refused` unless it equals the embedding's."""
    tied_paths = deltas.keys() & {EMBEDDING_PATH, LM_HEAD_PATH}
    if not tied_paths:
        return
    if len(tied_paths) == 2:
        base_weight = targets.read_base_weight(LM_HEAD_PATH)
        head_delta = deltas.pop(LM_HEAD_PATH).get_delta_weight(base_weight)
        if torch.equal(head_delta, deltas[EMBEDDING_PATH].get_delta_weight(base_weight)):
            return
    raise Refused(
        "This stack changes the embedding and the LM head differently, but the model has one tensor for both."
    )


def _merge_into_checkpoint(
    component: Component, deltas: Mapping[str, Delta], targets: TargetModules, monitor: ProgressMonitor
) -> dict[str, torch.Tensor]:
    """Return all tensors of the checkpoint of `component`, with its entries of `deltas` added."""
    checkpoint = Checkpoint(targets.model.path / component.directory / MODEL_WEIGHTS_FILE_NAME)
    tensors = dict(checkpoint.iter_tensors(list(checkpoint.shapes)))
    for path, delta in deltas.items():
        monitor.raise_if_cancelled()
        target_component, name = targets.checkpoint_locations[path]
        if target_component is not component:
            continue
        base_weight = targets.read_base_weight(path)
        merged_weight = base_weight + delta.get_delta_weight(base_weight)
        stored_weight = tensors[name]
        if not merged_weight.abs().max() <= torch.finfo(stored_weight.dtype).max:
            raise Refused(OVERFLOW_MESSAGE)
        rounded_weight = round_stochastically_(merged_weight.contiguous(), stored_weight.dtype)
        tensors[name] = rounded_weight.to(stored_weight).view(stored_weight.shape)
    return tensors
