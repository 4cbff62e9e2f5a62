"""Merging a stack into the active weights: active = base + Σ strength · delta, in float32, rounded once."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from timbrel.adapters.deltas import concatenate_lora
from timbrel.adapters.rounding import round_stochastically_
from timbrel.adapters.stack import AdapterStack, ScaledAdapter, get_lora_terms, get_non_lora_terms
from timbrel.adapters.targets import TargetModules
from timbrel.adapters.unmerged import build_unmerged_lora
from timbrel.errors import Refused

CPU_CHUNK_ELEMENTS = 200_000  # a chunk of this size stays in the cache while it is upcast, updated and rounded
OVERFLOW_MESSAGE = "These adapters make weights too large to store. Lower their strengths."


@dataclass(frozen=True, eq=False)
class MergeTarget:
    """A dense weight that the model computes with, and a copy of it without any adapter."""

    path: str
    active_weight: Tensor
    base_weight: Tensor


# Rewrites the active weights, and returns whether all of them are finite.
type MergeFunction = Callable[[Sequence[MergeTarget], Sequence[ScaledAdapter]], bool]


class AdapterMerger:
    """Applies stacks to a model in place, so that the addresses of its weights never change.

    The base of a dense weight is copied when an adapter first targets it. A quantized layer is never rewritten: it
    gets new unmerged LoRA weights instead.
    """

    def __init__(self, targets: TargetModules, merge_function: MergeFunction) -> None:
        self.stack = AdapterStack()
        self._targets = targets
        self._merge_function = merge_function
        self._merge_targets: dict[str, MergeTarget] = {}

    @property
    def base_bytes(self) -> int:
        """The memory that the copies of base weights occupy."""
        return sum(target.base_weight.nbytes for target in self._merge_targets.values())

    def release_unused_base_weights(self) -> None:
        """Free the copies of the base weights that the active stack does not change."""
        active_paths = _collect_paths(_sort_adapters(self.stack))
        self._merge_targets = {path: target for path, target in self._merge_targets.items() if path in active_paths}

    def merge(self, stack: AdapterStack) -> Collection[str]:
        """Activate `stack`, and return the paths that were rewritten. On any error the old stack stays active."""
        old_adapters = _sort_adapters(self.stack)
        new_adapters = _sort_adapters(stack)
        removed = Counter(old_adapters) - Counter(new_adapters)
        added = Counter(new_adapters) - Counter(old_adapters)
        changed_paths = _collect_paths([*removed, *added])

        # The large allocations come before the first write, so that a rollback needs none.
        with torch.inference_mode(False):  # training may need a gradient through the LM head
            self._targets.untie_lm_head_if_targeted(changed_paths)
        merge_targets = self._prepare_merge_targets(changed_paths)
        new_loras = {
            layer: build_unmerged_lora(layer, shard_paths, new_adapters)
            for layer, shard_paths in self._targets.quantized_layers.items()
            if changed_paths.keys() & shard_paths
        }
        old_loras = {layer: layer.unmerged_lora for layer in new_loras}

        try:
            if merge_targets and not self._merge_function(merge_targets, new_adapters):
                raise Refused(OVERFLOW_MESSAGE)
            for layer, new_lora in new_loras.items():
                layer.set_unmerged_lora(new_lora)
            self.stack = stack
        except BaseException:
            self._merge_function(merge_targets, old_adapters)
            for layer, old_lora in old_loras.items():
                layer.set_unmerged_lora(old_lora)
            raise
        return changed_paths

    def _prepare_merge_targets(self, paths: Collection[str]) -> list[MergeTarget]:
        """Return the dense weights among `paths`, copying the base of any that has no copy yet."""
        active_weights = self._targets.active_weights
        dense_paths = [path for path in paths if not active_weights[path].is_meta]
        for path in dense_paths:
            if path not in self._merge_targets:
                self._merge_targets[path] = MergeTarget(path, active_weights[path], active_weights[path].clone())
        return [self._merge_targets[path] for path in dense_paths]


@torch.inference_mode()
def merge_matrices(targets: Sequence[MergeTarget], adapters: Sequence[ScaledAdapter]) -> bool:
    """Recompute each target's active weight from its base and `adapters`. Returns whether all results are finite."""
    range_checks = [is_in_range for target in targets for is_in_range in _merge_matrix(target, adapters)]
    return not range_checks or bool(torch.stack(range_checks).all())


def _merge_matrix(target: MergeTarget, adapters: Sequence[ScaledAdapter]) -> list[Tensor]:
    """Recompute one active weight. Returns boolean scalars, which are all true unless it overflowed."""
    lora_terms = get_lora_terms(adapters, target.path)
    non_lora_terms = get_non_lora_terms(adapters, target.path)
    active_weight = target.active_weight
    weight = target.base_weight
    if not lora_terms and not non_lora_terms:
        active_weight.copy_(weight)
        return []
    if non_lora_terms:
        base_weight = weight.float()
        weight = sum(
            (strength * delta.get_delta_weight(base_weight) for strength, delta in non_lora_terms), base_weight
        )

    limits = torch.finfo(active_weight.dtype)
    may_overflow = True
    if lora_terms:
        lora_a, lora_b = concatenate_lora(lora_terms)
        if lora_b.is_cpu and not non_lora_terms:
            # A delta below the dtype's largest ULP cannot overflow a trained weight, which saves a pass.
            may_overflow = not lora_b.abs().sum(1).max() * lora_a.abs().max() < limits.max * limits.eps / 4

    row_count, column_count = active_weight.shape
    chunk_rows = max(1, CPU_CHUNK_ELEMENTS // column_count) if active_weight.is_cpu else row_count
    range_checks = []
    for start_row in range(0, row_count, chunk_rows):
        rows = slice(start_row, start_row + chunk_rows)
        merged = weight[rows].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if lora_terms:
            merged.addmm_(lora_b[rows], lora_a)
        if may_overflow:
            range_checks.append(merged.abs().max() <= limits.max)
        active_weight[rows] = round_stochastically_(merged, active_weight.dtype, start_row * column_count)
    return range_checks


def _sort_adapters(stack: AdapterStack) -> list[ScaledAdapter]:
    """Return the enabled adapters in a canonical order, so that the order of a stack cannot affect rounding."""
    return sorted(ScaledAdapter(adapter.digest, strength, adapter) for adapter, strength in stack.entries if strength)


def _collect_paths(adapters: Sequence[ScaledAdapter]) -> dict[str, None]:
    """Return the paths that `adapters` change, as an ordered set."""
    return dict.fromkeys(path for scaled in adapters for path in scaled.adapter.deltas)
