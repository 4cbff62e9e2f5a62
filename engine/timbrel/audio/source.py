"""Random access to an input recording of any length."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr

from timbrel.audio import Samples
from timbrel.audio.reader import downmix_to_mono, open_audio, read_blocks
from timbrel.audio.spool import Spool
from timbrel.audio.vad import VAD_FRAMES_PER_SECOND, FrameLevels, compute_frame_levels, find_speech_frame_ranges
from timbrel.errors import Refused, UnusableFileError
from timbrel.utils.progress import ProgressMonitor

MAX_SOURCE_HOURS = 12
MAX_SOURCE_SECONDS = MAX_SOURCE_HOURS * 3600
MIN_SILENT_SECONDS = 0.5  # a shorter recording without speech is reported as too short instead of silent
LEVEL_BLOCK_FRAMES = 1000


@dataclass(frozen=True)
class TimeRange:
    """An interval of a recording, in seconds."""

    start: float
    end: float

    @property
    def duration_seconds(self) -> float:
        return self.end - self.start


class AudioSource:
    """A recording, decoded once to a spool as mono samples at `sample_rate`.

    `levels_db` has the level of each VAD frame, and `speech_rms` is the RMS of the speech without its long pauses.
    The constructor raises `Refused` if the file is unreadable, silent or longer than `MAX_SOURCE_HOURS`.
    """

    def __init__(self, path: Path, sample_rate: int, monitor: ProgressMonitor) -> None:
        self.path = path
        self.sample_rate = sample_rate
        self._spool = Spool()
        self._decode_file(monitor)
        self.levels_db = self._compute_levels()
        speech_ranges = self.find_speech_ranges(MAX_SOURCE_SECONDS + 1)
        if not speech_ranges:
            reason = "it is silent" if self.duration_seconds >= MIN_SILENT_SECONDS else "it is too short"
            raise UnusableFileError(path, reason)
        self.speech_rms = self._compute_rms(speech_ranges)

    @property
    def duration_seconds(self) -> float:
        return len(self._spool) / self.sample_rate

    def find_speech_ranges(self, max_seconds: float) -> list[TimeRange]:
        """Return the ranges that have speech, split at pauses so that none exceeds `max_seconds`."""
        return [
            TimeRange(start_frame / VAD_FRAMES_PER_SECOND, end_frame / VAD_FRAMES_PER_SECOND)
            for start_frame, end_frame in find_speech_frame_ranges(self.levels_db, max_seconds)
        ]

    def pad_range(self, time_range: TimeRange, before_seconds: float, after_seconds: float) -> TimeRange:
        """Extend `time_range` at both ends, within the recording."""
        start = max(0, time_range.start - before_seconds)
        end = min(self.duration_seconds, time_range.end + after_seconds)
        return TimeRange(start, end)

    def read(self, time_range: TimeRange) -> Samples:
        return self._spool.read(round(time_range.start * self.sample_rate), round(time_range.end * self.sample_rate))

    @staticmethod
    def to_frame_slice(time_range: TimeRange) -> slice:
        """Convert `time_range` to a slice of `levels_db`."""
        return slice(round(time_range.start * VAD_FRAMES_PER_SECOND), round(time_range.end * VAD_FRAMES_PER_SECOND))

    def _decode_file(self, monitor: ProgressMonitor) -> None:
        monitor.report_progress("Reading the recording")
        with open_audio(self.path, MAX_SOURCE_SECONDS + 1, monitor.raise_if_cancelled) as audio_file:
            if audio_file.frames > MAX_SOURCE_SECONDS * audio_file.samplerate:
                raise Refused(f"{self.path} lasts more than {MAX_SOURCE_HOURS} hours. Split it first.")
            resampler = soxr.ResampleStream(audio_file.samplerate, self.sample_rate, num_channels=1)
            for block in read_blocks(audio_file, str(self.path), audio_file.frames):
                monitor.raise_if_cancelled()
                self._spool.append(resampler.resample_chunk(downmix_to_mono(block)))
            self._spool.append(resampler.resample_chunk(np.empty(0, np.float32), last=True))

    def _compute_levels(self) -> FrameLevels:
        hop_size = self.sample_rate // VAD_FRAMES_PER_SECOND
        blocks = self._spool.iter_blocks(LEVEL_BLOCK_FRAMES * hop_size)
        block_levels = [compute_frame_levels(block, hop_size) for block in blocks]
        return np.concatenate([np.empty(0, np.float32), *block_levels])

    def _compute_rms(self, time_ranges: list[TimeRange]) -> float:
        range_levels = (self.levels_db[self.to_frame_slice(time_range)] for time_range in time_ranges)
        energy = sum(float((10 ** (levels_db / 10)).sum()) for levels_db in range_levels)
        total_seconds = sum(time_range.duration_seconds for time_range in time_ranges)
        return math.sqrt(energy / VAD_FRAMES_PER_SECOND / total_seconds)
