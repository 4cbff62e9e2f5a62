"""Diagnostics, the reporting of unexpected errors, and the log files."""

import json
import logging
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from PySide6.QtCore import QTimer
from PySide6.QtGui import QGuiApplication

from support.cli import run_main
from support.gpu import FakeGpuHost
from support.window import LEFT_BUTTON
from timbrel.library import models
from timbrel.utils.progress import NULL_MONITOR
from timbrel_app import doctor, logs
from timbrel_app.gui.state import WindowState, load_state
from timbrel_app.gui.system.doctor_dialog import report_unexpected_errors
from timbrel_app.installer.torch_probe import TorchProbeResult


@pytest.fixture
def gpu_host(tmp_path, monkeypatch):
    return FakeGpuHost(tmp_path / "bin", monkeypatch)


@pytest.fixture
def mock_probe(monkeypatch):
    """Skip the torch probe, which takes seconds."""
    monkeypatch.setattr(doctor, "probe_torch", lambda _: TorchProbeResult("2", None, "CPU", None))


def test_doctor_suggests_fix_for_each_problem(gpu_host, monkeypatch, starter_copy, capsys, data_directory):
    gpu_host.install_nvidia_smi("RTX 3050, 535.54.03, 8.6")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    monkeypatch.setattr(doctor, "detect_default_devices", lambda: (False, True))
    (starter_copy / "vocoder/model.safetensors").unlink()
    with pytest.raises(SystemExit, match="1"):
        run_main("--model", starter_copy, "doctor", "--json")

    results = {result["subject"]: result for result in json.loads(capsys.readouterr().out)}
    failed_subjects = [subject for subject, result in results.items() if result["level"] == "fault"]
    assert failed_subjects == ["Driver", "Disk", "Your model"]
    for result in results.values():
        assert bool(result["remedy"]) == (result["level"] != "fine")
    assert "passed a test on" in results["torch"]["fact"]
    assert results["Speakers"]["level"] == "note"
    assert results["Model starter"]["level"] == "fine"
    assert data_directory.name not in str(results)


@pytest.mark.parametrize(
    ("model", "subject", "expected_advice"),
    [
        ("custom", "Your model", "backup"),
        ("starter", "Model starter", "Install Timbrel again"),
        ("vevo2", "Model vevo2", "File > Models"),
    ],
)
def test_doctor_advises_deleting_only_downloadable_model(
    gpu_host, mock_probe, monkeypatch, starter_copy, model, subject, expected_advice
):
    (starter_copy / "vocoder/model.safetensors").write_bytes(b"damaged")
    monkeypatch.setattr(models, "is_model_available", lambda _: True)
    monkeypatch.setattr(models, "resolve_model_path", lambda _: starter_copy)
    [result] = [result for result in doctor.run_diagnostics(model, NULL_MONITOR) if result.subject == subject]
    assert result.level == "fault"
    assert expected_advice in result.suggested_fix
    assert ("delete" in result.suggested_fix.lower()) == (model == "vevo2")


def test_unexpected_error_in_startup_file_shows_doctor_and_opens_next_file(tmp_path):
    text_path = tmp_path / "next.txt"
    text_path.write_text("The next file.")
    program = """
import sys
from timbrel_app import doctor, entry_point
from timbrel_app.gui.main_window import MainWindow

open_path = MainWindow.open_path

def open_path_or_raise(window, path):
    if not path.exists():
        raise KeyError(path)
    open_path(window, path)

def print_state_and_close(window):
    dialog = window.doctor_dialog
    print(dialog.isVisible(), dialog.status_label.text(), window.synthesis_form.text_edit.toPlainText())
    window.close()

doctor.run_diagnostics = lambda *_: []
MainWindow.open_path = open_path_or_raise
MainWindow._finish_startup = print_state_and_close
sys.exit(entry_point.main())
"""
    command = [sys.executable, "-c", program, "open", tmp_path / "missing", text_path]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("True Something went wrong inside Timbrel (KeyError)")
    assert "The next file." in process.stdout


@pytest.mark.qt_no_exception_capture
@pytest.mark.parametrize("thread", ["gui", "background"])
def test_unexpected_error_shows_doctor_and_omits_user_text_from_report(
    window, mock_probe, qtbot, qt_wait_until, monkeypatch, thread
):
    def raise_error():
        raise KeyError(window.synthesis_form.text_edit.toPlainText())

    monkeypatch.setattr(logging.getLogger(), "handlers", [logs.create_file_handler()])
    window.synthesis_form.text_edit.replace_text("My secret chapter")
    dialog = window.doctor_dialog
    with report_unexpected_errors(dialog):
        if thread == "gui":
            QTimer.singleShot(0, raise_error)
        else:
            threading.Thread(target=raise_error).start()
        qt_wait_until(lambda: dialog.isVisible() and dialog.copy_button.isEnabled())
    assert "(KeyError)" in dialog.status_label.text()
    assert load_state(WindowState()).text == "My secret chapter"

    qtbot.mouseClick(dialog.copy_button, LEFT_BUTTON)
    report = QGuiApplication.clipboard().text()
    assert "secret" not in report
    assert "test_doctor.py" in report
    assert "Disk" in report


def test_log_files_rotate_at_size_limit():
    handler = logs.create_file_handler()
    for _ in range(60):
        handler.handle(logging.makeLogRecord({"msg": "é\udc80" + "x" * 100_000}))
    file_sizes = [path.stat().st_size for path in logs.get_log_directory().iterdir()]
    assert len(file_sizes) == 1 + logs.BACKUP_COUNT
    assert max(file_sizes) <= logs.MAX_LOG_BYTES
