"""The model families. No other module of the engine, apart from the benchmark, imports one."""

from pathlib import Path
from typing import Any

from timbrel.loader.device import DeviceConfig
from timbrel.loader.memory_planner import fit_to_memory
from timbrel.models.interface import ModelFamily, ModelManifest, SpeechModel
from timbrel.models.vevo2.family import Vevo2Family
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

DEFAULT_FAMILY = Vevo2Family()
FAMILIES: list[ModelFamily[Any]] = [DEFAULT_FAMILY]


def find_family(path: Path) -> ModelFamily[Any]:
    """Return the family that matches `path`. Otherwise return the default, whose loader reports what is missing."""
    return next((family for family in FAMILIES if family.matches_path(path)), DEFAULT_FAMILY)


def read_manifest(path: Path) -> ModelManifest:
    """Validate the model at `path` from its configs and tensor headers."""
    manifest: ModelManifest = find_family(path).read_manifest(path)
    return manifest


def load_model(path: Path, device_config: DeviceConfig, monitor: ProgressMonitor = NULL_MONITOR) -> SpeechModel:
    """Load the model at `path`, quantizing it if `device_config` allows that and free memory requires it."""
    family = find_family(path)
    manifest = family.read_manifest(path)
    return family.load_model(manifest, fit_to_memory(device_config, manifest), monitor)
