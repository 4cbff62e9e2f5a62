"""Installing the torch runtime of an installed copy from a local package index."""

import errno
import importlib.metadata
import json
import shutil
import site
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from support.cli import run_main
from support.gpu import FakeGpuHost
from support.index import PackageIndex
from support.window import LEFT_BUTTON
from timbrel import TimbrelError
from timbrel.utils.progress import NULL_MONITOR
from timbrel_app.cli import setup as setup_command
from timbrel_app.gui.state import WindowState, load_state
from timbrel_app.gui.system import setup_panel
from timbrel_app.installer import runtime, wheels
from timbrel_app.installer.gpu import detect_gpu
from timbrel_app.installer.runtime import RuntimeDirectory
from timbrel_app.installer.torch_index import WINDOWS_CUDA_VARIANT
from timbrel_app.installer.torch_probe import TorchProbeResult

RTX_3050 = "NVIDIA GeForce RTX 3050, 581.15, 8.6"
ALL_PAYLOADS = ["first/1.bin", "second/1.bin"]


@pytest.fixture
def gpu_host(tmp_path, monkeypatch):
    return FakeGpuHost(tmp_path / "bin", monkeypatch)


@pytest.fixture
def index(tmp_path, monkeypatch, gpu_host):
    """A package index with the two `wheels` of a "cuda" runtime. Torch appears missing until a runtime is active."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(site, "PREFIXES", list(site.PREFIXES))
    monkeypatch.setattr(runtime, "MANIFEST_PATH", tmp_path / "manifest.json")
    for module in (runtime, setup_panel):
        monkeypatch.setattr(module, "has_torch", lambda: str(RuntimeDirectory().site_packages) in sys.path)
    with PackageIndex() as server:
        server.wheels = [server.add_wheel("first", 1), server.add_wheel("second", 1)]
        write_manifest(cuda=server.wheels)
        yield server
        server.shutdown()


@pytest.fixture
def mock_probe(monkeypatch):
    """Skip the torch probe, which takes seconds."""
    monkeypatch.setattr(wheels, "probe_torch", lambda *_: TorchProbeResult("2", None, "CPU", "there is none."))


@pytest.fixture
def wheel_directory(index, tmp_path):
    """A directory with copies of the index's wheels."""
    directory = tmp_path / "wheels"
    directory.mkdir()
    for filename, content in index.files.items():
        (directory / filename).write_bytes(content)
    return directory


def write_manifest(**wheels_by_runtime):
    runtime.MANIFEST_PATH.write_text(json.dumps(wheels_by_runtime))


def list_installed_payloads():
    """Return the `PROJECT/VERSION.bin` file of each installed wheel, or None if no runtime is ready."""
    directory = RuntimeDirectory()
    if not directory.get_installed_runtime():
        return None
    paths = directory.site_packages.glob("*/*.bin")
    return sorted(path.relative_to(directory.site_packages).as_posix() for path in paths)


def corrupt_last_byte(content):
    return content[:-1] + b"!"


def test_command_without_torch_advises_setup(index, capsys):
    assert run_main("say", "Hello.") == 1
    assert "timbrel setup" in capsys.readouterr().err
    assert index.requests == []


def test_setup_requires_confirmation(index):
    assert run_main("setup") == 2
    assert index.requests == []


def test_setup_installs_wheels_and_explains_cpu_fallback(index, capsys):
    assert run_main("setup", "--yes") == 0
    assert list_installed_payloads() == ALL_PAYLOADS
    assert "speaks on the CPU. No NVIDIA card was found." in capsys.readouterr().out


def test_setup_does_not_send_hub_token(index, mock_probe, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert run_main("setup", "--yes") == 0
    assert "hf_secret" not in "".join(map(str, index.request_headers))


def test_clone_with_cpu_torch_installs_cuda_build_outside_its_environment(index, gpu_host, monkeypatch):
    runtime.MANIFEST_PATH.unlink()
    gpu_host.install_nvidia_smi(RTX_3050)
    monkeypatch.setattr(setup_command, "probe_torch", lambda *_: TorchProbeResult("2", None, "CPU", "no CUDA."))
    monkeypatch.setattr(wheels, "probe_torch", lambda *_: TorchProbeResult("2", "13.2", "RTX 3050", None))
    version = f"{importlib.metadata.version('torch').partition('+')[0]}+{WINDOWS_CUDA_VARIANT}"
    index.add_wheel("torch", version)

    assert run_main("setup", "--yes", "--torch-index", f"{index.url}/whl") == 0

    assert list_installed_payloads() == [f"torch/{version}.bin"]
    runtime.activate_runtime()
    assert sys.path[0] == str(RuntimeDirectory().site_packages)


def test_activation_puts_runtime_first_on_path(index, mock_probe):
    assert run_main("setup", "--yes") == 0
    runtime.activate_runtime()
    site_packages = str(RuntimeDirectory().site_packages)
    assert sys.path[0] == site_packages
    assert site.getsitepackages()[0] == site_packages


def test_setup_json_has_released_keys(index, mock_probe, capsys):
    def run_setup(option):
        assert run_main("setup", option, "--json") == 0
        return json.loads(capsys.readouterr().out)

    assert [wheel.keys() for wheel in run_setup("--list")] == [{"project", "file", "url", "size", "sha256"}] * 2
    assert run_setup("--yes").keys() == {"installed", "version", "cuda", "device", "cuda_fault"}
    assert run_setup("--yes") == {"installed": False}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("{", "not valid JSON"),
        ("[]", "list of wheels"),
        ('{"cuda": {}}', "list of wheels"),
        ('{"cuda": [{"project": "torch"}]}', "a wheel needs"),
    ],
)
def test_invalid_manifest_is_reported(index, content, expected_message):
    runtime.MANIFEST_PATH.write_text(content)
    with pytest.raises(TimbrelError, match=expected_message):
        runtime.load_runtimes()


def test_runtime_that_fails_probe_is_not_marked_ready(index, capsys):
    write_manifest(
        cuda=[index.add_wheel("torch", 1, {"torch/__init__.py": "raise ImportError('libcudnn is missing')"})]
    )
    assert run_main("setup", "--yes") == 1
    assert list_installed_payloads() is None
    assert "libcudnn is missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("nvidia_smi_output", "expected_project", "expected_message"),
    [
        (RTX_3050, "first", "Found NVIDIA GeForce RTX 3050, with driver 581.15"),
        (f"GTX 1060, 581.15, 6.1\n{RTX_3050}", "first", "RTX 3050"),
        ("GTX 1060, 581.15, 6.1", "second", "GTX 1060 is too old"),
        ("RTX 3050, 535.54.03, 8.6", "second", "driver 580 or newer"),
        ("No devices were found", "second", "No NVIDIA card"),
    ],
)
def test_runtime_is_selected_by_gpu_and_driver(
    index, gpu_host, mock_probe, capsys, nvidia_smi_output, expected_project, expected_message
):
    gpu_host.install_nvidia_smi(nvidia_smi_output)
    write_manifest(cuda=index.wheels[:1], cpu=index.wheels[1:])
    assert run_main("setup", "--yes") == 0
    assert list_installed_payloads() == [f"{expected_project}/1.bin"]
    assert expected_message in capsys.readouterr().err


def test_gpu_without_driver_is_detected_on_pci_bus(gpu_host):
    gpu_host.add_pci_gpu()
    assert "no working driver" in detect_gpu().error_message


def test_setup_resumes_after_network_errors_and_full_disk(index, mock_probe, monkeypatch, capsys):
    filename = index.wheels[1]["file"]
    content = index.files.pop(filename)
    assert run_main("setup", "--yes") == 1
    assert list_installed_payloads() is None

    index.files[filename] = content
    (RuntimeDirectory().download_directory / f".{filename}.part").write_bytes(content[:1000])
    index.truncation_counts[f"/pinned/{filename}"] = 1
    extract = zipfile.ZipFile.extract

    def extract_until_disk_is_full(archive, member, directory):
        if member.filename == "second/__init__.py":
            raise OSError(errno.ENOSPC, "No space left on device")
        return extract(archive, member, directory)

    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "extract", extract_until_disk_is_full)
        assert run_main("setup", "--yes") == 1
    assert list_installed_payloads() is None
    assert "No space left on device" in capsys.readouterr().err
    assert [start_offset > 0 for _, start_offset in index.requests] == [False, False, True, True]

    assert run_main("setup", "--yes") == 0
    assert list_installed_payloads() == ALL_PAYLOADS
    assert len(index.requests) == 4
    assert not RuntimeDirectory().download_directory.exists()


def test_setup_resumes_after_crash_during_extraction(index, mock_probe):
    program = """
import os
import sys
from pathlib import Path
from zipfile import ZipFile
from timbrel_app.cli.main import main
from timbrel_app.installer import runtime

extract = ZipFile.extract

def extract_or_exit(archive, member, directory):
    if member.filename == "second/__init__.py":
        os._exit(9)
    return extract(archive, member, directory)

ZipFile.extract = extract_or_exit
runtime.MANIFEST_PATH = Path(sys.argv[1])
runtime.has_torch = lambda: False
main(["setup", "--yes"])
"""
    process = subprocess.run([sys.executable, "-c", program, runtime.MANIFEST_PATH], check=False)
    assert process.returncode == 9
    assert list_installed_payloads() is None

    assert run_main("setup", "--yes") == 0
    assert len(index.requests) == 2
    assert (RuntimeDirectory().site_packages / "second/__init__.py").read_text() == "VERSION = 1"


def test_setup_checks_free_disk_space_first(index, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))
    assert run_main("setup", "--yes") == 1
    assert index.requests == []
    assert "GB free in" in capsys.readouterr().err


def test_mirror_replaces_pinned_urls(index, mock_probe):
    assert run_main("setup", "--yes", "--mirror", f"{index.url}/simple") == 0
    assert {path.split("/")[1] for path, _ in index.requests} == {"simple", "files"}


def test_mirror_wheel_with_wrong_hash_is_rejected(index, mock_probe, capsys):
    filename = index.wheels[1]["file"]
    index.files[filename] = corrupt_last_byte(index.files[filename])
    assert run_main("setup", "--yes", "--mirror", f" {index.url}/simple/ ") == 1
    assert list_installed_payloads() is None
    assert "keeps arriving damaged" in capsys.readouterr().err


def test_setup_from_directory_keeps_source_wheels(index, mock_probe, wheel_directory):
    assert run_main("setup", "--from", wheel_directory) == 0
    assert list_installed_payloads() == ALL_PAYLOADS
    assert {path.name for path in wheel_directory.iterdir()} == index.files.keys()


def test_setup_from_directory_rejects_missing_wheel(index, mock_probe, wheel_directory):
    (wheel_directory / index.wheels[1]["file"]).unlink()
    assert run_main("setup", "--from", wheel_directory) == 2


def test_setup_from_directory_rejects_wrong_hash(index, mock_probe, wheel_directory):
    wheel_path = wheel_directory / index.wheels[1]["file"]
    wheel_path.write_bytes(corrupt_last_byte(wheel_path.read_bytes()))
    assert run_main("setup", "--from", wheel_directory) == 2


def test_remove_deletes_runtime(index, mock_probe):
    assert run_main("setup", "--yes") == 0
    assert run_main("setup", "--remove") == 0
    assert list_installed_payloads() is None
    assert list(RuntimeDirectory().root.glob("python*")) == []


def test_update_downloads_only_changed_wheels(index, mock_probe):
    assert run_main("setup", "--yes") == 0
    updated_wheel = index.add_wheel("second", 2)
    write_manifest(cuda=[index.wheels[0], updated_wheel])
    assert list_installed_payloads() is None
    assert run_main("setup", "--yes") == 0
    assert list_installed_payloads() == ["first/1.bin", "second/2.bin"]
    assert [path for path, _ in index.requests[2:]] == [f"/pinned/{updated_wheel['file']}"]


def test_repair_downloads_only_damaged_wheels(index, mock_probe):
    assert run_main("setup", "--yes") == 0
    assert run_main("setup", "--repair") == 0
    assert len(index.requests) == 2

    module_path = RuntimeDirectory().site_packages / "first/__init__.py"
    module_path.write_text("VERSION = 7")
    assert run_main("setup", "--repair") == 0
    assert [path for path, _ in index.requests[2:]] == [f"/pinned/{index.wheels[0]['file']}"]
    assert module_path.read_text() == "VERSION = 1"


def test_concurrent_setup_is_rejected(index):
    with wheels._lock_directory(RuntimeDirectory()), pytest.raises(TimbrelError, match="Another copy"):
        wheels.install_runtime(runtime.load_runtimes()["cuda"], "", NULL_MONITOR)


def test_window_opens_without_torch_and_synthesizes_after_setup(
    index, mock_probe, open_window, qtbot, qt_wait_until, generate_take, flow_adapter
):
    window = open_window()
    window.open_path(flow_adapter)
    panel = window.setup_panel
    qt_wait_until(panel.install_button.isVisible)
    assert "No NVIDIA card" in panel.description_label.text()
    assert not window.controller.worker.thread.is_alive()
    assert not panel.dismiss_button.isVisible()
    assert index.requests == []

    panel.mirror_edit.setText("my mirror")
    qtbot.mouseClick(panel.install_button, LEFT_BUTTON)
    qt_wait_until(lambda: panel.install_button.text() == "Try again")
    assert "https://" in panel.status_label.text()

    panel.mirror_edit.clear()
    qtbot.mouseClick(panel.install_button, LEFT_BUTTON)
    qt_wait_until(panel.dismiss_button.isVisible)
    assert len(generate_take(window)) > 24_000
    assert len(window.controller.active_stack) == 1
    assert not panel.restart_button.isVisible()
    assert panel.repair_button.isVisible()


def test_window_with_bundled_torch_offers_cuda_once_and_restarts(
    index, mock_probe, gpu_host, open_window, qtbot, qt_wait_until, monkeypatch
):
    gpu_host.install_nvidia_smi(RTX_3050)
    for module in (runtime, setup_panel):
        monkeypatch.setattr(module, "has_torch", lambda: True)
    first_window = open_window()
    qt_wait_until(first_window.setup_panel.install_button.isVisible)
    assert first_window.controller.worker.thread.is_alive()
    first_window.close()

    window = open_window(state=load_state(WindowState()))
    panel = window.setup_panel
    qt_wait_until(panel.description_label.text)
    assert not panel.isVisible()

    panel.show_install_plan()
    qt_wait_until(panel.install_button.isVisible)
    qtbot.mouseClick(panel.install_button, LEFT_BUTTON)
    qt_wait_until(panel.restart_button.isVisible)
    qtbot.mouseClick(panel.restart_button, LEFT_BUTTON)
    assert window.restart_requested
    assert not window.isVisible()
