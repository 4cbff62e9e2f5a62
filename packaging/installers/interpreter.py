"""The bundled interpreter: conda-forge's Python, without unused files and GPL packages."""

import json
import re
import shutil
from pathlib import Path

from installers.licenses import LicenseNotice
from installers.targets import BuildTarget, run_command

EXCLUDED_PACKAGES = ("pip", "tk", "ncurses", "libedit", "ca-certificates", "_openmp_mutex", "tzdata")
EXCLUDED_FILE_PATTERN = re.compile(
    r"^(?:Library/)?(?:include|share|man|libs|Tools|Scripts|ssl|lib/pkgconfig|lib/cmake)/|^Library/lib/|__pycache__"
    r"|/(?:test|idlelib|tkinter|turtledemo|ensurepip|pydoc_data|config-3[^/]*)/|\.(?:pdb|a|lib)$"
    r"|/(?:readline|_curses\w*|_tkinter|_test\w+|xx\w+)\.[^/]*$|^bin/(?!python3\.\d\d$)|^Library/bin/.*\.exe$"
)


def create_conda_environment(prefix: Path, python_version: str, conda_platform: str | None = None) -> Path:
    """Install conda-forge's Python into `prefix` and return it. `conda_platform` defaults to the host's."""
    options: list[str | Path] = ["--quiet", "--yes", "--prefix", prefix]
    if conda_platform:
        options += ["--platform", conda_platform]
    options += ["--override-channels", "--channel", "conda-forge"]
    run_command("micromamba", "create", *options, f"python={python_version}")
    return prefix


def copy_interpreter(target: BuildTarget, output_prefix: Path, scratch_directory: Path) -> list[LicenseNotice]:
    """Copy the target's Python and its libraries to `output_prefix`, and return their license notices.

    Files come from the extracted packages and not from the environment, because installation patches the prefix
    into binaries, which invalidates their macOS code signatures.
    """
    environment = create_conda_environment(scratch_directory / "conda", target.python_version, target.conda_platform)
    notices = []
    for record_path in sorted(environment.glob("conda-meta/*.json")):
        record = json.loads(record_path.read_bytes())
        license_name = record.get("license", "")
        if record["name"] in EXCLUDED_PACKAGES or license_name.startswith("GPL"):
            continue
        package_directory = Path(record["extracted_package_dir"])
        _copy_package_files(package_directory, output_prefix)
        license_files = sorted(filter(Path.is_file, (package_directory / "info/licenses").rglob("*")))
        notices.append(LicenseNotice(record["name"], record["version"], license_name, license_files))
    dangling_links = [path for path in output_prefix.rglob("*") if path.is_symlink() and not path.exists()]
    for link in dangling_links:
        link.unlink()
    return notices


def _copy_package_files(package_directory: Path, output_prefix: Path) -> None:
    for entry in json.loads((package_directory / "info/paths.json").read_bytes())["paths"]:
        relative_path = entry["_path"]
        if EXCLUDED_FILE_PATTERN.search(relative_path):
            continue
        destination = output_prefix / relative_path
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(package_directory / relative_path, destination, follow_symlinks=False)
