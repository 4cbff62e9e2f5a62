"""The torch runtimes that an installed copy can download, and the directory that holds the installed one."""

import hashlib
import importlib.util
import json
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from timbrel.errors import TimbrelError
from timbrel.utils.paths import get_data_directory

MANIFEST_PATH = Path(sys.prefix, "timbrel-runtimes.json")  # exists only in an installed copy


@dataclass(frozen=True)
class Wheel:
    """One pinned wheel file. `size` is in bytes."""

    project: str
    file: str
    url: str
    size: int
    sha256: str

    @classmethod
    def from_json(cls, entry: object) -> Wheel:
        """Parse one manifest entry. This is validated without pydantic, because every start-up reads the manifest."""
        match entry:
            case {
                "project": str(project),
                "file": str(file),
                "url": str(url),
                "size": int(size),
                "sha256": str(sha256),
            }:
                return cls(project, file, url, size, sha256)
        raise _build_manifest_error(f"a wheel needs `project`, `file`, `url`, `size` and `sha256`, got {entry!r}")

    def to_json(self) -> dict[str, object]:
        return {"project": self.project, "file": self.file, "url": self.url, "size": self.size, "sha256": self.sha256}


@dataclass(frozen=True)
class Runtime:
    """A build of torch with its dependencies."""

    name: str  # "cuda" or "cpu"
    wheels: tuple[Wheel, ...]

    @property
    def digest(self) -> str:
        """A hash of the wheels, which is equal across Timbrel versions that pin the same files."""
        wheel_hashes = sorted(wheel.sha256 for wheel in self.wheels)
        return hashlib.sha256(" ".join(wheel_hashes).encode()).hexdigest()


class RuntimeDirectory:
    """The paths of the installed runtime.

    A wheel's receipt is written after it is extracted. The ready marker, which holds the runtime's digest, is written
    after the torch probe passes.
    """

    def __init__(self) -> None:
        self.root = get_data_directory() / "runtime"
        self.prefix = self.root / f"python{sys.version_info.major}{sys.version_info.minor}"
        self.site_packages = Path(site.getsitepackages([str(self.prefix)])[-1])
        self.receipt_directory = self.prefix / "receipts"
        self.download_directory = self.root / "downloads"
        self.ready_marker = self.prefix / "ready"

    def get_receipt_path(self, wheel: Wheel) -> Path:
        return self.receipt_directory / f"{wheel.sha256}.json"

    def list_missing_wheels(self, runtime: Runtime) -> list[Wheel]:
        return [wheel for wheel in runtime.wheels if not self.get_receipt_path(wheel).is_file()]

    def get_installed_runtime(self) -> Runtime | None:
        """Return the manifest's runtime that the ready marker names, if any."""
        candidates = load_runtimes().values()
        if not (candidates and self.ready_marker.is_file()):
            return None
        installed_digest = self.ready_marker.read_text("ascii", "replace")
        return next((runtime for runtime in candidates if runtime.digest == installed_digest), None)


def is_source_checkout() -> bool:
    """Return whether Timbrel runs from an environment that uv or pip manages, and not from an installer's bundle."""
    return not MANIFEST_PATH.is_file()


def get_clone_manifest_path() -> Path:
    """Return the path of a source checkout's manifest. Its name has the version of the environment's own torch."""
    site_packages = Path(sysconfig.get_path("purelib"))
    torch_version = next((path.stem for path in site_packages.glob("torch-*.dist-info")), "torch")
    return RuntimeDirectory().root / f"clone-{torch_version}.json"


def load_runtimes() -> dict[str, Runtime]:
    """Read the manifest's runtimes by name. A source checkout has none until `timbrel setup` pins one."""
    path = get_clone_manifest_path() if is_source_checkout() else MANIFEST_PATH
    if not path.is_file():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise _build_manifest_error(f"it is not valid JSON ({error})") from error
    if not (isinstance(manifest, dict) and all(isinstance(entries, list) for entries in manifest.values())):
        raise _build_manifest_error("it must map each runtime name to a list of wheels")
    return {name: Runtime(name, tuple(map(Wheel.from_json, entries))) for name, entries in manifest.items()}


def _build_manifest_error(reason: str) -> TimbrelError:
    return TimbrelError(f"Cannot read {MANIFEST_PATH}: {reason}. Install Timbrel again.")


def activate_runtime() -> None:
    """Put the installed runtime first on `sys.path`, so that it takes precedence over a bundled torch."""
    directory = RuntimeDirectory()
    site_packages = str(directory.site_packages)
    if directory.get_installed_runtime() and site_packages not in sys.path:
        sys.path.insert(0, site_packages)
        site.PREFIXES.insert(0, str(directory.prefix))  # NVIDIA's bindings search only these prefixes for NVRTC
        sys.path_importer_cache.pop(site_packages, None)


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def require_torch() -> None:
    if not has_torch():
        raise TimbrelError("Timbrel has not been set up yet. Open its window, or run: timbrel setup")


def select_runtime(is_gpu_usable: bool) -> Runtime | None:
    """Return the runtime that this machine should have, or None if the bundled torch is the best choice."""
    runtimes_by_name = load_runtimes()
    if is_gpu_usable and "cuda" in runtimes_by_name:
        return runtimes_by_name["cuda"]
    if installed_runtime := RuntimeDirectory().get_installed_runtime():
        return installed_runtime
    if has_torch():
        return None
    return runtimes_by_name.get("cpu") or runtimes_by_name.get("cuda")
