"""Reads and writes the zip files in which adapters, stacks and voices are stored and shared."""

import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from timbrel.errors import Refused
from timbrel.utils.files import write_atomically

MAX_ENTRY_COUNT = 2000
MAX_EXTRACTED_BYTES = 4 * 2**30

# The local file header of the zip format.
ZIP_SIGNATURE = b"PK\3\4"
NAME_LENGTH_FIELD = slice(26, 28)
NAME_OFFSET = 30
ENCRYPTED_FLAG = 1
HEADER_READ_BYTES = 512


def is_archive(path: Path) -> bool:
    """Return whether `path` is a zip file, other than the kind that `torch.save` writes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(HEADER_READ_BYTES)
    name_length = int.from_bytes(header[NAME_LENGTH_FIELD], "little")
    first_entry_name = header[NAME_OFFSET : NAME_OFFSET + name_length]
    return header.startswith(ZIP_SIGNATURE) and b"/data.pkl" not in first_entry_name


@contextmanager
def extract_archive(path: Path) -> Iterator[Path]:
    """Extract a zip file to a temporary directory, and yield its root, below any directories that only wrap it.

    Raises `Refused` with the reason alone, to which the caller adds the path.
    """
    with tempfile.TemporaryDirectory(prefix="timbrel-", ignore_cleanup_errors=True) as scratch_directory:
        root = Path(scratch_directory)
        try:
            _extract_entries(path, root)
        except (Refused, OSError):
            raise
        except Exception as error:  # each of zipfile's decompressors has its own exception type
            raise Refused(f"the zip is cut short or damaged ({error}).") from error
        children = list(root.iterdir())
        while len(children) == 1 and children[0].is_dir():
            root = children[0]
            children = list(root.iterdir())
        yield root


def require_zip_suffix(output_path: Path) -> None:
    if output_path.suffix.lower() != ".zip":
        raise Refused(f"Cannot write {output_path}: its name must end in .zip.")


def write_archive(path: Path, contents: Mapping[str, Path | bytes]) -> None:
    """Write a zip file atomically. `contents` maps each entry name to its bytes, a file or a directory tree."""
    with (
        write_atomically(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        for name, source in contents.items():
            if isinstance(source, bytes):
                archive.writestr(name, source)
                continue
            file_paths = sorted(source.rglob("*")) if source.is_dir() else [source]
            for file_path in file_paths:
                relative_path = file_path.relative_to(source)
                if file_path.is_file() and not _is_hidden(relative_path.as_posix()):
                    archive.write(file_path, PurePosixPath(name, *relative_path.parts))


def _extract_entries(path: Path, output_directory: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if not _is_hidden(entry.filename)]
        extracted_bytes = sum(entry.file_size for entry in entries)
        if len(entries) > MAX_ENTRY_COUNT or extracted_bytes > MAX_EXTRACTED_BYTES:
            raise Refused(f"the zip holds more than {MAX_ENTRY_COUNT:,} files or {MAX_EXTRACTED_BYTES // 2**30} GB.")
        if any(entry.flag_bits & ENCRYPTED_FLAG for entry in entries):
            raise Refused("the zip has a password. Extract it first.")
        for entry in entries:
            entry.filename = entry.filename.replace("\\", "/")  # PowerShell writes backslashes
            archive.extract(entry, output_directory)


def _is_hidden(entry_name: str) -> bool:
    return any(component.startswith((".", "__MACOSX")) for component in PurePosixPath(entry_name).parts)
