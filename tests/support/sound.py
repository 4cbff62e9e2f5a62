"""Measurements of synthesized speech."""

import numpy as np

from timbrel.audio.pitch import PITCH_SAMPLE_RATE, track_pitch
from timbrel.audio.reader import downmix_to_mono, resample
from timbrel.audio.vad import split_at_pauses

SPEECH_TRANSCRIPT = "We meet at the station on Monday.\n\nPlease bring the blue folder with you."
REFERENCE_PITCH_HZ = 100
VAD_SAMPLE_RATE = 24_000


def measure_pitch_semitones(samples, sample_rate):
    """Return the median pitch in semitones above `REFERENCE_PITCH_HZ`."""
    f0 = track_pitch(resample(downmix_to_mono(samples), sample_rate, PITCH_SAMPLE_RATE))
    return 12 * np.log2(np.median(f0) / REFERENCE_PITCH_HZ)


def find_speech_ranges(samples, sample_rate):
    """Return the start and end in seconds, [ranges, 2], of the speech between pauses of over a second."""
    waveform = resample(downmix_to_mono(samples), sample_rate, VAD_SAMPLE_RATE)
    return np.array(split_at_pauses(waveform, VAD_SAMPLE_RATE, max_seconds=1000)) / VAD_SAMPLE_RATE
