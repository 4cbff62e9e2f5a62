"""Plays audio while it is still being generated."""

__lazy_modules__ = ["numpy", "soxr", "timbrel.audio.reader", "timbrel.audio.spool", "timbrel.take"]

import time
from typing import Any, override

import numpy as np
import soxr

from timbrel.audio import Samples
from timbrel.audio.reader import downmix_to_mono
from timbrel.audio.spool import Spool
from timbrel.take import Take
from timbrel_app.audio.stream import AudioStreamThread

BLOCK_SECONDS = 0.03
LATENCY_SECONDS = 0.15
INITIAL_FRAMES_PER_PEAK = 120
MAX_PEAK_COUNT = 2**16
NO_OUTPUT_DEVICE_MESSAGE = "Playback needs a sound output device, and none could be opened."


class PlaybackBuffer:
    """A disk-backed take that one thread appends to while another reads. Its memory use is bounded.

    `len()` is its frame count. `peaks` holds the peak amplitudes of equal windows, for drawing the waveform.
    """

    def __init__(self, first_chunk: Take) -> None:
        self.audio_format = first_chunk.audio_format
        self.sample_rate = first_chunk.rate
        self.is_complete = False
        self.spool = Spool(first_chunk.audio_format.channel_count)
        self.peaks: Samples = np.empty(0, np.float32)
        self._frames_per_peak = INITIAL_FRAMES_PER_PEAK
        self.append(first_chunk)

    def __len__(self) -> int:
        return len(self.spool)

    @property
    def is_ready(self) -> bool:
        """Whether playback can start now without an expected underrun."""
        return self.is_complete or time.monotonic() >= self._ready_time

    def append(self, chunk: Take) -> None:
        self._ready_time = time.monotonic() + chunk.head_start
        self.spool.append(chunk.samples)
        self._update_peaks()

    def mark_complete(self) -> PlaybackBuffer:
        """Record that no more chunks will be appended, and return this buffer."""
        self.is_complete = True
        return self

    def _update_peaks(self) -> None:
        """Add the peak of each new complete window, doubling the window size while there are too many peaks."""
        start_frame = len(self.peaks) * self._frames_per_peak
        end_frame = len(self) - len(self) % self._frames_per_peak
        amplitudes = np.abs(downmix_to_mono(self.spool.read(start_frame, end_frame)))
        new_peaks = amplitudes.reshape(-1, self._frames_per_peak).max(1, initial=0)
        peaks = np.concatenate([self.peaks, new_peaks])
        while len(peaks) > MAX_PEAK_COUNT:
            peaks = np.maximum(peaks[:-1:2], peaks[1::2])
            self._frames_per_peak *= 2
        self.peaks = peaks


class AudioPlayer(AudioStreamThread):
    """Plays a buffer once, from `start_frame`. `position` is the frame that is currently audible."""

    operation_name = "Playback"
    no_device_message = NO_OUTPUT_DEVICE_MESSAGE

    def __init__(self, buffer: PlaybackBuffer, start_frame: int = 0) -> None:
        self._buffer = buffer
        self.position = start_frame
        super().__init__()

    @override
    def _open_stream(self, sounddevice: Any) -> Any:
        return sounddevice.OutputStream(channels=1, dtype="float32", latency=LATENCY_SECONDS)

    @override
    def _process_stream(self, stream: Any) -> None:
        """Write blocks resampled to the device's sample rate, because not every device supports the model's."""
        buffer = self._buffer
        resampler = soxr.ResampleStream(buffer.sample_rate, stream.samplerate, 1)
        block_frames = int(BLOCK_SECONDS * buffer.sample_rate)
        latency_frames = int(stream.latency * buffer.sample_rate)
        next_frame = self.position
        silent_frames = 0
        while not self._stop_event.is_set():
            is_complete = buffer.is_complete  # read first, so that a last chunk appended meanwhile is not lost
            frame_count = block_frames if next_frame or buffer.is_ready else 0
            samples = downmix_to_mono(buffer.spool.read(next_frame, next_frame + frame_count))
            if len(samples):
                next_frame += len(samples)
                silent_frames = 0
            elif is_complete and silent_frames > latency_frames + block_frames:
                return
            else:  # silence keeps the stream running until the next chunk, and flushes the last one
                samples = np.zeros(block_frames, np.float32)
                silent_frames += block_frames
            stream.write(resampler.resample_chunk(samples))
            queued_frames = max(0, latency_frames - silent_frames)
            self.position = max(self.position, next_frame - queued_frames)
