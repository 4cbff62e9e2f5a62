"""Atomic writes, file system checks, and JSON files."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from timbrel.errors import Refused, TimbrelError, UnusableFileError

MAX_JSON_BYTES = 64 * 2**20
MAX_FILE_STEM_CHARS = 48
SCRATCH_PREFIX = ".timbrel-"
WINDOWS_DEVICE_NAME_PATTERN = r"(?i)con|prn|aux|nul|com\d|lpt\d"

type JsonObject = dict[str, Any]


@contextmanager
def write_atomically(path: Path, *, create_parents: bool = True, follow_symlinks: bool = False) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or a directory, then rename it to `path`.

    The temporary path does not exist yet. It is in a hidden directory beside the destination, which the block may
    also use for scratch files. If the block raises, `path` is unchanged. With `follow_symlinks`, the target of a link
    is replaced instead of the link. An `OSError`, including one from the block, is raised as `Refused`.
    """
    with _translate_write_errors(path):
        destination = path.resolve() if follow_symlinks else path
        if create_parents:
            destination.parent.mkdir(parents=True, exist_ok=True)
        with _create_scratch_directory(destination.parent) as scratch_directory:
            temporary_path = scratch_directory / "new"
            yield temporary_path
            commit_write(temporary_path, destination)


def commit_write(temporary_path: Path, path: Path) -> None:
    """Flush the file or directory at `temporary_path` to disk and rename it to `path`. Raises `OSError`."""
    for file_path in filter(Path.is_file, [temporary_path, *temporary_path.rglob("*")]):
        with file_path.open("r+b") as file:
            os.fsync(file.fileno())
    if not (temporary_path.is_dir() and path.is_dir()):
        temporary_path.replace(path)
        return
    # No operating system renames a directory over one that has files.
    with _create_scratch_directory(path.parent) as scratch_directory:
        previous_path = path.replace(scratch_directory / "old")
        try:
            temporary_path.replace(path)
        except BaseException:
            previous_path.replace(path)
            raise


def create_directory(directory: Path) -> Path:
    """Create `directory` and its parents if they are missing, and return it. Raises `Refused` on failure."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(f"Cannot create the directory {directory}: {error.strerror}.") from error
    return directory


def require_absent(path: Path) -> None:
    """Raise `Refused` if `path` exists, unless it is an empty directory."""
    is_empty_directory = path.is_dir() and not any(path.iterdir())
    if os.path.lexists(path) and not is_empty_directory:
        raise Refused(f"{path} already exists. Choose another name, or remove it first.")


def require_distinct_output(output: Path, inputs: Iterable[Path]) -> None:
    """Raise `Refused` if `output` is the same file as one of `inputs`, under any name or link."""
    for input_path in inputs:
        with suppress(OSError):  # a file that does not exist cannot be lost
            if output.samefile(input_path):
                raise Refused(f"Cannot write {output}: it is also an input. Choose another name.")


def require_writable(path: Path) -> None:
    """Raise `Refused` unless the nearest existing ancestor of `path` accepts new files. Call it before long work."""
    try:
        ancestor = next(parent for parent in path.absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise Refused(f"Cannot write {path}: {error.strerror}.") from error


def require_writable_parent(path: Path) -> None:
    """Raise `Refused` unless the directory that holds `path`, or its link target, exists and accepts new files."""
    with _translate_write_errors(path), _create_scratch_directory(path.resolve().parent):
        pass


def require_free_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise TimbrelError(
            f"This needs {required_bytes / 1e9:.1f} GB free in {directory}, which has {free_bytes / 1e9:.1f} GB."
        )


def sanitize_file_stem(name: str) -> str:
    """Convert `name` to a file stem that is valid on every operating system."""
    stem = re.sub(r"[^\w-]+", "-", name)[:MAX_FILE_STEM_CHARS].strip("-") or "unnamed"
    return f"{stem}-" if re.fullmatch(WINDOWS_DEVICE_NAME_PATTERN, stem) else stem


def find_unused_path(directory: Path, stem: str, suffix: str = "") -> Path:
    """Return a path in `directory` that does not exist, appending -2, -3 and so on to `stem` if necessary."""
    path = directory / f"{stem}{suffix}"
    copy_number = 1
    while os.path.lexists(path):
        copy_number += 1
        path = directory / f"{stem}-{copy_number}{suffix}"
    return path


def get_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`."""
    size_bytes = 0
    for path in directory.rglob("*"):
        with suppress(OSError):  # the file may be deleted concurrently
            if path.is_file():
                size_bytes += path.stat().st_size
    return size_bytes


def read_json(path: Path, parse: Callable[[str], Any] = json.loads) -> JsonObject:
    """Read a file that holds a JSON object. Raises `UnusableFileError`."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UnusableFileError(path, f"it is larger than {MAX_JSON_BYTES // 2**20} MB")
        return parse_json(path.read_bytes(), path, parse)
    except OSError as error:
        raise UnusableFileError(path, str(error.strerror)) from error


def parse_json(content: bytes, source: object, parse: Callable[[str], Any] = json.loads) -> JsonObject:
    """Decode a JSON object from UTF-8 `content`. Raises `UnusableFileError`, naming `source`."""
    try:
        values = parse(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UnusableFileError(source, f"it is not valid JSON ({error})") from error
    if not isinstance(values, dict):
        raise UnusableFileError(source, "it is not a JSON object")
    return values


def write_json(path: Path, values: Mapping[str, object]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(values, indent=1) + "\n", encoding="utf-8")


def check_format_version(values: JsonObject, expected_version: int, source: object) -> None:
    """Raise `UnusableFileError`, naming `source`, unless the "format" key of `values` is `expected_version`."""
    if values.get("format") != expected_version:
        reason = f"it is from a later version of Timbrel, or damaged (“format” must be {expected_version})"
        raise UnusableFileError(source, reason)


@contextmanager
def _create_scratch_directory(parent: Path) -> Iterator[Path]:
    # Not `tempfile`: on Windows, a file keeps the owner-only permissions of its directory after it is moved out.
    directory = parent / f"{SCRATCH_PREFIX}{os.urandom(6).hex()}"
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.resolve().parent.exists():
            raise Refused(f"Cannot write {path}: its folder does not exist.") from error
        raise Refused(f"Cannot write {path}: {error.strerror or error}.") from error
