"""Fixtures for the command line and the main window."""

import os
import subprocess
import sys
import threading

import pytest

from support.window import LEFT_BUTTON, TEXT, read_track_samples
from timbrel.worker.messages import LoadModelCommand
from timbrel_app.audio.player import AudioPlayer
from timbrel_app.gui.main_window import MainWindow
from timbrel_app.gui.state import WindowState

WAIT_TIMEOUT_MS = 120_000


@pytest.fixture
def run_cli():
    """Provide a function that runs the CLI in a subprocess. Its keyword arguments are environment variables."""

    def run_command(*arguments, **env_vars):
        command = [sys.executable, "-m", "timbrel_app", *map(str, arguments)]
        return subprocess.run(command, env=os.environ | env_vars, capture_output=True, errors="replace", check=False)

    return run_command


@pytest.fixture
def mock_playback(monkeypatch):
    """Make playback block silently until it is stopped. test_desktop.py covers real playback."""
    monkeypatch.setattr(AudioPlayer, "_run", lambda playback: playback._stop_event.wait())


@pytest.fixture
def open_window(qtbot, mock_playback):
    """Provide a function that opens a main window on the CPU. Every window is shut down when the test ends."""
    windows = []

    def create_window(model="starter", state=None):
        window = MainWindow(LoadModelCommand(model, "cpu"), state or WindowState(text=TEXT))
        windows.append(window)
        qtbot.addWidget(window)
        with qtbot.waitActive(window):
            window.show()
        return window

    yield create_window
    for window in windows:
        window.shut_down()
    assert "timbrel-engine" not in [thread.name for thread in threading.enumerate()]


@pytest.fixture
def window(open_window):
    return open_window()


@pytest.fixture
def qt_wait_until(qtbot):
    """Provide a function that runs Qt's event loop until a condition returns a truthy value."""
    return lambda condition: qtbot.waitUntil(lambda: bool(condition()), timeout=WAIT_TIMEOUT_MS)


@pytest.fixture
def generate_take(qtbot, qt_wait_until):
    """Provide a function that clicks Generate, waits, and returns the current track's samples or None."""

    def click_generate(window):
        qtbot.mouseClick(window.synthesis_form.generate_button, LEFT_BUTTON)
        qt_wait_until(lambda: not window.controller.is_synthesizing)
        track = window.player.current_track
        return read_track_samples(track) if track else None

    return click_generate
