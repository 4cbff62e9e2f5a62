"""Splits the locked wheels into those that are bundled and those that Timbrel downloads at its first start."""

import tomllib
from pathlib import Path
from typing import Any

from packaging.pylock import Package, PackageWheel, Pylock

from installers.targets import PROJECT_PYTHON_VERSION, UV_EXECUTABLE, BuildTarget, run_command
from timbrel_app.installer.runtime import Wheel
from timbrel_app.installer.torch_index import WINDOWS_CUDA_VARIANT, resolve_torch_wheel

EXCLUDED_PACKAGES = (
    "triton",  # only torch.compile uses it
    "docopt",  # only the num2words command uses it
    "qtpy",  # only QtAwesome's code uses it, and Timbrel needs just the fonts
)

type LockedWheels = list[tuple[Package, PackageWheel]]


def select_locked_wheels(target: BuildTarget, scratch_directory: Path) -> LockedWheels:
    """Return each runtime dependency in `uv.lock` with its wheel for `target`. Exits if one has no wheel."""
    lock_path = scratch_directory / "pylock.toml"
    options = ["--quiet", "--locked", "--no-default-groups", "--no-emit-project"]
    options += [f"--no-emit-package={name}" for name in EXCLUDED_PACKAGES]
    run_command(UV_EXECUTABLE, "export", *options, "--format", "pylock.toml", "-o", lock_path)
    lock = Pylock.from_dict(tomllib.loads(lock_path.read_text("utf-8")))
    wheel_tags = target.list_wheel_tags(PROJECT_PYTHON_VERSION)
    selection = list(lock.select(environment=target.marker_environment, tags=wheel_tags))
    if source_only := [package.name for package, artifact in selection if not isinstance(artifact, PackageWheel)]:
        raise SystemExit(f"The lock file has no {target.system} wheel for: {', '.join(source_only)}")
    return [(package, artifact) for package, artifact in selection if isinstance(artifact, PackageWheel)]


def is_downloaded_on_demand(package_name: str, target: BuildTarget) -> bool:
    """Return whether a package is downloaded at the first start instead of bundled.

    That includes torch on Linux, where PyPI's build cannot be imported without NVIDIA's libraries.
    """
    is_cuda_library = package_name.startswith(("nvidia-", "cuda-toolkit"))
    return is_cuda_library or (package_name == "torch" and target.system == "linux")


def install_bundled_wheels(
    locked_wheels: LockedWheels, target: BuildTarget, site_packages: Path, scratch_directory: Path
) -> None:
    """Install the bundled packages into `site_packages` at their locked versions.

    Hashes are verified only for the project's Python version, since the lock file has none for other versions.
    """
    require_hashes = target.python_version == PROJECT_PYTHON_VERSION
    requirements = []
    for package, wheel in locked_wheels:
        if not is_downloaded_on_demand(package.name, target):
            hash_option = f" --hash=sha256:{wheel.hashes['sha256']}" if require_hashes else ""
            requirements.append(f"{package.name}=={package.version}{hash_option}")
    requirements_path = scratch_directory / "requirements.txt"
    requirements_path.write_text("\n".join(requirements))

    options: list[str | Path] = ["--quiet", "--no-config", "--target", site_packages]
    options += ["--python-version", target.python_version, "--python-platform", target.uv_platform]
    options += ["--no-deps", "--only-binary=:all:", "--link-mode=copy"]
    if require_hashes:
        options.append("--require-hashes")
    run_command(UV_EXECUTABLE, "pip", "install", *options, "-r", requirements_path)


def build_runtime_manifest(
    locked_wheels: LockedWheels, target: BuildTarget, torch_index_url: str | None
) -> dict[str, Any]:
    """Return the content of `timbrel-runtimes.json`: the wheels to download for each runtime name."""
    on_demand_wheels = [
        Wheel(package.name, wheel.filename, wheel.url or "", wheel.size or 0, wheel.hashes["sha256"])
        for package, wheel in locked_wheels
        if is_downloaded_on_demand(package.name, target)
    ]
    torch_version = next(str(package.version) for package, _ in locked_wheels if package.name == "torch")
    supported_tags = set(target.list_wheel_tags(target.python_version))
    runtimes = {}
    if target.system == "linux":
        runtimes["cuda"] = on_demand_wheels
        if torch_index_url:
            runtimes["cpu"] = [resolve_torch_wheel(torch_index_url, "cpu", torch_version, supported_tags)]
    elif target.system == "windows" and torch_index_url:
        torch_wheel = resolve_torch_wheel(torch_index_url, WINDOWS_CUDA_VARIANT, torch_version, supported_tags)
        runtimes["cuda"] = [torch_wheel, *on_demand_wheels]
    return {name: [wheel.to_json() for wheel in wheels] for name, wheels in runtimes.items()}
