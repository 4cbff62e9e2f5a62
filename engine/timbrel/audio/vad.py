"""Energy-based voice activity detection (VAD), for cutting audio between words. A frame is 10 ms."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from timbrel.audio import Samples

VAD_FRAMES_PER_SECOND = 100
MIN_ACTIVE_FRAMES = 4  # consecutive frames above the threshold that count as speech
MIN_PAUSE_FRAMES = 16  # longer than the closure of a "t" or a "k"
MAX_INNER_PAUSE_FRAMES = 100  # a longer pause always ends a range
MARGIN_FRAMES = 3

MIN_THRESHOLD_DB = -80
INAUDIBLE_DB = -55
QUIET_BELOW_SPEECH_DB = 30
TRUNCATED_BELOW_SPEECH_DB = 18  # a recording that ends louder than this was cut in mid-word
# In a noisy recording, the threshold rises above the noise floor but stays below the speech.
THRESHOLD_ABOVE_NOISE_DB = 6
MIN_THRESHOLD_BELOW_SPEECH_DB = 15
NOISE_PERCENTILE = 3
SPEECH_PERCENTILE = 90

type FrameLevels = NDArray[np.float32]


@dataclass(frozen=True)
class SpeechExcerpt:
    """The leading speech of a recording."""

    samples: Samples
    is_complete: bool  # False if the speech continues after it


@dataclass(frozen=True)
class _VoiceActivity:
    speech_db: float
    threshold_db: float
    active_frames: NDArray[np.intp]  # the first index of each window of MIN_ACTIVE_FRAMES above the threshold


def compute_frame_levels(waveform: Samples, hop_size: int) -> FrameLevels:
    """Return the level in dBFS of each whole frame of `hop_size` samples, ignoring any DC offset."""
    frame_count = len(waveform) // hop_size
    frames = waveform[: frame_count * hop_size].reshape(-1, hop_size)
    levels_db: FrameLevels = 10 * np.log10(frames.var(axis=1) + 1e-12)
    return levels_db


def extract_leading_speech(waveform: Samples, sample_rate: int, max_seconds: float) -> SpeechExcerpt:
    """Return the speech without its surrounding silence. If it is too long or truncated, end it at a pause."""
    hop_size = sample_rate // VAD_FRAMES_PER_SECOND
    levels_db = compute_frame_levels(waveform, hop_size)
    activity = _detect_activity(levels_db)
    if not len(activity.active_frames):
        return SpeechExcerpt(waveform[:0], is_complete=True)
    start = max(0, int(activity.active_frames[0]) - MARGIN_FRAMES)
    end = min(len(levels_db), int(activity.active_frames[-1]) + MIN_ACTIVE_FRAMES + MARGIN_FRAMES)
    max_frames = int(max_seconds * VAD_FRAMES_PER_SECOND)
    is_truncated = levels_db[-2:].mean() > max(activity.speech_db - TRUNCATED_BELOW_SPEECH_DB, activity.threshold_db)
    is_complete = end - start <= max_frames and not is_truncated
    if not is_complete and end - start >= 2 * MIN_PAUSE_FRAMES:
        search_levels_db = levels_db[start : start + max_frames + MIN_PAUSE_FRAMES]
        end = start + _find_last_pause(search_levels_db, activity.threshold_db, max_frames)
    return SpeechExcerpt(waveform[start * hop_size : end * hop_size], is_complete)


def split_at_pauses(waveform: Samples, sample_rate: int, max_seconds: float) -> list[tuple[int, int]]:
    """Return the (start, end) sample indices of each range of speech, none longer than `max_seconds`."""
    hop_size = sample_rate // VAD_FRAMES_PER_SECOND
    frame_ranges = find_speech_frame_ranges(compute_frame_levels(waveform, hop_size), max_seconds)
    return [(start * hop_size, end * hop_size) for start, end in frame_ranges]


def find_speech_frame_ranges(levels_db: FrameLevels, max_seconds: float) -> list[tuple[int, int]]:
    """Return the (start, end) frame indices of each range of speech, none longer than `max_seconds`."""
    active_frames = _detect_activity(levels_db).active_frames
    if not len(active_frames):
        return []
    max_frames = int(max_seconds * VAD_FRAMES_PER_SECOND) - 2 * MARGIN_FRAMES
    utterance_offsets = np.flatnonzero(np.diff(active_frames) > MAX_INNER_PAUSE_FRAMES) + 1
    frame_ranges = []
    for utterance_frames in np.split(active_frames, utterance_offsets):
        for start, end in _split_utterance(levels_db, utterance_frames, max_frames):
            frame_ranges.append((max(0, start), min(end, len(levels_db))))
    return frame_ranges


def measure_audible_seconds(waveform: Samples, sample_rate: int) -> float:
    """Return the total duration above `INAUDIBLE_DB`, for audio at about the models' output level."""
    levels_db = compute_frame_levels(waveform, sample_rate // VAD_FRAMES_PER_SECOND)
    return np.count_nonzero(levels_db > INAUDIBLE_DB) / VAD_FRAMES_PER_SECOND


def trim_silence(waveform: Samples, sample_rate: int) -> Samples:
    """Remove leading and trailing silence, leaving a short margin."""
    hop_size = sample_rate // VAD_FRAMES_PER_SECOND
    levels_db = compute_frame_levels(waveform, hop_size)
    if not len(levels_db):
        return waveform
    threshold_db = np.percentile(levels_db, SPEECH_PERCENTILE) - QUIET_BELOW_SPEECH_DB
    active_frames = np.flatnonzero(levels_db >= threshold_db)
    start = max(0, int(active_frames[0]) - MARGIN_FRAMES)
    end = int(active_frames[-1]) + 1 + 2 * MARGIN_FRAMES
    return waveform[start * hop_size : end * hop_size]


def _detect_activity(levels_db: FrameLevels) -> _VoiceActivity:
    frame_count = len(levels_db)
    if frame_count < 2 * MIN_PAUSE_FRAMES:
        return _VoiceActivity(0, 0, np.empty(0, np.intp))
    # The speech level is that of the nth loudest frame, so that a click or a shout does not set it.
    speech_rank = max(min(50, frame_count // 8), frame_count // 240)
    speech_db = float(np.sort(levels_db)[-speech_rank])
    noise_db = float(np.percentile(levels_db, NOISE_PERCENTILE))
    noise_threshold_db = min(noise_db + THRESHOLD_ABOVE_NOISE_DB, speech_db - MIN_THRESHOLD_BELOW_SPEECH_DB)
    threshold_db = max(speech_db - QUIET_BELOW_SPEECH_DB, noise_threshold_db, MIN_THRESHOLD_DB)
    is_active = sliding_window_view(levels_db > threshold_db, MIN_ACTIVE_FRAMES).all(axis=1)
    return _VoiceActivity(speech_db, threshold_db, np.flatnonzero(is_active))


def _split_utterance(
    levels_db: FrameLevels, active_frames: NDArray[np.intp], max_frames: int
) -> Iterator[tuple[int, int]]:
    """Yield frame ranges of up to `max_frames` plus margins, cut at the longest pause or else the quietest point."""
    while active_frames[-1] + MIN_ACTIVE_FRAMES - active_frames[0] > max_frames:
        start = int(active_frames[0])
        # A range has at least a quarter of `max_frames`, and leaves at least a fifth for the next one.
        min_length = max_frames // 4
        max_length = min(max_frames, int(active_frames[-1]) - start - max_frames // 5)
        cut_bounds = [start + min_length, start + max_length - MIN_ACTIVE_FRAMES]
        first_index, last_index = np.searchsorted(active_frames, cut_bounds)
        gaps = np.diff(active_frames[first_index - 1 : last_index + 1])
        if len(gaps) and gaps.max() >= MIN_PAUSE_FRAMES:
            next_index = int(first_index + gaps.argmax())
            end = int(active_frames[next_index - 1]) + MIN_ACTIVE_FRAMES + MARGIN_FRAMES
        else:
            end = start + _find_quietest_frame(levels_db[start:], max_length // 2, max_length)
            next_index = int(np.searchsorted(active_frames, end + MARGIN_FRAMES))
        yield start - MARGIN_FRAMES, end
        active_frames = active_frames[min(next_index, len(active_frames) - 1) :]
    yield int(active_frames[0]) - MARGIN_FRAMES, int(active_frames[-1]) + MIN_ACTIVE_FRAMES + MARGIN_FRAMES


def _find_last_pause(levels_db: FrameLevels, threshold_db: float, max_frames: int) -> int:
    """Return the start of the last pause that keeps at least 40% of the frames, or else the quietest frame."""
    min_frames = min(max_frames, len(levels_db)) * 2 // 5
    is_pause = sliding_window_view(levels_db <= threshold_db, MIN_PAUSE_FRAMES).all(axis=1)
    pause_starts = np.flatnonzero(is_pause[1:] & ~is_pause[:-1]) + 1 + MARGIN_FRAMES
    pause_starts = pause_starts[(pause_starts >= min_frames) & (pause_starts <= max_frames)]
    if len(pause_starts):
        return int(pause_starts[-1])
    return _find_quietest_frame(levels_db, min_frames, max_frames)


def _find_quietest_frame(levels_db: FrameLevels, start: int, end: int) -> int:
    """Return the index in [start, end) with the lowest moving average."""
    window_size = MIN_PAUSE_FRAMES // 2
    mean_levels_db = sliding_window_view(levels_db[start:end], window_size).mean(axis=1)
    return start + int(mean_levels_db.argmin()) + window_size // 2
