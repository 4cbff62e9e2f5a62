"""The application as a subprocess on real X and PulseAudio servers, driven by mouse and keyboard."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.desktop import (
    SLOW_POLL_INTERVAL_SECONDS,
    compute_envelope_similarity,
    find_window_ids,
    read_recording,
    wait_for_window,
)
from support.waiting import wait_until
from timbrel.library.voices import list_saved_voice_names

TESTS_DIRECTORY = Path(__file__).parents[1]
TEXT = "The ferry leaves at dawn, so pack your bag tonight."
LONG_TEXT = f"{TEXT} " * 200
SIMILARITY_THRESHOLD = 0.97
MIN_AUDIBLE_PEAK = 0.05


@pytest.fixture
def launch_gui(desktop, start_process):
    """Provide a function that starts the application, focuses its window, and returns the process and X id."""

    def launch_process(*arguments):
        process = start_process(
            sys.executable, "-m", "timbrel_app", "--device", "cpu", *arguments, stderr=subprocess.PIPE, text=True
        )
        window_id = wait_for_window(desktop, "Timbrel")
        desktop("windowmove", window_id, 0, 0, "windowactivate", "--sync", window_id)
        return process, window_id

    return launch_process


def measure_similarity(sound_server, samples):
    return compute_envelope_similarity(read_recording(sound_server.recording_path), samples)


def wait_until_played(sound_server, samples, timeout_seconds=90):
    wait_until(
        lambda: measure_similarity(sound_server, samples) > SIMILARITY_THRESHOLD,
        timeout_seconds,
        interval_seconds=SLOW_POLL_INTERVAL_SECONDS,
    )


def wait_until_audible(sound_server):
    wait_until(
        lambda: np.abs(read_recording(sound_server.recording_path)).max() > MIN_AUDIBLE_PEAK,
        interval_seconds=SLOW_POLL_INTERVAL_SECONDS,
    )


def assert_clean_exit(process):
    assert process.wait(timeout=30) == 0
    assert process.stderr.read() == ""


def test_two_dropped_adapters_are_audible_and_saved(
    desktop, sound_server, launch_gui, drag_and_drop, engine, flow_adapter, ar_adapter, data_directory
):
    process, window_id = launch_gui()
    drag_and_drop(window_id, flow_adapter, ar_adapter / "adapter_model.safetensors")
    desktop("windowactivate", "--sync", window_id, "type", TEXT)
    # Tab backwards past the style, Voices, the voice, the page tabs, the API switch, and the last three controls of
    # both the stack panel and its last adapter, to that adapter's slider. End sets it to 2.
    desktop("key", "--repeat", 12, "shift+Tab")
    desktop("key", "End", "ctrl+Return")
    engine.set_adapters([(flow_adapter, 1), (ar_adapter, 2)])
    wait_until_played(sound_server, engine.say(TEXT, seed=1).samples)
    engine.set_adapters([])
    assert measure_similarity(sound_server, engine.say(TEXT, seed=1).samples) < SIMILARITY_THRESHOLD

    desktop("key", "ctrl+q")
    assert_clean_exit(process)
    state = json.loads((data_directory / "window.json").read_bytes())
    assert state["text"] == TEXT
    assert [entry["strength"] for entry in state["rack"] if entry["enabled"]] == [1, 2]
    assert [entry["path"] for entry in state["rack"][1:3]] == ["built-in:brighter", "built-in:deeper"]


@pytest.mark.parametrize(
    ("is_synthesizing", "use_signal"),
    [
        pytest.param(False, False, id="quit-during-load"),
        pytest.param(True, False, id="quit-during-synthesis"),
        pytest.param(True, True, id="sigterm-during-synthesis"),
    ],
)
def test_closing_while_busy_exits_cleanly(
    desktop, sound_server, launch_gui, data_directory, is_synthesizing, use_signal
):
    data_directory.mkdir()
    (data_directory / "window.json").write_text(json.dumps({"format": 1, "text": LONG_TEXT, "rack": []}))
    process, _ = launch_gui()
    if is_synthesizing:
        desktop("key", "ctrl+Return")
        wait_until_audible(sound_server)
    if use_signal:
        process.send_signal(signal.SIGTERM)
    else:
        desktop("key", "ctrl+q")
    assert_clean_exit(process)


def test_say_command_plays_whole_take(sound_server, run_cli, engine):
    assert run_cli("say", TEXT, "--seed", 1, "--device", "cpu").returncode == 0
    wait_until_played(sound_server, engine.say(TEXT, seed=1).samples, timeout_seconds=10)


def test_output_device_loss_ends_playback_with_error(sound_server, start_process):
    process = start_process(sys.executable, "-m", "timbrel_app", "say", LONG_TEXT, stderr=subprocess.PIPE, text=True)
    wait_until_audible(sound_server)
    sound_server.process.kill()
    assert process.wait(timeout=60) == 1
    assert "the sound device went away" in process.stderr.read()


@pytest.mark.network
def test_voice_is_recorded_from_microphone(sound_server, start_process, speech_path, data_directory):
    process = start_process(
        sys.executable,
        "-m",
        "support.record_voice",
        cwd=TESTS_DIRECTORY,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert process.stdout.readline() == "recording\n"
    subprocess.run(["paplay", speech_path], check=True)  # the server's only input is the monitor of its sink
    stdout, _ = process.communicate("stop\n", timeout=120)
    peak_level, transcript = json.loads(stdout)
    assert 0.5 < peak_level <= 1
    assert "station" in transcript
    assert list_saved_voice_names() == ["My voice"]
    assert list((data_directory / "recordings").iterdir()) == []


def test_open_command_forwards_path_to_running_window(desktop, launch_gui, run_cli, flow_adapter, data_directory):
    def read_saved_adapter_paths():
        state_path = data_directory / "window.json"
        if not state_path.exists():
            return []
        return [entry["path"] for entry in json.loads(state_path.read_bytes())["rack"]]

    process, _ = launch_gui()
    weights_path = flow_adapter / "adapter_model.safetensors"
    assert run_cli("open", "--", weights_path).returncode == 0
    wait_until(lambda: str(weights_path) in read_saved_adapter_paths())
    assert len(find_window_ids(desktop, "Timbrel")) == 1

    # A killed process must not leave a stale lock that makes the next one forward its paths.
    process.kill()
    process.wait()
    launch_gui("open", flow_adapter)
    wait_until(lambda: str(flow_adapter) in read_saved_adapter_paths())
