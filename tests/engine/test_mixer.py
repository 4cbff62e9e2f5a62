"""The streaming overlap-add mixer."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from timbrel.audio.mixer import OverlapAddMixer

MAX_START = 300
MAX_LENGTH = 200


@given(st.lists(st.tuples(st.integers(0, MAX_START), st.integers(1, MAX_LENGTH)), max_size=20))
def test_output_is_sum_of_segments(starts_and_lengths):
    mixer = OverlapAddMixer()
    expected = np.zeros(MAX_START + MAX_LENGTH, np.float32)
    blocks = []
    for start, length in sorted(starts_and_lengths):
        blocks += mixer.flush_until(start)
        mixer.add(start, np.arange(length, dtype=np.float32))
        expected[start : start + length] += np.arange(length)
    blocks += mixer.flush_until(len(expected))
    assert np.array_equal(np.concatenate(blocks), expected)
