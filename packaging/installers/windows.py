"""Builds the per-user NSIS installer."""

import importlib.resources
import io
import shutil
from pathlib import Path
from zipfile import ZipFile

from installers.bundle import Bundle, write_icon
from installers.targets import PROJECT_ROOT, PROJECT_VERSION, run_command
from timbrel.utils.files import get_directory_size

RESOURCE_DIRECTORY = PROJECT_ROOT / "packaging/windows"
LAUNCHER_SHEBANG = b"#!<launcher_dir>\\..\\python\\python.exe -I\n"


def build_installers(bundle: Bundle, scratch_directory: Path, output_directory: Path) -> list[Path]:
    """Write the `.exe` installer and return its path."""
    installer_path = output_directory / f"timbrel-{PROJECT_VERSION}-windows-x64.exe"
    write_icon(bundle.directory / "timbrel.ico", 256)
    shutil.copyfile(RESOURCE_DIRECTORY / "edit_path.py", bundle.directory / "python/edit_path.py")
    _write_console_launcher(bundle.directory / "bin/timbrel.exe")
    defines = {
        "VERSION": PROJECT_VERSION,
        "BUNDLE_DIRECTORY": bundle.directory,
        "OUTPUT_PATH": installer_path,
        "SIZE_KIB": get_directory_size(bundle.directory) // 1024,
    }
    define_options = [f"-D{name}={value}" for name, value in defines.items()]
    run_command("makensis", "-V2", "-WX", *define_options, RESOURCE_DIRECTORY / "timbrel.nsi")
    return [installer_path]


def _write_console_launcher(path: Path) -> None:
    """Write a launcher in pip's format: distlib's executable, a shebang and a zipped script.

    A `.cmd` file would let cmd.exe interpret an `&` in the text argument as a command separator.
    """
    zipped_script = io.BytesIO()
    with ZipFile(zipped_script, "w") as archive:
        archive.writestr("__main__.py", (PROJECT_ROOT / "app/timbrel_app/__main__.py").read_bytes())
    executable = importlib.resources.files("distlib").joinpath("t64.exe").read_bytes()
    path.parent.mkdir()
    path.write_bytes(executable + LAUNCHER_SHEBANG + zipped_script.getvalue())
