"""Helpers for combo boxes that offer the current adapter stack as a choice."""

from collections.abc import Sequence

from timbrel.library.adapter_files import get_adapter_name
from timbrel.library.stacks import resolve_enabled_adapters
from timbrel.types.stack import StackEntry


def filter_active_entries(entries: Sequence[StackEntry]) -> tuple[StackEntry, ...]:
    """Return the entries that are enabled and have a nonzero strength."""
    return tuple(entry for entry in entries if entry.enabled and entry.strength)


def format_stack_label(entries: Sequence[StackEntry]) -> str:
    """Format the name and strength of each enabled adapter, as in "deeper 1, brighter 0.5"."""
    return ", ".join(f"{get_adapter_name(path)} {strength:g}" for path, strength in resolve_enabled_adapters(entries))
