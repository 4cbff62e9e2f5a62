"""Adapters and adapter stacks. Both are immutable, and are identified by a digest of their content."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from timbrel.adapters.deltas import Delta, LoraDelta
from timbrel.library.adapter_metadata import AdapterCard
from timbrel.library.adapters import to_adapter_reference
from timbrel.types.stack import StackEntry
from timbrel.types.voice import VoiceClip


@dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded adapter, whose deltas have been validated against one model."""

    name: str
    deltas: Mapping[str, Delta]  # by path, as `TargetModules` defines it
    targets_signature: int  # of the `TargetModules` that it was validated against
    notes: tuple[str, ...] = ()  # the assumptions made while loading it
    card: AdapterCard | None = None
    path: Path | None = None  # that it was read from
    component_names: tuple[str, ...] = ()  # of the model components that it changes

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the deltas, which does not depend on the file format. The history stores it."""
        hasher = hashlib.sha256()
        for path, delta in sorted(self.deltas.items()):
            for item in (path, *delta.iter_digest_items()):
                hasher.update(item.encode() if isinstance(item, str) else item.cpu().contiguous().numpy().data)
        return hasher.hexdigest()

    @cached_property
    def lora_deltas(self) -> dict[str, LoraDelta]:
        return {path: delta for path, delta in self.deltas.items() if isinstance(delta, LoraDelta)}

    @cached_property
    def non_lora_paths(self) -> frozenset[str]:
        return frozenset(self.deltas.keys() - self.lora_deltas.keys())

    @property
    def voice(self) -> VoiceClip | None:
        return self.card.voice if self.card else None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for delta in self.deltas.values() for tensor in delta.tensors)

    @property
    def summary(self) -> str:
        """A one-line description, such as "AR and flow models · rank 4 · 42 matrices"."""
        model_noun = "models" if len(self.component_names) > 1 else "model"
        components = f"{' and '.join(self.component_names)} {model_noun}"
        details = [components[0].upper() + components[1:]]
        if ranks := {delta.rank for delta in self.lora_deltas.values()}:
            details.append(f"rank {min(ranks)}" if len(ranks) == 1 else f"ranks {min(ranks)} to {max(ranks)}")
        details += sorted({self.deltas[path].format_name for path in self.non_lora_paths})
        matrix_noun = "matrix" if len(self.deltas) == 1 else "matrices"
        details.append(f"{len(self.deltas)} {matrix_noun}")
        return " · ".join(details)


@dataclass(frozen=True, order=True)
class ScaledAdapter:
    """An adapter at a strength. Instances compare and sort by digest, then by strength."""

    digest: str
    strength: float
    adapter: Adapter = field(compare=False)


@dataclass(frozen=True, eq=False)
class AdapterStack:
    """An ordered list of `(adapter, strength)` entries. Stacks are equal if their digests are."""

    entries: tuple[tuple[Adapter, float], ...] = ()

    @cached_property
    def digest(self) -> str:
        entry_keys = [(adapter.digest, strength) for adapter, strength in self.entries]
        return hashlib.sha256(repr(entry_keys).encode()).hexdigest()

    @property
    def voice_adapter(self) -> Adapter | None:
        """The adapter with the highest positive strength among those that include a voice."""
        candidates = [(adapter, strength) for adapter, strength in self.entries if strength > 0 and adapter.voice]
        if not candidates:
            return None
        adapter, _ = max(candidates, key=lambda entry: entry[1])
        return adapter

    @property
    def voice(self) -> VoiceClip | None:
        adapter = self.voice_adapter
        return adapter.voice if adapter else None

    @property
    def enabled(self) -> "AdapterStack":
        """The stack without its entries at strength 0."""
        return AdapterStack(tuple((adapter, strength) for adapter, strength in self.entries if strength))

    def to_stored_entries(self) -> tuple[StackEntry, ...]:
        """Return the enabled entries as file references. An adapter that has no path gets an empty reference."""
        return tuple(
            StackEntry(to_adapter_reference(adapter.path) if adapter.path else "", strength)
            for adapter, strength in self.enabled.entries
        )

    def overlay_on(self, base_stack: "AdapterStack") -> "AdapterStack":
        """Combine both stacks. An adapter that is enabled in this stack replaces its entries in `base_stack`."""
        enabled_digests = {adapter.digest for adapter, _ in self.enabled.entries}
        inherited_entries = tuple(
            (adapter, strength) for adapter, strength in base_stack.entries if adapter.digest not in enabled_digests
        )
        return AdapterStack(inherited_entries + self.entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AdapterStack) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def get_lora_terms(adapters: Sequence[ScaledAdapter], path: str) -> list[tuple[float, LoraDelta]]:
    """Return `(strength, delta)` for each adapter that has a plain LoRA at `path`."""
    return [
        (scaled.strength, scaled.adapter.lora_deltas[path]) for scaled in adapters if path in scaled.adapter.lora_deltas
    ]


def get_non_lora_terms(adapters: Sequence[ScaledAdapter], path: str) -> list[tuple[float, Delta]]:
    """Return `(strength, delta)` for each adapter that has any other delta at `path`."""
    return [
        (scaled.strength, scaled.adapter.deltas[path]) for scaled in adapters if path in scaled.adapter.non_lora_paths
    ]
