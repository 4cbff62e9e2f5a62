"""Segmentation of audio at its pauses."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from timbrel.audio.vad import split_at_pauses

SAMPLE_RATE = 8000
FRAME_SAMPLES = SAMPLE_RATE // 100
LEADING_SILENCE_FRAMES = 60
MAX_SEGMENT_SECONDS = 6
SPEECH_AND_SILENCE_FRAMES = st.tuples(st.integers(30, 1500), st.integers(0, 200))


@given(st.lists(SPEECH_AND_SILENCE_FRAMES, min_size=1, max_size=8))
def test_segments_are_ordered_bounded_and_cover_speech(run_lengths):
    runs = [np.repeat([1, 0], frame_counts) for frame_counts in [(0, LEADING_SILENCE_FRAMES), *run_lengths]]
    speech_mask = np.concatenate(runs).repeat(FRAME_SAMPLES)
    noise = np.random.default_rng(0).normal(0, 0.1, len(speech_mask))
    waveform = (speech_mask * noise).astype(np.float32)

    ranges = split_at_pauses(waveform, SAMPLE_RATE, MAX_SEGMENT_SECONDS)
    boundaries = np.ravel(ranges).tolist()
    assert boundaries == sorted(boundaries)
    assert max(end - start for start, end in ranges) <= MAX_SEGMENT_SECONDS * SAMPLE_RATE
    assert sum(speech_mask[start:end].sum() for start, end in ranges) >= 0.99 * speech_mask.sum()
