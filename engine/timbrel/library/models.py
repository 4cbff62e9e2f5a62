"""The catalog of named models: resolving names to directories, and downloading."""

import os
from pathlib import Path

from timbrel.errors import Refused
from timbrel.library.catalog.entry import CatalogEntry
from timbrel.library.catalog.vevo2 import VEVO2_ENTRY
from timbrel.library.hub import MODEL_WEIGHTS_FILE_NAME
from timbrel.utils.download import download_files
from timbrel.utils.paths import ASSETS_DIRECTORY, PathLike, expand_user_path
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

GGUF_HEADER_BYTES = 2**16
STARTER_DIRECTORY = ASSETS_DIRECTORY / "starter" / "model"
STARTER_ENTRY = CatalogEntry(
    name="starter",
    title="Starter",
    description="Included. Small and quick; English only, and it cannot sing.",
    marker_directory=VEVO2_ENTRY.marker_directory,
    bundled_directory=STARTER_DIRECTORY,
)
CATALOG = {entry.name: entry for entry in (STARTER_ENTRY, VEVO2_ENTRY)}
MODEL_DESCRIPTIONS = {name: entry.description for name, entry in CATALOG.items()}
VEVO2_TERMS = VEVO2_ENTRY.license_terms


def is_model_available(name: str) -> bool:
    """Return whether the catalog model `name` can be loaded without a download."""
    return name in CATALOG and CATALOG[name].find_directory() is not None


def download_model(name: str, monitor: ProgressMonitor = NULL_MONITOR) -> None:
    """Download the missing files of the catalog model `name`. The caller has accepted its `license_terms`."""
    entry = CATALOG[name]
    specs = [spec for repository in entry.repositories for spec in repository.list_missing_downloads()]
    download_files(specs, entry.title, monitor)


def download_vevo2(monitor: ProgressMonitor = NULL_MONITOR) -> None:
    """Download the missing files of Vevo2 and its Whisper. The caller has accepted `VEVO2_TERMS`."""
    download_model(VEVO2_ENTRY.name, monitor)


def resolve_model_path(model: PathLike) -> Path:
    """Resolve a catalog name or a path to a model's directory or GGUF file. Raises `Refused` if there is none."""
    entry = CATALOG.get(model) if isinstance(model, str) else None
    directory = entry.find_directory() if entry else None
    if directory:
        return directory
    path = expand_user_path(model)
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on Python 3.12)
        is_file_in_model = path.suffix.lower() in (".safetensors", ".json") and path.is_file()
        return path.parent if is_file_in_model else path
    if entry:
        raise Refused(
            f"{entry.title} has not been downloaded. "
            f"Get it under File > Models, or with: timbrel models get {entry.name}"
        )
    names = ", ".join(CATALOG)
    raise Refused(f"There is no model “{model}”. Give a model's directory or GGUF file, or one of: {names}.")


def is_model_path(path: Path) -> bool:
    """Distinguish a model from an adapter by file names, or by the header of a GGUF file."""
    if path.is_dir():
        return _is_model_directory(path)
    if path.name in ("config.json", MODEL_WEIGHTS_FILE_NAME):
        return _is_model_directory(path.parent)
    with path.open("rb") as file:
        header = file.read(GGUF_HEADER_BYTES)
    return header.startswith(b"GGUF") and b"adapter." not in header


def to_model_reference(path: Path) -> str:
    """Convert `path` to the string that is stored for `resolve_model_path`: a catalog name or an absolute path."""
    for name, entry in CATALOG.items():
        if entry.matches_directory(path):
            return name
    return str(path.resolve())


def get_model_name(path: Path) -> str:
    return Path(to_model_reference(path)).name


def _is_model_directory(directory: Path) -> bool:
    if any((directory / entry.marker_directory).is_dir() for entry in CATALOG.values()):
        return True
    has_checkpoint = (directory / "config.json").is_file() and any(directory.glob("*.safetensors"))
    return has_checkpoint and not any(directory.glob("adapter*"))
