"""Transactions on the versioned SQLite files that hold the history and each project."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from timbrel.errors import TimbrelError, UnusableFileError

BUSY_TIMEOUT_SECONDS = 20  # for another thread or process to commit


@dataclass(frozen=True)
class Database:
    """A SQLite file, created on first use. Each transaction has its own connection, and rolls back on an exception."""

    path: Path
    tables: tuple[str, ...]  # each is a CREATE statement without that keyword
    version: int

    @contextmanager
    def read_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._open_transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def write_transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction that excludes all other writers, in any thread or process."""
        with self._open_transaction("BEGIN IMMEDIATE") as connection:
            yield connection

    @contextmanager
    def _open_transaction(self, begin_statement: str) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=BUSY_TIMEOUT_SECONDS, autocommit=True)) as connection:
                connection.row_factory = sqlite3.Row
                connection.execute("PRAGMA secure_delete = ON")  # text that the user deletes must not stay on disk
                self._ensure_schema(connection)
                connection.execute(begin_statement)
                yield connection
                connection.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            raise TimbrelError(f"Cannot use {self.path}: {reason}.") from error

    def _ensure_schema(self, connection: sqlite3.Connection) -> None:
        """Create the tables of a new database, or check the version of an existing one."""
        (stored_version,) = connection.execute("PRAGMA user_version").fetchone()
        if stored_version == 0:
            statements = "".join(f"CREATE {table};" for table in self.tables)
            connection.executescript(f"BEGIN IMMEDIATE; {statements} PRAGMA user_version = {self.version}; COMMIT;")
        elif stored_version != self.version:
            reason = f"it is from a later version of Timbrel (format {stored_version}, expected {self.version})"
            raise UnusableFileError(self.path, reason)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates with "?". They encode the invalid bytes of a file name, and SQLite rejects them."""
    return text.encode(errors="replace").decode()
