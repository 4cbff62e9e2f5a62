"""The stored form of an adapter stack."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StackEntry:
    """One adapter of a stored stack."""

    path: str  # an adapter reference, as `library.adapters.to_adapter_reference` returns it
    strength: float = 1.0
    enabled: bool = True
    digest: str = field(default="", compare=False)  # of the adapter's content when a voice or stack was saved
