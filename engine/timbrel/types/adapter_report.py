"""The effect of an adapter on each layer, as plain numbers that any interface can draw.

An effect is the change in a layer's output at strength 1, as a fraction of that output.
"""

import re
from dataclasses import dataclass

BLOCK_MODULE_PATTERN = re.compile(r"(?:^|\.)(?:layers|convnext)\.(?P<index>\d+)\.(?:self_attn\.|mlp\.)?(?P<name>.+)")
MIN_SIGNIFICANT_EFFECT = 0.002  # about the rounding error of a 16-bit weight


@dataclass(frozen=True)
class HeatMap:
    """The effects on one component of the model."""

    component: str
    block_effects: dict[str, list[float | None]]  # by module name, then block index; None where nothing is adapted
    other_effects: dict[str, float]  # by path, for the modules outside the blocks


@dataclass(frozen=True)
class AdapterReport:
    """The result of inspecting an adapter."""

    name: str
    summary: str
    notes: tuple[str, ...]
    heat_maps: tuple[HeatMap, ...]
    layers: dict[str, float]  # effects by module path

    @property
    def max_effect(self) -> float:
        return max(self.layers.values())

    @property
    def verdict(self) -> str:
        if self.max_effect < MIN_SIGNIFICANT_EFFECT:
            return (
                "It does next to nothing: at strength 1, no layer's output changes by as much as "
                f"{MIN_SIGNIFICANT_EFFECT:.1%}."
            )
        max_effect_path = max(self.layers, key=lambda path: self.layers[path])
        median_effect = sorted(self.layers.values())[len(self.layers) // 2]
        return (
            f"At strength 1 it changes a typical layer's output by {median_effect:.1%}. "
            f"The most is {self.max_effect:.1%}, in {max_effect_path}."
        )


def build_heat_map(component: str, block_count: int, effects_by_path: dict[str, float]) -> HeatMap:
    """Arrange the effects on one component by module name and block index."""
    block_effects: dict[str, list[float | None]] = {}
    other_effects = {}
    for path, effect in effects_by_path.items():
        if match := BLOCK_MODULE_PATTERN.search(path):
            row = block_effects.setdefault(match["name"], [None] * block_count)
            row[int(match["index"])] = effect
        else:
            other_effects[path] = effect
    return HeatMap(component, block_effects, other_effects)
