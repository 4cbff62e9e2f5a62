"""The inputs and environment of a take, from which it can be generated again."""

from dataclasses import dataclass

from timbrel.types.request import Request
from timbrel.types.stack import StackEntry


@dataclass(frozen=True)
class GenerationRecord:
    """Everything needed to reproduce a take. `request` embeds its voice clips, so the record outlives their files."""

    request: Request
    voice: str  # the display name
    adapters: tuple[StackEntry, ...]
    adapter_names: tuple[str, ...]
    stack_digest: str
    model: str  # a model name or a directory
    model_fingerprint: str
    device: str
    dtype: str  # as requested, so it may be "auto"

    @property
    def stack_description(self) -> str:
        named_entries = zip(self.adapter_names, self.adapters, strict=True)
        return ", ".join(f"{name} {entry.strength:g}" for name, entry in named_entries)
