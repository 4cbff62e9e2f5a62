"""Records the files that exports have named and written, so that no other file is replaced or deleted."""

import contextlib
import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import TypedDict

from timbrel.errors import TimbrelError
from timbrel.library.content_digests import compute_file_digest
from timbrel.utils.files import write_json
from timbrel.utils.paths import get_data_directory
from timbrel.utils.validation import read_record

FORMAT_VERSION = 1


class ExportedFileJson(TypedDict):
    digest: str
    export_key: str  # equal for exports that supersede each other


class ExportManifestJson(TypedDict):
    format: object
    files: dict[str, ExportedFileJson]  # by file name


class ExportManifest:
    """The exported files of one output directory. The manifest itself is stored in the data directory."""

    def __init__(self, output_directory: Path, export_key: str) -> None:
        self._output_directory = output_directory
        self._export_key = export_key
        directory_digest = hashlib.sha256(os.fsencode(os.path.realpath(output_directory))).hexdigest()[:16]
        self._path = get_data_directory() / "exports" / f"{directory_digest}.json"
        self._files: dict[str, ExportedFileJson] = {}
        with contextlib.suppress(TimbrelError):  # without a manifest, every existing file is preserved
            self._files = read_record(ExportManifestJson, self._path, FORMAT_VERSION)["files"]

    def is_unmodified_export(self, path: Path) -> bool:
        """Return whether an export wrote `path`, and it still has that content."""
        record = self._files.get(path.name)
        return record is not None and not path.is_symlink() and record["digest"] == compute_file_digest(path)

    def add_file(self, path: Path) -> None:
        if digest := compute_file_digest(path):
            self._files[path.name] = {"digest": digest, "export_key": self._export_key}

    def list_stale_files(self, current_paths: Collection[Path]) -> list[Path]:
        """List the unmodified files of earlier exports with the same key, except for `current_paths`."""
        current_names = {path.name for path in current_paths}
        paths = [
            self._output_directory / Path(name).name
            for name, record in self._files.items()
            if record["export_key"] == self._export_key and name not in current_names
        ]
        return [path for path in paths if self.is_unmodified_export(path)]

    def remove_file(self, path: Path) -> None:
        """Delete the file at `path` and its record. Raises `TimbrelError` on failure."""
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise TimbrelError(f"Cannot delete {path}, from an earlier export: {error.strerror}.") from error
        del self._files[path.name]

    def save(self) -> None:
        """Store the manifest. A read-only data directory does not fail the export."""
        if self._files:
            values: ExportManifestJson = {"format": FORMAT_VERSION, "files": self._files}
            with contextlib.suppress(TimbrelError):
                write_json(self._path, values)
