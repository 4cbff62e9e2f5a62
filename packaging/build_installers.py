"""Build Timbrel's installers from the lock file."""

import argparse
import hashlib
import sys
import tempfile
from pathlib import Path

from installers import linux, macos, windows
from installers.bundle import build_bundle
from installers.targets import PROJECT_PYTHON_VERSION, SYSTEMS, BuildTarget

BUILDERS = {"linux": linux.build_installers, "windows": windows.build_installers, "macos": macos.build_installers}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="packaging/build", description=__doc__)
    parser.add_argument("--out", dest="output_directory", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--system", dest="systems", choices=SYSTEMS, action="append", help="repeatable (default: all three)"
    )
    parser.add_argument(
        "--python",
        dest="python_version",
        default=PROJECT_PYTHON_VERSION,
        metavar="VERSION",
        help="the Python version to bundle (default: %(default)s)",
    )
    parser.add_argument(
        "--stand-in", dest="fallback_python_version", metavar="VERSION", help="overrides --python for Windows and macOS"
    )
    parser.add_argument(
        "--torch-index",
        dest="torch_index_url",
        metavar="URL",
        help="PyTorch's package index, for the CUDA build on Windows and the CPU build on Linux",
    )
    return parser.parse_args()


def build_target(target: BuildTarget, output_directory: Path, torch_index_url: str | None) -> None:
    """Write the installers for `target`, and print their sizes."""
    if target.system == "windows" and not torch_index_url:
        print("Without --torch-index, the Windows installer cannot offer CUDA.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="timbrel-build-") as scratch_name:
        scratch_directory = Path(scratch_name)
        bundle = build_bundle(target, scratch_directory, torch_index_url)
        for path in BUILDERS[target.system](bundle, scratch_directory, output_directory):
            print(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB, with Python {target.python_version}", flush=True)


def write_checksums(output_directory: Path) -> None:
    """Write `SHA256SUMS` for every installer in `output_directory`."""
    lines = []
    for path in sorted(output_directory.glob("timbrel[-_]*")):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        lines.append(f"{digest}  {path.name}\n")
    (output_directory / "SHA256SUMS").write_text("".join(lines), newline="\n")


def main() -> None:
    arguments = parse_arguments()
    output_directory = arguments.output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    for system in arguments.systems or SYSTEMS:
        python_version = arguments.python_version
        if system != "linux" and arguments.fallback_python_version:
            python_version = arguments.fallback_python_version
        build_target(BuildTarget(system, python_version), output_directory, arguments.torch_index_url)
    write_checksums(output_directory)


if __name__ == "__main__":
    main()
