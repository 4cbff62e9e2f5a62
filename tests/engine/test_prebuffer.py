"""The estimate of the playback delay that prevents an underrun. All times are simulated."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from timbrel.loader.device import BatchLimits
from timbrel.runtime.scheduler import Scheduler
from timbrel.tasks.prebuffer import LOOKAHEAD_BATCH_COUNT, PrebufferEstimator
from timbrel.tasks.segments import SECONDS_PER_CHAR, SegmentRequest
from timbrel.text.segmentation import TextSegment

CHAR_COUNTS = st.lists(st.integers(3, 240), min_size=2, max_size=LOOKAHEAD_BATCH_COUNT)
DEVICE_LIMITS = st.sampled_from([BatchLimits(8, 0), BatchLimits(8, 4096), BatchLimits(32, 8192)])


def create_plan(char_counts, limits):
    segments = [
        SegmentRequest(TextSegment("a" * char_count, 0), (index,), conditioning=None)
        for index, char_count in enumerate(char_counts)
    ]
    return Scheduler(limits).plan_segments(
        segments,
        get_char_count=lambda segment: segment.char_count,
        get_cost=lambda segment: 250 + 100 * SECONDS_PER_CHAR * segment.char_count,
        ramp_up=True,
    )


def simulate_batches(plan):
    """Return the cost and the audio duration of each decoding batch.

    The coefficients differ by 10% from the estimator's own, as on real hardware.
    """
    costs = []
    durations_seconds = []
    for generation_batch in plan:
        max_char_count = max(segment.char_count for batch in generation_batch for segment in batch)
        generation_cost = 1.1 * max_char_count * SECONDS_PER_CHAR
        for batch in generation_batch:
            audio_seconds = sum(segment.char_count for segment in batch) * SECONDS_PER_CHAR
            costs.append(generation_cost + 2 * audio_seconds + 4.5 * len(batch))
            durations_seconds.append(audio_seconds)
            generation_cost = 0  # only the first decoding batch waits for generation
    return costs, durations_seconds


@given(CHAR_COUNTS, DEVICE_LIMITS, st.floats(0.01, 0.9))
def test_delay_prevents_underrun_without_being_excessive(char_counts, limits, real_time_factor):
    plan = create_plan(char_counts, limits)
    costs, durations_seconds = simulate_batches(plan)
    remaining_seconds = real_time_factor * sum(durations_seconds[1:])
    seconds_per_cost = remaining_seconds / sum(costs[1:])
    estimator = PrebufferEstimator(plan, reference_seconds=5)
    delay_seconds = estimator.record_batch(seconds_per_cost * costs[0], durations_seconds[0])

    # How long after playback needs it each later batch would arrive, with no delay.
    max_lateness_seconds = max(
        seconds_per_cost * sum(costs[1 : index + 1]) - sum(durations_seconds[:index]) for index in range(1, len(costs))
    )
    assert max_lateness_seconds <= delay_seconds <= max(0, max_lateness_seconds + 0.5 * remaining_seconds)


@pytest.mark.parametrize("elapsed_seconds", [0.3, 60], ids=["much faster than real time", "slower than real time"])
def test_delay_is_zero_when_unnecessary_or_insufficient(elapsed_seconds):
    estimator = PrebufferEstimator(create_plan([60] * 20, BatchLimits(8, 0)), reference_seconds=3)
    assert estimator.record_batch(elapsed_seconds, audio_seconds=4) == 0
