"""Downloading Whisper with the real hub client, which reads its environment on import and so runs in a subprocess."""

import os
import socket
import subprocess
import sys

import pytest

from timbrel.library.voices import BuiltInVoice

CLONE_VOICE_PROGRAM = """
import sys, threading, timbrel

audio_path, mode = sys.argv[1:]
cancel_event = threading.Event()

def on_progress(progress):
    print(progress.activity)
    if mode == "cancel" and progress.is_download:
        cancel_event.set()

engine = timbrel.Engine(device="cpu")
try:
    engine.say("Hello.", audio_path, on_progress=on_progress, stop=cancel_event)
except timbrel.TimbrelError as error:
    print(error)
print("Engine is usable:", engine.say("Hello.").seconds > 0)
"""


def run_voice_cloning(cancel_download=False, **variables):
    """Clone a voice with an empty shared hub cache and the environment `variables`, and return the output."""
    environment = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_CACHE", "HF_HOME")}
    environment["XDG_CACHE_HOME"] = os.environ["TIMBREL_HOME"]
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    mode = "cancel" if cancel_download else "complete"
    command = [sys.executable, "-c", CLONE_VOICE_PROGRAM, BuiltInVoice("john").audio_path, mode]
    output = subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=True).stdout
    assert "Engine is usable: True" in output
    return output


@pytest.mark.network
def test_whisper_is_downloaded_once_into_the_data_directory(data_directory):
    assert "Downloading openai/whisper-tiny" in run_voice_cloning()
    assert len(list((data_directory / "hub").rglob("model.safetensors"))) == 1

    offline_output = run_voice_cloning(HF_HUB_OFFLINE="1")
    assert "Speaking" in offline_output
    assert "Downloading" not in offline_output


def test_offline_cloning_names_the_missing_model():
    assert "needs openai/whisper-tiny, which could not be downloaded" in run_voice_cloning(HF_HUB_OFFLINE="1")


def test_download_is_cancelled_while_the_connection_hangs():
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        _, port = unresponsive_server.getsockname()
        assert "Stopped." in run_voice_cloning(cancel_download=True, HF_ENDPOINT=f"http://127.0.0.1:{port}")
