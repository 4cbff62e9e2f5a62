"""Estimates how long a player must buffer a stream to avoid an underrun."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from timbrel.runtime.scheduler import GenerationBatch
from timbrel.tasks.segments import SECONDS_PER_CHAR, SegmentRequest

LOOKAHEAD_BATCH_COUNT = 8
SAFETY_FACTOR = 1.25


class _BatchEstimate(NamedTuple):
    cost: float  # in seconds of audio passed through a network
    audio_seconds: float


class PrebufferEstimator:
    """Predicts, from the throughput so far, whether playback that started now would overtake synthesis."""

    def __init__(self, plan: Sequence[GenerationBatch[SegmentRequest]], reference_seconds: float) -> None:
        self._estimates = list(_estimate_batches(plan, reference_seconds))
        self._completed_count = 0
        self._completed_cost = 0.0
        self._elapsed_seconds = 0.0
        self._audio_seconds = 0.0

    @property
    def completed_fraction(self) -> float:
        return self._completed_count / len(self._estimates)

    def record_batch(self, elapsed_seconds: float, audio_seconds: float) -> float:
        """Record one finished decoding batch, and return the seconds by which playback should be delayed.

        Returns 0 if synthesis is slower than real time, since no delay would then be enough.
        """
        self._completed_cost += self._estimates[self._completed_count].cost
        self._completed_count += 1
        self._elapsed_seconds += elapsed_seconds
        self._audio_seconds += audio_seconds

        upcoming = self._estimates[self._completed_count : self._completed_count + LOOKAHEAD_BATCH_COUNT]
        seconds_per_cost = self._elapsed_seconds / self._completed_cost
        upcoming_compute_seconds = seconds_per_cost * sum(batch.cost for batch in upcoming)
        if upcoming_compute_seconds >= sum(batch.audio_seconds for batch in upcoming):
            return 0.0

        delay_seconds = 0.0
        deficit_seconds = -self._audio_seconds
        for batch in upcoming:
            deficit_seconds += SAFETY_FACTOR * seconds_per_cost * batch.cost
            delay_seconds = max(delay_seconds, deficit_seconds)
            deficit_seconds -= batch.audio_seconds
        return delay_seconds


def _estimate_batches(
    plan: Sequence[GenerationBatch[SegmentRequest]], reference_seconds: float
) -> Iterator[_BatchEstimate]:
    """Yield an estimate for each decoding batch. Decoding costs the speech twice and each reference once."""
    for generation_batch in plan:
        max_char_count = max(segment.char_count for batch in generation_batch for segment in batch)
        generation_cost = max_char_count * SECONDS_PER_CHAR
        for batch in generation_batch:
            audio_seconds = sum(segment.char_count for segment in batch) * SECONDS_PER_CHAR
            yield _BatchEstimate(generation_cost + 2 * audio_seconds + len(batch) * reference_seconds, audio_seconds)
            generation_cost = 0  # only the first decoding batch waits for generation
