"""The entry point of the Vevo2 family, for the registry."""

from pathlib import Path

from timbrel.library.catalog.vevo2 import AR_DIRECTORY
from timbrel.loader.device import DeviceConfig
from timbrel.models.vevo2.manifest import Vevo2Manifest
from timbrel.models.vevo2.model import Vevo2Model
from timbrel.utils.progress import ProgressMonitor


class Vevo2Family:
    """Implements `ModelFamily` for Vevo2 and for the starter model, which shares its architecture."""

    def matches_path(self, path: Path) -> bool:
        return (path / AR_DIRECTORY).is_dir()

    def read_manifest(self, path: Path) -> Vevo2Manifest:
        return Vevo2Manifest(path)

    def load_model(self, manifest: Vevo2Manifest, device_config: DeviceConfig, monitor: ProgressMonitor) -> Vevo2Model:
        return Vevo2Model(manifest, device_config, monitor)
