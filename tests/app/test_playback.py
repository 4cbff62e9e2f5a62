"""Playback against fake output devices. test_desktop.py covers a real sound server."""

from types import SimpleNamespace
from unittest.mock import Mock, call

import numpy as np

from timbrel.take import Take
from timbrel_app.audio import stream as audio_stream
from timbrel_app.audio.player import AudioPlayer, PlaybackBuffer
from timbrel_app.audio.portaudio import rescan_devices

SAMPLE_RATE = 24_000
CHUNK_FRAMES = 500


def make_chunk(head_start=0):
    return Take(np.ones(CHUNK_FRAMES, np.float32), SAMPLE_RATE, 0, head_start=head_start)


class FakeOutputStream:
    """Collects the written blocks, and appends the last chunk to `buffer` after the third."""

    samplerate = SAMPLE_RATE
    latency = 0

    def __init__(self, buffer):
        self.buffer = buffer
        self.blocks = []

    def write(self, block):
        self.blocks.append(block)
        if len(self.blocks) == 3:
            self.buffer.append(make_chunk())
            self.buffer.mark_complete()


def test_playback_prebuffers_so_that_chunks_have_no_gap(monkeypatch):
    buffer = PlaybackBuffer(make_chunk(head_start=3600))
    stream = FakeOutputStream(buffer)
    monkeypatch.setattr(AudioPlayer, "_run", lambda player: player._process_stream(stream))
    AudioPlayer(buffer).wait(60)
    audible_frames = np.flatnonzero(np.concatenate(stream.blocks) > 0.5)
    assert len(audible_frames) == 2 * CHUNK_FRAMES
    assert audible_frames[-1] - audible_frames[0] == 2 * CHUNK_FRAMES - 1


def test_each_playback_looks_for_a_new_default_device(monkeypatch):
    sounddevice = Mock(_initialized=1)
    monkeypatch.setattr(audio_stream, "import_sounddevice", lambda _: sounddevice)
    monkeypatch.setattr(audio_stream, "RESCAN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(audio_stream.AudioStreamThread, "_next_rescan_time", 0)
    monkeypatch.setattr(AudioPlayer, "_process_stream", Mock())
    for _ in range(2):
        AudioPlayer(PlaybackBuffer(make_chunk())).wait(60)
    call_names = [name for name, *_ in sounddevice.mock_calls if "." not in name]
    assert call_names == ["_terminate", "_initialize", "OutputStream"] * 2


def test_device_rescan_restarts_portaudio():
    sounddevice = Mock(_initialized=1)
    rescan_devices(sounddevice)
    assert sounddevice.mock_calls == [call._terminate(), call._initialize()]


def test_device_rescan_falls_back_to_public_api():
    sounddevice = SimpleNamespace(default=Mock())
    rescan_devices(sounddevice)
    sounddevice.default.reset.assert_called_once_with()
