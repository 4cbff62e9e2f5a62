"""The window's persistent state and its schema in `window.json`.

The file is read before the first paint, so it is validated without pydantic, whose import and schema construction
would add about a quarter to the window's import time.
"""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from timbrel.types.request import DEFAULT_MODEL
from timbrel.types.stack import StackEntry
from timbrel.utils.files import write_atomically
from timbrel.utils.paths import get_data_directory

FORMAT_VERSION = 1
STACK_ENTRY_KEYS = {"path", "strength", "enabled"}


def _require_type(value: Any, *expected_types: type) -> Any:
    if not isinstance(value, expected_types):
        raise TypeError(f"expected one of {expected_types}, got {value!r}")
    return value


def _parse_stack_entry(record: Any) -> StackEntry:
    if unknown_keys := record.keys() - STACK_ENTRY_KEYS:
        raise ValueError(f"unknown stack entry keys: {sorted(unknown_keys)}")
    return StackEntry(
        path=_require_type(record["path"], str),
        strength=_require_type(record.get("strength", 1.0), int, float),
        enabled=_require_type(record.get("enabled", True), bool),
    )


def _parse_stack(records: Any) -> list[StackEntry]:
    return [_parse_stack_entry(record) for record in records]


def _parse_stacks_by_model(records_by_model: Any) -> dict[str, list[StackEntry]]:
    return {model: _parse_stack(records) for model, records in records_by_model.items()}


def _serialize_stack_entry(entry: StackEntry) -> dict[str, object]:
    return {"path": entry.path, "strength": entry.strength, "enabled": entry.enabled}


def _define_scalar(key: str, default: str | int | bool) -> Any:
    """Define a field that is stored under `key`, and whose value must have the type of `default`."""
    metadata = {"key": key, "parse": lambda value: _require_type(value, type(default))}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class WindowState:
    """What the window restores at start-up. Each field names its key in the file; the keys must never change."""

    text: str = _define_scalar("text", "")
    voice: str = _define_scalar("voice", "")  # empty: the stack's voice, or else the default
    lyrics: str = _define_scalar("lyrics", "")
    model: str = _define_scalar("model", DEFAULT_MODEL)
    page: str = _define_scalar("page", "say")
    project_name: str = _define_scalar("project", "")  # the name of the project's directory
    server_enabled: bool = _define_scalar("serving", False)
    seed: int = _define_scalar("seed", 1)
    quality: str = _define_scalar("quality", "")  # empty: the model's default
    stack: list[StackEntry] = field(default_factory=list, metadata={"key": "rack", "parse": _parse_stack})
    # The stacks of the models that are not loaded, by model.
    inactive_stacks: dict[str, list[StackEntry]] = field(
        default_factory=dict, metadata={"key": "other_racks", "parse": _parse_stacks_by_model}
    )
    regenerate_on_change: bool = _define_scalar("speak_on_change", False)
    library_visible: bool = _define_scalar("library_shown", False)
    last_shown_install_plan: str = _define_scalar("setup_seen", "")  # identifies the install plan that was last shown
    theme: str = _define_scalar("theme", "system")
    geometry: str = _define_scalar("geometry", "")  # Base64 of `QWidget.saveGeometry`
    allowed_hosts: str = _define_scalar("allowed_hosts", "")  # of the server, separated by spaces


def load_state(default_state: WindowState) -> WindowState:
    """Read the saved state, or return `default_state` if there is none.

    A file that is invalid or has another format version is renamed, so that the next save does not overwrite it.
    """
    path = _get_state_path()
    try:
        return _parse_state(json.loads(path.read_text(encoding="utf-8-sig")))
    except OSError:
        return default_state
    except ValueError, TypeError, KeyError, AttributeError:
        path.replace(path.with_suffix(".unreadable.json"))
        return default_state


def save_state(state: WindowState) -> None:
    """Write `state` atomically. Raises `Refused` on failure."""
    record = {"format": FORMAT_VERSION}
    for state_field in fields(state):
        record[state_field.metadata["key"]] = getattr(state, state_field.name)
    content = json.dumps(record, indent=1, default=_serialize_stack_entry)
    with write_atomically(_get_state_path()) as temporary_path:
        temporary_path.write_text(content, encoding="utf-8")


def save_changes(state: WindowState, previous_state: WindowState) -> None:
    """Save the fields of `state` that differ from `previous_state`, and keep what other windows saved in the rest."""
    changes = {name: value for name, value in vars(state).items() if value != getattr(previous_state, name)}
    save_state(replace(load_state(state), **changes))


def _parse_state(record: Any) -> WindowState:
    """Validate a decoded state file. Only `format` and `rack` are required, and unknown keys are ignored."""
    if record["format"] != FORMAT_VERSION:
        raise ValueError(f"`format` must be {FORMAT_VERSION}, got {record['format']!r}")
    if "rack" not in record:
        raise KeyError("rack")
    values = {}
    for state_field in fields(WindowState):
        key = state_field.metadata["key"]
        if key in record:
            values[state_field.name] = state_field.metadata["parse"](record[key])
    return WindowState(**values)


def _get_state_path() -> Path:
    return get_data_directory() / "window.json"
