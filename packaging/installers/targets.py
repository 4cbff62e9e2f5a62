"""Build targets, their identifiers in conda, uv and wheel tags, and helpers that every builder uses."""

import os
import shutil
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging import tags

PROJECT_ROOT = Path(__file__).resolve().parents[2]
PROJECT_VERSION = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
PROJECT_PYTHON_VERSION = (PROJECT_ROOT / ".python-version").read_text().strip()
UV_EXECUTABLE = os.environ.get("UV", "uv")
SYSTEMS = ("linux", "windows", "macos")
MIN_MACOS_MAJOR_VERSION = 14
MIN_MACOS_VERSION = f"{MIN_MACOS_MAJOR_VERSION}.0"
MIN_GLIBC_MINOR_VERSION = 34


@dataclass(frozen=True)
class BuildTarget:
    """An operating system from `SYSTEMS`, and the `major.minor` Python version to bundle for it."""

    system: str
    python_version: str

    def _select_value[T](self, *, linux: T, windows: T, macos: T) -> T:
        return {"linux": linux, "windows": windows, "macos": macos}[self.system]

    @property
    def conda_platform(self) -> str:
        return self._select_value(linux="linux-64", windows="win-64", macos="osx-arm64")

    @property
    def uv_platform(self) -> str:
        return self._select_value(
            linux=f"x86_64-manylinux_2_{MIN_GLIBC_MINOR_VERSION}",
            windows="x86_64-pc-windows-msvc",
            macos="aarch64-apple-darwin",
        )

    @property
    def stdlib_path(self) -> str:
        """The standard library's directory, relative to the Python prefix."""
        return "Lib" if self.system == "windows" else f"lib/python{self.python_version}"

    @property
    def marker_environment(self) -> Any:
        """PEP 508 marker values for the lock file, which is resolved for the project's Python version."""
        return {
            "sys_platform": self._select_value(linux="linux", windows="win32", macos="darwin"),
            "platform_system": self._select_value(linux="Linux", windows="Windows", macos="Darwin"),
            "platform_machine": self._select_value(linux="x86_64", windows="AMD64", macos="arm64"),
            "os_name": self._select_value(linux="posix", windows="nt", macos="posix"),
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "python_version": PROJECT_PYTHON_VERSION,
            "python_full_version": f"{PROJECT_PYTHON_VERSION}.0",
        }

    def list_wheel_tags(self, python_version: str) -> list[tags.Tag]:
        """Return the wheel tags that `python_version` supports on this system, most specific first."""
        version_info = tuple(map(int, python_version.split(".")))
        abi = f"cp{python_version.replace('.', '')}"
        manylinux_platforms = [f"manylinux_2_{minor}_x86_64" for minor in range(MIN_GLIBC_MINOR_VERSION, 4, -1)]
        platforms = self._select_value(
            linux=[*manylinux_platforms, "manylinux2014_x86_64"],
            windows=["win_amd64"],
            macos=list(tags.mac_platforms((MIN_MACOS_MAJOR_VERSION, 0), "arm64")),
        )
        return [*tags.cpython_tags(version_info, [abi], platforms), *tags.compatible_tags(version_info, abi, platforms)]


def run_command(*command: str | Path, check: bool = True) -> None:
    """Run a build tool in the project root. micromamba and uv resolve macOS packages for `MIN_MACOS_VERSION`."""
    macos_variables = {"CONDA_OVERRIDE_OSX": MIN_MACOS_VERSION, "MACOSX_DEPLOYMENT_TARGET": MIN_MACOS_VERSION}
    subprocess.run(command, cwd=PROJECT_ROOT, env=os.environ | macos_variables, check=check)


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree. A missing `path` is ignored, since its parent may have been deleted."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
