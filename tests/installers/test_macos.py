"""The macOS application bundle. It cannot run on Linux, so these tests check its structure."""

import os
import plistlib
import subprocess

import pytest

from installers.mach_o import MH_MAGIC_64, get_signature_error


@pytest.fixture(scope="module")
def extracted_directory(find_installer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("macos")
    subprocess.run(["unzip", "-q", find_installer("*macos*.zip"), "-d", directory], check=True)
    return directory


@pytest.fixture
def contents_directory(extracted_directory):
    return extracted_directory / "Timbrel.app/Contents"


@pytest.fixture
def info_plist(contents_directory):
    return plistlib.loads((contents_directory / "Info.plist").read_bytes())


@pytest.fixture
def interpreter_path(contents_directory):
    (path,) = (contents_directory / "Resources/python/bin").iterdir()
    return path


def test_launcher_runs_the_bundled_interpreter(contents_directory, info_plist, interpreter_path):
    launcher_path = contents_directory / "MacOS" / info_plist["CFBundleExecutable"]
    assert os.access(launcher_path, os.X_OK)
    assert os.access(interpreter_path, os.X_OK)
    assert f"../Resources/python/bin/{interpreter_path.name}" in launcher_path.read_text()


def test_icon_is_in_icns_format(contents_directory, info_plist):
    assert (contents_directory / "Resources" / info_plist["CFBundleIconFile"]).read_bytes().startswith(b"icns")


def test_readme_says_that_the_build_is_untested(extracted_directory):
    assert "not yet been run on a Mac" in (extracted_directory / "Read me.txt").read_text()


def test_symlinks_resolve_inside_the_bundle(contents_directory):
    paths = list(contents_directory.rglob("*"))
    assert [path for path in paths if not path.exists()] == []
    assert [path for path in paths if not path.resolve().is_relative_to(contents_directory)] == []


@pytest.mark.parametrize(
    "library_name", ["libtorch_cpu.dylib", "libqcocoa.dylib", "QtWidgets.framework", "libffmpegmediaplugin.dylib"]
)
def test_native_library_is_bundled(contents_directory, library_name):
    assert list(contents_directory.rglob(library_name))


def test_every_binary_has_a_valid_signature(contents_directory):
    paths = [path for path in contents_directory.rglob("*") if path.is_file()]
    assert [path for path in paths if get_signature_error(path.read_bytes())] == []


def test_signature_check_detects_a_flipped_bit(interpreter_path):
    binary = bytearray(interpreter_path.read_bytes())
    assert binary.startswith(MH_MAGIC_64)
    binary[9999] ^= 1
    assert get_signature_error(bytes(binary)) == "it was modified after it was signed"
