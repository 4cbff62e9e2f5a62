"""The directory tree that every installer ships: a Python prefix with Timbrel installed, and the license files."""

import json
import shutil
import stat
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgRenderer

from installers import wheels
from installers.interpreter import copy_interpreter, create_conda_environment
from installers.licenses import collect_license_notices, write_license_file
from installers.qt import prune_qt
from installers.targets import PROJECT_ROOT, UV_EXECUTABLE, BuildTarget, remove_path, run_command
from timbrel_app.installer.runtime import MANIFEST_PATH

ICON_PATH = PROJECT_ROOT / "assets/timbrel.svg"
EXCLUDED_SITE_PACKAGES_GLOBS = (
    "bin",
    "torch/include",
    "torch/lib/*.lib",
    "torch/share",
    "numpy/**/tests",
    "sympy/**/tests",
    "networkx/**/tests",
)


@dataclass(frozen=True)
class Bundle:
    """A built bundle. `directory` contains `python/` and the license files."""

    target: BuildTarget
    directory: Path

    def write_launcher(self, path: Path, relative_prefix: str) -> None:
        """Write a POSIX shell launcher. `relative_prefix` is the Python prefix, relative to the parent of `path`."""
        interpreter = f'"$(dirname "$(readlink -f "$0")")/{relative_prefix}/bin/python{self.target.python_version}"'
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/sh\nexec {interpreter} -I -m timbrel_app "$@"\n', newline="\n")
        path.chmod(0o755)


def build_bundle(target: BuildTarget, scratch_directory: Path, torch_index_url: str | None) -> Bundle:
    """Assemble the bundle for `target` inside `scratch_directory`."""
    bundle_directory = scratch_directory / "timbrel"
    prefix = bundle_directory / "python"
    site_packages = prefix / target.stdlib_path / "site-packages"

    notices = copy_interpreter(target, prefix, scratch_directory)
    locked_wheels = wheels.select_locked_wheels(target, scratch_directory)
    manifest = wheels.build_runtime_manifest(locked_wheels, target, torch_index_url)
    (prefix / MANIFEST_PATH.name).write_text(json.dumps(manifest, indent=1))
    wheels.install_bundled_wheels(locked_wheels, target, site_packages, scratch_directory)

    notices += collect_license_notices(site_packages)
    write_license_file(bundle_directory / "THIRD-PARTY-LICENCES.txt", notices)
    shutil.copyfile(PROJECT_ROOT / "LICENSE", bundle_directory / "LICENCE.txt")
    shutil.copyfile(PROJECT_ROOT / "docs/starter.md", bundle_directory / "STARTER-MODEL.md")

    run_command(UV_EXECUTABLE, "build", "--quiet", "--wheel", "--out-dir", scratch_directory)
    shutil.unpack_archive(next(scratch_directory.glob("timbrel-*.whl")), site_packages, "zip")

    prune_qt(site_packages / "PySide6")
    for pattern in EXCLUDED_SITE_PACKAGES_GLOBS:
        for path in list(site_packages.glob(pattern)):
            remove_path(path)
    _compile_bytecode(target, prefix, site_packages, scratch_directory)
    _normalize_permissions(bundle_directory)
    return Bundle(target, bundle_directory)


def write_icon(path: Path, size_pixels: int) -> None:
    """Rasterize the application icon, in the image format that the suffix of `path` names."""
    image = QImage(size_pixels, size_pixels, QImage.Format.Format_ARGB32)
    image.fill(Qt.GlobalColor.transparent)
    with QPainter(image) as painter:
        QSvgRenderer(str(ICON_PATH)).render(painter)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not image.save(str(path)):
        raise SystemExit(f"Qt could not write the icon {path.name}.")


def _compile_bytecode(target: BuildTarget, prefix: Path, site_packages: Path, scratch_directory: Path) -> None:
    """Compile every module under `prefix` with a host interpreter of the target's Python version.

    Bytecode depends on the Python version but not on the platform. The `.pyc` files are hash-based, because
    installers do not preserve modification times.
    """
    host_interpreter = Path(sys.executable)
    if target.python_version != sysconfig.get_python_version():
        host_prefix = create_conda_environment(scratch_directory / "host", target.python_version)
        host_interpreter = host_prefix / ("python.exe" if sys.platform == "win32" else "bin/python")
    python_command = (host_interpreter, "-I", "-W", "ignore")
    compile_command = (*python_command, "-m", "compileall", "-j0", "--invalidation-mode=unchecked-hash", "-s", prefix)
    run_command(*compile_command, "-q", site_packages / "timbrel", site_packages / "timbrel_app")
    # Some third-party packages contain files with deliberate syntax errors.
    run_command(*compile_command, "-qq", prefix / target.stdlib_path, check=False)


def _normalize_permissions(directory: Path) -> None:
    for path in directory.rglob("*"):
        if not path.is_symlink():
            is_executable = path.stat().st_mode & stat.S_IXUSR
            path.chmod(0o755 if is_executable else 0o644)
