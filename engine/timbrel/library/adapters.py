"""The adapter library: the built-in adapters, those in the data directory, and those in a watched directory."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from timbrel.errors import Refused
from timbrel.library.adapter_files import find_adapter_files, get_adapter_name, get_adapter_root, is_adapter_path
from timbrel.library.adapter_metadata import CARD_FILE_NAME, VOICE_FILE_NAME, AdapterCard, read_card
from timbrel.utils.archives import is_archive, require_zip_suffix, write_archive
from timbrel.utils.files import (
    find_unused_path,
    sanitize_file_stem,
    write_atomically,
    write_json,
)
from timbrel.utils.paths import ASSETS_DIRECTORY, PathLike, expand_user_path, get_data_directory
from timbrel.utils.validation import read_record

BUILT_IN_ADAPTERS_DIRECTORY = ASSETS_DIRECTORY / "starter" / "adapters"
SETTINGS_FILE_NAME = "library.json"
FORMAT_VERSION = 1


class LibrarySettingsJson(TypedDict):
    """The content of `library.json`."""

    format: object
    watched: NotRequired[str | bool | None]  # a directory; any false value means none


@dataclass(frozen=True)
class AdapterEntry:
    """An adapter in the library, which has not been loaded."""

    path: Path
    card: AdapterCard | None

    @property
    def name(self) -> str:
        return self.card.name if self.card else get_adapter_name(self.path)

    @property
    def description(self) -> str:
        return self.card.description if self.card else ""

    def matches_query(self, query: str) -> bool:
        """Return whether the name, the description and the file name contain every word of `query`."""
        search_text = f"{self.name} {self.description} {self.path.name}".casefold()
        return all(word in search_text for word in query.casefold().split())


def get_library_directory() -> Path:
    return get_data_directory() / "adapters"


def get_watched_directory() -> Path | None:
    settings_path = get_data_directory() / SETTINGS_FILE_NAME
    if not settings_path.exists():
        return None
    directory = read_record(LibrarySettingsJson, settings_path, FORMAT_VERSION).get("watched")
    return Path(str(directory)) if directory else None


def set_watched_directory(directory: Path | None) -> None:
    """Include the adapters of `directory` in the library, in place of any that was watched before."""
    if directory and not directory.is_dir():
        raise Refused(f"There is no directory {directory}.")
    values: LibrarySettingsJson = {"format": FORMAT_VERSION, "watched": str(directory.resolve()) if directory else None}
    write_json(get_data_directory() / SETTINGS_FILE_NAME, values)


def list_search_directories() -> list[Path]:
    directories = [get_library_directory(), get_watched_directory(), BUILT_IN_ADAPTERS_DIRECTORY]
    return [directory for directory in dict.fromkeys(directories) if directory]


def list_adapters() -> list[AdapterEntry]:
    """List the library from file names and cards alone. Compatibility with a model is checked on loading."""
    entries = []
    for directory in list_search_directories():
        for path in sorted(directory.glob("[!.]*"), key=lambda path: path.name.casefold()):
            with contextlib.suppress(OSError):
                if is_adapter_path(path):
                    entries.append(AdapterEntry(path, _try_read_card(path)))
    return entries


def find_adapter(adapter: PathLike) -> Path:
    """Resolve a path or, if nothing exists there, a name in the library. The result may not exist."""
    path = expand_user_path(adapter)
    if os.path.lexists(path) or len(path.parts) != 1:
        return path
    name = path.name.casefold()
    entries = list_adapters()
    matches = [entry for entry in entries if get_adapter_name(entry.path).casefold() == name]
    if not matches:
        matches = [entry for entry in entries if entry.name.casefold() == name]
    if len(matches) > 1:
        alternatives = " or ".join(str(entry.path) for entry in matches)
        raise Refused(f"“{path}” could be {alternatives}. Give its path.")
    return matches[0].path if matches else path


def to_adapter_reference(path: Path) -> str:
    """Convert `path` to the string that a stack stores, which stays valid if Timbrel or its data directory moves."""
    path = path.absolute()
    for prefix, directory in _get_reference_roots().items():
        if path.is_relative_to(directory):
            return prefix + path.relative_to(directory).as_posix()
    return str(path)


def resolve_adapter_reference(reference: str) -> Path:
    """Convert the result of `to_adapter_reference` back to an absolute path."""
    for prefix, directory in _get_reference_roots().items():
        if reference.startswith(prefix):
            return directory / reference.removeprefix(prefix)
    return Path(reference).absolute()


def collect_adapter_files(path: Path) -> dict[str, Path]:
    """Return the files of an adapter by their paths relative to its root, without any unrelated siblings."""
    try:
        file_paths = [file_path for adapter_file in find_adapter_files(path) for file_path in adapter_file.paths]
    except Refused as error:
        raise Refused(f"Cannot use the adapter {path}: {error}") from error
    root = get_adapter_root(path)
    if not root.is_dir():
        return {path.name: path}
    if (root / CARD_FILE_NAME).is_file():
        file_paths += [root / name for name in (CARD_FILE_NAME, VOICE_FILE_NAME) if (root / name).is_file()]
    return {file_path.relative_to(root).as_posix(): file_path for file_path in file_paths}


def add_to_library(path: Path, name: str = "") -> Path:
    """Copy an adapter into the library and return the copy, or return an identical adapter that is already there."""
    source_files = collect_adapter_files(path)
    if duplicate_path := _find_duplicate(source_files.values()):
        return duplicate_path
    is_single_file = not get_adapter_root(path).is_dir()
    stem = sanitize_file_stem(name or get_adapter_name(path))
    library_path = find_unused_path(get_library_directory(), stem, path.suffix if is_single_file else "")
    with write_atomically(library_path) as temporary_path:
        for relative_path, source_path in source_files.items():
            destination = temporary_path if is_single_file else temporary_path / relative_path
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_path, destination)
    return library_path


def export_adapter_archive(path: Path, output_path: Path) -> None:
    """Write the adapter at `path` as one zip file."""
    require_zip_suffix(output_path)
    if is_archive(path):
        with write_atomically(output_path) as temporary_path:
            shutil.copyfile(path, temporary_path)
    else:
        write_archive(output_path, collect_adapter_files(path))


def _find_duplicate(file_paths: Collection[Path]) -> Path | None:
    """Return the library adapter whose files have the same contents as `file_paths`, if there is one."""
    for entry in list_adapters():
        with contextlib.suppress(Refused, OSError):
            entry_paths = collect_adapter_files(entry.path).values()
            if len(entry_paths) != len(file_paths):
                continue
            path_pairs = zip(file_paths, entry_paths, strict=True)
            if all(filecmp.cmp(file_path, entry_path, shallow=False) for file_path, entry_path in path_pairs):
                return entry.path
    return None


def _get_reference_roots() -> dict[str, Path]:
    return {"built-in:": BUILT_IN_ADAPTERS_DIRECTORY, "library:": get_library_directory().absolute()}


def _try_read_card(path: Path) -> AdapterCard | None:
    try:
        return read_card(path)
    except Refused:  # loading the adapter reports the error
        return None
