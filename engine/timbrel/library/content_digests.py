"""Content hashes of clips and adapters, which detect that a file was replaced at the same path."""

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from timbrel.errors import Refused
from timbrel.library.adapter_metadata import CARD_FILE_NAME
from timbrel.library.adapters import BUILT_IN_ADAPTERS_DIRECTORY, collect_adapter_files, resolve_adapter_reference
from timbrel.types.stack import StackEntry

MAX_CACHED_DIGESTS = 1024


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, or "" if it is not a readable regular file."""
    try:
        if not path.is_file():
            return ""
        stat = path.stat()
        return _hash_file(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
    except OSError:
        return ""


def compute_adapter_digest(reference: str) -> str:
    """Hash the weights, configs and voice clip of an adapter. Returns "" if it is unreadable or built in."""
    path = resolve_adapter_reference(reference)
    if not reference or path.is_relative_to(BUILT_IN_ADAPTERS_DIRECTORY):
        return ""
    try:
        file_paths = collect_adapter_files(path).values()
    except (Refused, OSError):
        return ""
    digests = [compute_file_digest(file_path) for file_path in file_paths if file_path.name != CARD_FILE_NAME]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest() if all(digests) else ""


def pin_adapters(entries: Iterable[StackEntry]) -> tuple[StackEntry, ...]:
    """Return `entries` with the digest of each adapter's current content."""
    return tuple(replace(entry, digest=compute_adapter_digest(entry.path)) for entry in entries)


def require_unchanged_adapters(entries: Iterable[StackEntry], owner: str) -> None:
    """Raise `Refused` if an enabled adapter differs from its pinned digest. `owner` is as in "the stack “Low”"."""
    for entry in entries:
        # A missing adapter is reported when it is loaded.
        if entry.enabled and entry.digest and compute_adapter_digest(entry.path) not in ("", entry.digest):
            raise Refused(
                f"The adapter {resolve_adapter_reference(entry.path)} has changed since {owner} was saved. "
                f"Restore the adapter, or save {owner} again."
            )


@functools.lru_cache(MAX_CACHED_DIGESTS)
def _hash_file(path: Path, _signature: tuple[int, ...]) -> str:
    """Hash the file at `path`. `_signature` is only a part of the cache key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
