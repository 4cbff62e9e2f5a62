"""Records from the default microphone."""

__lazy_modules__ = ["soundfile", "timbrel.audio.spool"]

import math
import time
from pathlib import Path
from typing import Any, override

import soundfile

from timbrel.audio.spool import Spool
from timbrel.errors import TimbrelError
from timbrel.utils.files import find_unused_path, write_atomically
from timbrel.utils.paths import get_data_directory
from timbrel_app.audio.stream import AudioStreamThread

BLOCK_SECONDS = 0.03
LATENCY_SECONDS = 0.1
MAX_RECORDING_SECONDS = 3600
METER_RANGE_DB = 60


class AudioRecorder(AudioStreamThread):
    """Records mono audio to a 24-bit WAV file.

    When the thread exits, `path` has been written, unless nothing was recorded or the recording was discarded.
    """

    operation_name = "Recording"
    no_device_message = "Recording needs a microphone, and none could be opened."

    def __init__(self, path: Path, max_seconds: float = MAX_RECORDING_SECONDS) -> None:
        self.path = path
        self.duration_seconds = 0.0
        self.peak = 0.0  # the amplitude of the latest block
        self._max_seconds = max_seconds
        self._is_discarded = False
        super().__init__()

    @property
    def level(self) -> float:
        """The latest peak on a decibel meter, in [0, 1]."""
        peak_db = 20 * math.log10(self.peak + 1e-9)
        return max(0.0, min(1.0, 1 + peak_db / METER_RANGE_DB))

    def discard(self) -> None:
        """Stop without writing the file."""
        self._is_discarded = True
        self.stop()

    @override
    def _open_stream(self, sounddevice: Any) -> Any:
        return sounddevice.InputStream(channels=1, dtype="float32", latency=LATENCY_SECONDS)

    @override
    def _process_stream(self, stream: Any) -> None:
        spool = Spool()
        sample_rate = int(stream.samplerate)
        block_frames = int(BLOCK_SECONDS * sample_rate)
        try:
            while not self._stop_event.is_set() and self.duration_seconds < self._max_seconds:
                frames, _overflowed = stream.read(block_frames)
                block = frames[:, 0]
                spool.append(block)
                self.duration_seconds = len(spool) / sample_rate
                self.peak = float(abs(block).max())
        finally:  # keep the audio that was recorded before a disconnection
            if not self._is_discarded and len(spool):
                self._write_file(spool, sample_rate)

    def _write_file(self, spool: Spool, sample_rate: int) -> None:
        try:
            with (
                write_atomically(self.path) as temporary_path,
                soundfile.SoundFile(temporary_path, "w", sample_rate, 1, "PCM_24", format="WAV") as file,
            ):
                for block in spool.iter_blocks():
                    file.write(block)
        except soundfile.LibsndfileError as error:
            raise TimbrelError(f"Cannot write {self.path}: {error.error_string} The disk may be full.") from error


def make_recording_path() -> Path:
    """Return an unused, timestamped path in the recordings directory."""
    return find_unused_path(get_data_directory() / "recordings", time.strftime("Recording-%Y-%m-%d-%H%M%S"), ".wav")
