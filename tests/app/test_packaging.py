"""The fast steps of building the installers. `packaging/try` tests the installers themselves."""

import pytest
from packaging.tags import parse_tag

from installers import wheels
from installers.licenses import LicenseNotice, write_license_file
from installers.targets import PROJECT_PYTHON_VERSION, BuildTarget
from support.index import PackageIndex
from timbrel_app.installer.torch_index import resolve_torch_wheel


@pytest.mark.parametrize(
    ("system", "runtimes_without_index", "runtimes_with_index"),
    [("linux", ["cuda"], ["cuda", "cpu"]), ("windows", [], ["cuda"]), ("macos", [], [])],
)
def test_runtime_manifest_pins_every_wheel(tmp_path, system, runtimes_without_index, runtimes_with_index):
    target = BuildTarget(system, PROJECT_PYTHON_VERSION)
    locked_wheels = wheels.select_locked_wheels(target, tmp_path)
    torch_version = next(package.version for package, _ in locked_wheels if package.name == "torch")
    abi = "cp" + PROJECT_PYTHON_VERSION.replace(".", "")
    windows_tag = f"{abi}-{abi}-win_amd64"
    linux_tag = f"{abi}-{abi}-manylinux_2_28_x86_64"
    with PackageIndex() as index:
        expected_torch_wheels = {
            "windows": index.add_wheel("torch", f"{torch_version}+{wheels.WINDOWS_CUDA_VARIANT}", tag=windows_tag),
            "linux": index.add_wheel("torch", f"{torch_version}+cpu", tag=linux_tag),
        }
        index.add_wheel("torch", f"{torch_version}+cpu", tag=windows_tag)
        manifest = wheels.build_runtime_manifest(locked_wheels, target, f"{index.url}/whl")
        index.shutdown()

    assert list(wheels.build_runtime_manifest(locked_wheels, target, None)) == runtimes_without_index
    assert list(manifest) == runtimes_with_index
    for runtime_wheels in manifest.values():
        assert all(len(wheel["sha256"]) == 64 and wheel["size"] for wheel in runtime_wheels)
    if manifest:
        torch_wheel = manifest[runtimes_with_index[-1]][0]
        assert torch_wheel | {"url": ""} == expected_torch_wheels[system] | {"url": ""}
        assert "nvidia-cuda-nvrtc" in [wheel["project"] for wheel in manifest["cuda"]]


def test_torch_wheel_is_hashed_when_index_omits_hash():
    with PackageIndex(lists_hashes=False) as index:
        expected = index.add_wheel("torch", "9.0+cpu")
        wheel = resolve_torch_wheel(f"{index.url}/whl", "cpu", "9.0", parse_tag("py3-none-any"))
        index.shutdown()
    assert (wheel.sha256, wheel.size) == (expected["sha256"], expected["size"])


def test_license_file_includes_lgpl_text(tmp_path):
    license_path = tmp_path / "licenses.txt"
    write_license_file(license_path, [LicenseNotice("soxr", "1", "LGPL-2.1-or-later", [])])
    assert "GNU LESSER GENERAL PUBLIC LICENSE" in license_path.read_text()


def test_gpl_package_fails_the_build(tmp_path):
    with pytest.raises(SystemExit, match="readline"):
        write_license_file(tmp_path / "licenses.txt", [LicenseNotice("readline", "8", "GPL-3.0-only", [])])
