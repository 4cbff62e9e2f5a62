"""Locates the weights and the config behind a path that the user gave as an adapter."""

from dataclasses import dataclass
from pathlib import Path

from timbrel.errors import Refused, format_truncated_list
from timbrel.library.adapter_metadata import CARD_FILE_NAME

CONFIG_FILE_NAME = "adapter_config.json"
WEIGHTS_FILE_NAMES = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")  # PEFT's, then MLX's
NON_PICKLE_SUFFIXES = (".safetensors", ".gguf")
WEIGHTS_SUFFIXES = (*NON_PICKLE_SUFFIXES, ".bin", ".pt", ".ckpt")


@dataclass(frozen=True)
class AdapterFile:
    """A weights file with the config that describes it, if there is one."""

    weights_path: Path
    config_path: Path | None

    @property
    def paths(self) -> list[Path]:
        return [self.weights_path, self.config_path] if self.config_path else [self.weights_path]


def get_adapter_name(path: Path) -> str:
    """Derive a name from `path`. A file with a standard name takes the name of its directory."""
    path = path.absolute()
    if path.name in (CARD_FILE_NAME, CONFIG_FILE_NAME, *WEIGHTS_FILE_NAMES):
        return path.parent.name
    return path.name if path.is_dir() else path.stem


def get_adapter_root(path: Path) -> Path:
    """Return the file or directory that holds the complete adapter."""
    if not path.is_file():
        return path
    needs_siblings = path.name in (CARD_FILE_NAME, CONFIG_FILE_NAME) or _pair_with_config(path).config_path
    return path.parent if needs_siblings else path


def get_file_signature(path: Path) -> tuple[object, ...]:
    """Return a hashable value that changes whenever any of the adapter's files does."""
    file_paths = [file_path for adapter_file in find_adapter_files(path) for file_path in adapter_file.paths]
    file_paths += get_adapter_root(path).glob(CARD_FILE_NAME)
    signature = []
    for file_path in file_paths:
        stat = file_path.stat()
        signature.append((file_path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
    return tuple(signature)


def is_adapter_path(path: Path) -> bool:
    """Return whether `path` looks like an adapter, from file names alone."""
    if not path.is_dir():
        return path.suffix.lower() in (*WEIGHTS_SUFFIXES, ".zip")
    return bool(_find_standard_weights(path) or _list_weights_files(path) or _list_component_weights(path))


def is_adapter_file_name(path: Path) -> bool:
    """Return whether the file `path`, when the user selects it, may be an adapter or a part of one."""
    return is_adapter_path(path) or path.suffix.lower() == ".pth" or path.name in (CARD_FILE_NAME, CONFIG_FILE_NAME)


def find_adapter_files(path: Path) -> list[AdapterFile]:
    """Resolve a weights file, a PEFT or MLX directory, or a directory of those with one per model component.

    Raises `Refused` with the reason alone, to which the caller adds the path.
    """
    if path.name in (CARD_FILE_NAME, CONFIG_FILE_NAME):
        path = path.parent
    if path.is_file():
        return [_pair_with_config(path)]
    if not path.is_dir():
        raise Refused("there is no such file or directory.")
    return [_pair_with_config(weights_path) for weights_path in _select_weights(path)]


def _select_weights(directory: Path) -> list[Path]:
    if standard_path := _find_standard_weights(directory):
        return [standard_path]
    candidates = _list_weights_files(directory)
    if len(candidates) == 1 and candidates[0].suffix in NON_PICKLE_SUFFIXES:
        return candidates
    if component_paths := _list_component_weights(directory):
        return component_paths
    if len(candidates) > 1:
        raise Refused(f"it holds {format_truncated_list([path.name for path in candidates])}. Add them one by one.")
    if not candidates:
        raise Refused(f"it holds no {WEIGHTS_FILE_NAMES[0]}, nor any other file of tensors.")
    return candidates


def _find_standard_weights(directory: Path) -> Path | None:
    return next((directory / name for name in WEIGHTS_FILE_NAMES if (directory / name).is_file()), None)


def _list_component_weights(directory: Path) -> list[Path]:
    """List the standard weights file of each subdirectory that has one."""
    return [path for path in map(_find_standard_weights, sorted(directory.iterdir())) if path]


def _list_weights_files(directory: Path) -> list[Path]:
    """List weights files of any name. Pickles count only if there is nothing else: trainers also pickle their state."""
    visible_paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    weights_paths = [path for path in visible_paths if path.suffix.lower() in WEIGHTS_SUFFIXES]
    return [path for path in weights_paths if path.suffix.lower() in NON_PICKLE_SUFFIXES] or weights_paths


def _pair_with_config(weights_path: Path) -> AdapterFile:
    """Attach the sibling config, unless `weights_path` was renamed and a file with a standard name is also there."""
    config_path = weights_path.with_name(CONFIG_FILE_NAME)
    has_standard_name = weights_path.name.endswith(WEIGHTS_FILE_NAMES)  # MLX prefixes the step number
    if config_path.is_file() and (has_standard_name or not _find_standard_weights(weights_path.parent)):
        return AdapterFile(weights_path, config_path)
    return AdapterFile(weights_path, None)
