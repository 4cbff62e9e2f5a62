"""Fixtures that run programs on a private X server and a private PulseAudio server."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from support.waiting import wait_until

DRAG_SOURCE_SCRIPT = Path(__file__).with_name("drag_source.py")
DRAG_STEP_SECONDS = 0.3
ENVELOPE_FRAME_SAMPLES = 120  # 5 ms at 24 kHz
SLOW_POLL_INTERVAL_SECONDS = 0.05  # for conditions that start a process or read a whole recording


class SoundServer(NamedTuple):
    process: subprocess.Popen
    recording_path: Path  # everything played so far, as raw mono float32 at 24 kHz


def read_recording(path):
    return np.fromfile(path, np.float32)


def compute_envelope_similarity(recording, samples):
    """Return the highest cosine similarity between the envelope of `samples` and any span of `recording`'s.

    Comparing amplitude envelopes at every offset tolerates resampling and the sound server's latency.
    """
    recorded_envelope = _compute_envelope(recording)
    expected_envelope = _compute_envelope(samples)
    if len(recorded_envelope) < len(expected_envelope):
        return 0
    windows = np.lib.stride_tricks.sliding_window_view(recorded_envelope, len(expected_envelope))
    norms = np.linalg.norm(windows, axis=1) * np.linalg.norm(expected_envelope)
    similarities = windows @ expected_envelope / (norms + 1e-9)
    return float(similarities.max())


def _compute_envelope(samples):
    frame_count = len(samples) // ENVELOPE_FRAME_SAMPLES
    frames = samples[: frame_count * ENVELOPE_FRAME_SAMPLES].reshape(-1, ENVELOPE_FRAME_SAMPLES)
    return frames.std(axis=1)


def require_programs(*programs):
    """Skip the test if any of `programs` is not installed. In CI, fail it instead."""
    if missing_programs := [program for program in programs if not shutil.which(program)]:
        reason = f"needs {', '.join(missing_programs)}"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)


def find_window_ids(run_xdotool, title):
    """Return the X ids of the visible windows whose title is exactly `title`."""
    return run_xdotool("search", "--onlyvisible", "--name", f"^{title}$").split()


def wait_for_window(run_xdotool, title):
    """Wait for a visible window called `title`, and return its X id."""
    window_ids = wait_until(lambda: find_window_ids(run_xdotool, title), interval_seconds=SLOW_POLL_INTERVAL_SECONDS)
    return window_ids[0]


def _read_command_output(*command):
    arguments = [str(argument) for argument in command]
    return subprocess.run(arguments, capture_output=True, text=True, check=False).stdout.strip()


@contextmanager
def run_process(command, **popen_options):
    """Run `command` for the duration of the block, then terminate it."""
    with subprocess.Popen(command, **popen_options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture
def start_process():
    """Provide a function that starts a process, which is terminated when the test ends."""

    def start_command(*command, **popen_options):
        arguments = [str(argument) for argument in command]
        return exit_stack.enter_context(run_process(arguments, **popen_options))

    with ExitStack() as exit_stack:
        yield start_command


@pytest.fixture
def sound_server(start_process, monkeypatch):
    """Start PulseAudio with one null sink, and record that sink."""
    require_programs("pulseaudio", "parec")
    with tempfile.TemporaryDirectory() as directory:  # `tmp_path` is too long for a Unix socket
        socket_path = Path(directory, "socket")
        recording_path = Path(directory, "recording.raw")
        process = start_process(
            "pulseaudio",
            "-n",
            "--daemonize=no",
            "--exit-idle-time=-1",
            f"--load=module-native-protocol-unix socket={socket_path} auth-anonymous=1",
            "--load=module-null-sink sink_name=out",
            env=os.environ | {"HOME": directory, "XDG_RUNTIME_DIR": directory},
            stderr=subprocess.DEVNULL,
        )
        wait_until(socket_path.exists)
        monkeypatch.setenv("PULSE_SERVER", f"unix:{socket_path}")
        with recording_path.open("wb") as recording_file:
            start_process(
                "parec",
                "--device=out.monitor",
                "--format=float32le",
                "--rate=24000",
                "--channels=1",
                "--latency-msec=30",
                stdout=recording_file,
                stderr=subprocess.DEVNULL,
            )
        wait_until(lambda: recording_path.stat().st_size)
        yield SoundServer(process, recording_path)


@pytest.fixture
def desktop(start_process, monkeypatch):
    """Start an X server with a window manager. Provides a function that runs xdotool and returns its output."""
    require_programs("Xvfb", "openbox", "xdotool", "xprop")
    x_server = start_process(
        "Xvfb", "-displayfd", "1", "-screen", "0", "1600x900x24", stdout=subprocess.PIPE, text=True
    )
    display_number = x_server.stdout.readline().strip()
    monkeypatch.setenv("DISPLAY", f":{display_number}")
    monkeypatch.setenv("QT_QPA_PLATFORM", "xcb")
    start_process("openbox", stderr=subprocess.DEVNULL)

    def is_window_manager_running():
        return "window id" in _read_command_output("xprop", "-root", "_NET_SUPPORTING_WM_CHECK")

    wait_until(is_window_manager_running, interval_seconds=SLOW_POLL_INTERVAL_SECONDS)
    return lambda *arguments: _read_command_output("xdotool", *arguments)


@pytest.fixture
def drag_and_drop(desktop, start_process):
    """Provide a function that drags paths from another program's window onto the window with a given X id."""

    def drag_paths(window_id, *paths):
        drag_source = start_process(sys.executable, DRAG_SOURCE_SCRIPT, *paths, stdout=subprocess.PIPE, text=True)
        source_id = wait_for_window(desktop, "Files")
        # The drag ends on the text editor, which must not insert the paths as text.
        commands = [
            ("mousemove", "--window", source_id, 50, 50),
            ("mousedown", 1),
            ("mousemove", "--window", source_id, 70, 70),
            ("mousemove", "--window", source_id, 90, 90),
            ("mousemove", "--window", window_id, 300, 200),
            ("mousemove", "--window", window_id, 310, 210),
            ("mouseup", 1),
        ]
        for command in commands:
            desktop(*command)
            time.sleep(DRAG_STEP_SECONDS)
        assert drag_source.stdout.readline().strip() == "CopyAction"

    return drag_paths
