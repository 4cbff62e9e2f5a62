"""Queries and maintenance of the history of takes. `HistoryWriter` adds to it."""

import math
import shutil
import sqlite3
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from timbrel.errors import Refused
from timbrel.library.history_store import HistoryStore
from timbrel.types.generation_record import GenerationRecord
from timbrel.utils.database import replace_surrogates
from timbrel.utils.files import SCRATCH_PREFIX, get_directory_size

ENTRY_COLUMNS = "number, made, file, seconds, route, title, voice, stack, seed, starred, handed_out"
MAX_SEARCH_TERMS = 50
SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class HistoryEntry:
    """One take, as the history lists it."""

    number: int
    created_at: float  # Unix time
    file: Path
    duration_seconds: float
    route: str
    title: str  # the start of the text, or the name of the source file
    voice: str
    stack: str
    seed: int
    starred: bool
    is_exported: bool  # another program may have linked to `file`


class History:
    """The stored takes, each with the record needed to generate it again. Safe across threads and processes."""

    def __init__(self) -> None:
        self._store = HistoryStore()
        self._database = self._store.database
        self.directory = self._store.directory

    def takes(self, search: str = "", *, starred: bool = False, limit: int = -1) -> list[HistoryEntry]:
        """List the takes whose text, voice, stack or seed contain every word of `search`, newest first.

        A negative `limit` means no limit.
        """
        search_terms = replace_surrogates(search).casefold().split()[:MAX_SEARCH_TERMS]
        search_clause = " AND instr(words, ?)" * len(search_terms)
        query = f"SELECT {ENTRY_COLUMNS} FROM takes WHERE starred >= ?{search_clause} ORDER BY number DESC LIMIT ?"
        with self._database.read_transaction() as connection:
            return [self._build_entry(row) for row in connection.execute(query, [starred, *search_terms, limit])]

    def take(self, number: int) -> HistoryEntry:
        with self._database.read_transaction() as connection:
            return self._build_entry(_fetch_row(connection, number, ENTRY_COLUMNS))

    def recipe(self, number: int) -> GenerationRecord:
        """Return the record from which take `number` can be generated again."""
        with self._database.read_transaction() as connection:
            row = _fetch_row(connection, number, "recipe")
            return self._store.deserialize_record(row["recipe"], number)

    def star(self, number: int, starred: bool = True) -> None:
        self._set_flag(number, "starred", starred)

    def hand_out(self, number: int) -> Path:
        """Return the take's audio file, and exempt it from trimming."""
        self._set_flag(number, "handed_out", True)
        return self.take(number).file

    def size(self) -> int:
        """Return the disk usage in bytes."""
        return get_directory_size(self.directory)

    def remove(self, *numbers: int) -> None:
        """Delete the takes, and any input files that no other take uses."""
        with self._database.write_transaction() as connection:
            file_names = [_fetch_row(connection, number, "file")["file"] for number in numbers]
            for file_name in file_names:  # first, because on a full disk SQLite needs the space for its journal
                (self._store.takes_directory / file_name).unlink(missing_ok=True)
            connection.executemany("DELETE FROM takes WHERE number = ?", [(number,) for number in numbers])
        self._delete_orphaned_files()

    def find_trimmable_takes(self, *, days: float | None = None, megabytes: float | None = None) -> list[HistoryEntry]:
        """List the takes older than `days`, and then the oldest until the rest fit in `megabytes`.

        Starred and exported takes are never listed.
        """
        for name, limit in (("days", days), ("megabytes", megabytes)):
            if limit is not None and not limit >= 0:  # also rejects NaN
                raise Refused(f"`{name}` cannot be negative, got {limit:g}.")
        excess_bytes = -math.inf if megabytes is None else self.size() - megabytes * 10**6
        cutoff_time = -math.inf if days is None else time.time() - days * SECONDS_PER_DAY
        with self._database.read_transaction() as connection:
            rows = connection.execute(f"SELECT {ENTRY_COLUMNS}, inputs FROM takes ORDER BY number").fetchall()
        reference_counts = Counter(name for row in rows for name in row["inputs"].split())
        orphaned_paths = (path for path in self._store.inputs_directory.glob("*") if path.name not in reference_counts)
        excess_bytes -= sum(map(_get_file_size, orphaned_paths))

        trimmable_takes = []
        for row in rows:
            entry = self._build_entry(row)
            is_protected = entry.starred or entry.is_exported
            if is_protected or (entry.created_at >= cutoff_time and excess_bytes <= 0):
                continue
            trimmable_takes.append(entry)
            excess_bytes -= _get_file_size(entry.file)
            for name in row["inputs"].split():
                reference_counts[name] -= 1
                if not reference_counts[name]:
                    excess_bytes -= _get_file_size(self._store.inputs_directory / name)
        return trimmable_takes

    def trim(self, *, days: float | None = None, megabytes: float | None = None) -> int:
        """Remove the takes that exceed the limits, and return how many were removed."""
        numbers = [entry.number for entry in self.find_trimmable_takes(days=days, megabytes=megabytes)]
        self.remove(*numbers)
        return len(numbers)

    def _build_entry(self, row: sqlite3.Row) -> HistoryEntry:
        return HistoryEntry(
            number=row["number"],
            created_at=row["made"],
            file=self._store.takes_directory / row["file"],
            duration_seconds=row["seconds"],
            route=row["route"],
            title=row["title"],
            voice=row["voice"],
            stack=row["stack"],
            seed=row["seed"],
            starred=bool(row["starred"]),
            is_exported=bool(row["handed_out"]),
        )

    def _set_flag(self, number: int, column: str, value: bool) -> None:
        with self._database.write_transaction() as connection:
            _fetch_row(connection, number, "number")
            connection.execute(f"UPDATE takes SET {column} = ? WHERE number = ?", (value, number))

    def _delete_orphaned_files(self) -> None:
        """Delete the input files that no take uses, and the partial takes that a crash left."""
        with self._database.write_transaction() as connection:
            referenced_names = set()
            for row in connection.execute("SELECT file, inputs FROM takes"):
                referenced_names.add(row["file"])
                referenced_names.update(row["inputs"].split())
            # A take has no row until it is complete, so a recent file may still be in use.
            cutoff_time = time.time() - SECONDS_PER_DAY
            old_paths = [path for path in self._store.takes_directory.glob("*") if path.stat().st_mtime < cutoff_time]
            for path in (*old_paths, *self._store.inputs_directory.glob("*")):
                if path.name in referenced_names:
                    continue
                if path.is_file():
                    path.unlink()
                elif path.name.startswith(SCRATCH_PREFIX):
                    shutil.rmtree(path, ignore_errors=True)


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _fetch_row(connection: sqlite3.Connection, number: int, columns: str) -> sqlite3.Row:
    # Bound as text, because an integer beyond 64 bits would raise OverflowError.
    cursor = connection.execute(f"SELECT {columns} FROM takes WHERE number = ?", (str(number),))
    row: sqlite3.Row | None = cursor.fetchone()
    if row is None:
        raise Refused(f"There is no take {number} in the history.")
    return row
