"""Measures an adapter's effect on each layer, using the activations that the base model has on real speech."""

import torch
from torch import Tensor

from timbrel.adapters.stack import Adapter
from timbrel.layers.basic import Linear
from timbrel.loader.weight_mapper import get_linear_paths
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import EncodedReference
from timbrel.types.adapter_report import AdapterReport, build_heat_map
from timbrel.utils.progress import ProgressMonitor


def inspect_adapter(
    context: InferenceContext, adapter: Adapter, reference: EncodedReference, monitor: ProgressMonitor
) -> AdapterReport:
    """Report the relative change that `adapter` makes to each layer's output. Requires the engine lock."""
    targets = context.targets
    unordered_effects = _measure_effects(context, adapter, reference, monitor)
    effects = {path: unordered_effects[path] for path in targets.active_weights if path in unordered_effects}
    heat_maps = []
    for component_name in adapter.component_names:
        component = context.model.components[component_name]
        component_effects = {path: effects[path] for path in effects if targets.get_component(path) is component}
        heat_maps.append(build_heat_map(component_name, component.layer_count, component_effects))
    return AdapterReport(adapter.name, adapter.summary, adapter.notes, tuple(heat_maps), effects)


@torch.inference_mode()
def _measure_effects(
    context: InferenceContext, adapter: Adapter, reference: EncodedReference, monitor: ProgressMonitor
) -> dict[str, float]:
    """Return |ΔW x| / |W x| by path, or |ΔW| / |W| for a tensor that is not the weight of a linear layer."""
    effects: dict[str, float] = {}
    paths_by_layer: dict[Linear, list[str]] = {}
    for component in context.targets.components:
        paths_by_layer |= get_linear_paths(component.module)

    def measure_effect(path: str, inputs: Tensor | None) -> None:
        monitor.report_progress("Inspecting", len(effects) / len(adapter.deltas))
        base = context.targets.get_float32_weight(path)
        delta = adapter.deltas[path].get_delta_weight(base)
        if inputs is not None:
            activations = inputs.flatten(0, -2).float()
            base = activations @ base.T
            delta = activations @ delta.T
        effects[path] = float(delta.norm() / (base.norm() or delta.norm() or 1))

    def on_layer_input(layer: Linear, inputs: tuple[Tensor, ...]) -> None:
        for path in adapter.deltas.keys() & paths_by_layer[layer]:
            measure_effect(path, inputs[0])

    with context.disable_adapters():
        hooks = [layer.register_forward_pre_hook(on_layer_input) for layer in paths_by_layer]
        try:
            context.runner.run_eager_forward(reference, adapter.component_names)
        finally:
            for hook in hooks:
                hook.remove()
        for path in adapter.deltas.keys() - effects.keys():
            measure_effect(path, None)
    return effects
