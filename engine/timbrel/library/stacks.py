"""Saved stacks: one JSON file each, exported as a zip file that includes their adapters."""

import contextlib
import json
import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from timbrel.errors import Refused, format_truncated_list
from timbrel.library.adapter_files import get_adapter_name, get_adapter_root
from timbrel.library.adapter_metadata import MAX_NAME_CHARS
from timbrel.library.adapters import (
    add_to_library,
    collect_adapter_files,
    resolve_adapter_reference,
    to_adapter_reference,
)
from timbrel.library.content_digests import pin_adapters, require_unchanged_adapters
from timbrel.library.serialization import StackEntryJson, deserialize_stack, serialize_stack
from timbrel.types.stack import StackEntry
from timbrel.utils.archives import extract_archive, is_archive, require_zip_suffix, write_archive
from timbrel.utils.files import find_unused_path, sanitize_file_stem, write_json
from timbrel.utils.paths import get_data_directory
from timbrel.utils.validation import read_record

FORMAT_VERSION = 1
MANIFEST_FILE_NAME = "timbrel-stack.json"
SHORTCUT_KEYS = range(1, 10)
MAX_NAMES_IN_ERROR = 10
COPY_SUFFIX_CHARS = 6  # reserved for the number that makes an imported name unique


class SavedStackJson(TypedDict):
    """The content of a saved stack's file, and of an exported stack's manifest."""

    format: object
    name: str
    entries: list[StackEntryJson]
    key: object  # anything but a valid shortcut is read as None


@dataclass(frozen=True)
class SavedStack:
    """An adapter stack that the user has named."""

    name: str
    entries: tuple[StackEntry, ...]
    shortcut_key: int | None = None  # the digit that selects the stack in the window

    @property
    def adapters(self) -> list[tuple[Path, float]]:
        """The enabled adapters with their strengths. Raises `Refused` if one has changed since the stack was saved."""
        self.require_unchanged()
        return resolve_enabled_adapters(self.entries)

    def require_unchanged(self) -> None:
        """Raise `Refused` if an enabled adapter has changed since the stack was saved."""
        require_unchanged_adapters(self.entries, f"the stack “{self.name}”")


def resolve_enabled_adapters(entries: Sequence[StackEntry]) -> list[tuple[Path, float]]:
    """Return the path and the strength of each enabled entry."""
    return [(resolve_adapter_reference(entry.path), entry.strength) for entry in entries if entry.enabled]


def validate_name(owner: str, name: str) -> str:
    """Return `name` with its whitespace normalized. `owner` starts the error message, as in "A stack's"."""
    name = " ".join(name.split())
    if not 0 < len(name) <= MAX_NAME_CHARS or not name.isprintable():
        raise Refused(f"{owner} name must have from 1 to {MAX_NAME_CHARS} printable characters.")
    return name


def list_saved_stacks() -> list[SavedStack]:
    """List the saved stacks by shortcut key, and then by name."""
    stacks = _load_stacks_by_path().values()
    return sorted(stacks, key=lambda stack: (stack.shortcut_key or math.inf, stack.name.casefold()))


def find_stack(name: str) -> SavedStack:
    """Return the saved stack called `name`, in any case. Raises `Refused` if there is none."""
    stacks_by_path = _load_stacks_by_path()
    if path := _find_stack_path(stacks_by_path, name):
        return stacks_by_path[path]
    if not stacks_by_path:
        raise Refused(f"There is no stack “{name}”. None has been saved.")
    names = format_truncated_list([stack.name for stack in list_saved_stacks()], MAX_NAMES_IN_ERROR)
    raise Refused(f"There is no stack “{name}”. There are: {names}.")


def save_stack(name: str, entries: Sequence[StackEntry]) -> SavedStack:
    """Save a stack. It replaces one of the same name and inherits its shortcut key, or takes the first free key."""
    name = validate_name("A stack's", name)
    stacks_by_path = _load_stacks_by_path()
    path = _find_stack_path(stacks_by_path, name)
    shortcut_key = stacks_by_path[path].shortcut_key if path else None
    if shortcut_key is None:
        assigned_keys = {stack.shortcut_key for stack in stacks_by_path.values()}
        shortcut_key = next((key for key in SHORTCUT_KEYS if key not in assigned_keys), None)
    if path is None:
        path = find_unused_path(_get_stacks_directory(), sanitize_file_stem(name), ".json")
    stack = SavedStack(name, pin_adapters(entries), shortcut_key)
    write_json(path, _serialize_saved_stack(stack))
    return stack


def remove_stack(name: str) -> None:
    """Delete a saved stack, but not its adapters. Raises `Refused` if there is none called `name`."""
    stack = find_stack(name)
    if path := _find_stack_path(_load_stacks_by_path(), stack.name):
        path.unlink()


def export_stack(stack: SavedStack, output_path: Path) -> None:
    """Write `stack` and its adapters to one zip file."""
    require_zip_suffix(output_path)
    stack.require_unchanged()
    contents: dict[str, Path | bytes] = {}
    archive_entries = []
    for number, entry in enumerate(stack.entries, 1):
        adapter_path = resolve_adapter_reference(entry.path)
        archive_path = f"{number}/{sanitize_file_stem(get_adapter_name(adapter_path))}"
        for relative_path, file_path in collect_adapter_files(adapter_path).items():
            contents[f"{archive_path}/{relative_path}"] = file_path
        if not get_adapter_root(adapter_path).is_dir():
            archive_path = f"{archive_path}/{adapter_path.name}"
        archive_entries.append(replace(entry, path=archive_path, digest=""))
    manifest = _serialize_saved_stack(SavedStack(stack.name, tuple(archive_entries)))
    contents[MANIFEST_FILE_NAME] = json.dumps(manifest, indent=1).encode()
    write_archive(output_path, contents)


def is_exported_stack(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        if is_archive(path):
            with zipfile.ZipFile(path) as archive:
                return any(name.rpartition("/")[2] == MANIFEST_FILE_NAME for name in archive.namelist())
    return False


def import_stack(path: Path) -> SavedStack:
    """Save an exported stack, and add its adapters to the library. A different stack keeps a name that it has."""
    try:
        stack = _import_adapters(path)
    except (Refused, OSError) as error:
        raise Refused(f"Cannot import {path}: {error}") from error
    return save_stack(_choose_import_name(stack), stack.entries)


def _import_adapters(archive_path: Path) -> SavedStack:
    """Copy the adapters of an exported stack into the library, and return the stack with references to the copies."""
    if not archive_path.exists():
        raise Refused("there is no such file.")
    if not is_exported_stack(archive_path):
        raise Refused("it is not a stack that Timbrel exported.")
    with extract_archive(archive_path) as directory:
        stack = _read_stack(directory / MANIFEST_FILE_NAME, MANIFEST_FILE_NAME)
        adapter_paths = [(directory / entry.path).resolve() for entry in stack.entries]
        if not all(path.is_relative_to(directory.resolve()) and path.exists() for path in adapter_paths):
            raise Refused("it lists an adapter that it does not hold.")
        entries = tuple(
            replace(entry, path=to_adapter_reference(add_to_library(adapter_path)))
            for entry, adapter_path in zip(stack.entries, adapter_paths, strict=True)
        )
    return replace(stack, entries=entries)


def _choose_import_name(stack: SavedStack) -> str:
    """Return the name of `stack`, with a number appended if a stack with other entries has that name."""
    stacks_by_path = _load_stacks_by_path()
    name = stack.name
    copy_number = 1
    while path := _find_stack_path(stacks_by_path, name):
        if stacks_by_path[path].entries == stack.entries:
            break
        copy_number += 1
        name = f"{stack.name[: MAX_NAME_CHARS - COPY_SUFFIX_CHARS]} {copy_number}"
    return name


def _get_stacks_directory() -> Path:
    return get_data_directory() / "stacks"


def _load_stacks_by_path() -> dict[Path, SavedStack]:
    """Read all saved stacks. An unreadable file is skipped, and so is never overwritten."""
    stacks_by_path = {}
    for path in sorted(_get_stacks_directory().glob("*.json")):
        with contextlib.suppress(Refused):
            stacks_by_path[path] = _read_stack(path, path)
    return stacks_by_path


def _find_stack_path(stacks_by_path: dict[Path, SavedStack], name: str) -> Path | None:
    folded_name = name.strip().casefold()
    return next((path for path, stack in stacks_by_path.items() if stack.name.casefold() == folded_name), None)


def _serialize_saved_stack(stack: SavedStack) -> SavedStackJson:
    return {
        "format": FORMAT_VERSION,
        "name": stack.name,
        "entries": serialize_stack(stack.entries),
        "key": stack.shortcut_key,
    }


def _read_stack(path: Path, source: object) -> SavedStack:
    values = read_record(SavedStackJson, path, FORMAT_VERSION, source)
    shortcut_key = next((key for key in SHORTCUT_KEYS if key == values["key"]), None)
    return SavedStack(values["name"], deserialize_stack(values["entries"]), shortcut_key)
