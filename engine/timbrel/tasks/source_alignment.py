"""Aligns synthesized segments with the timing and loudness of their source recording."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from timbrel.audio import Samples
from timbrel.audio.loudness import apply_gain, compute_normalization_gain
from timbrel.audio.mixer import OverlapAddMixer
from timbrel.audio.source import AudioSource, TimeRange
from timbrel.take import Take

MAX_RELATIVE_LEVEL = 2.0
HOLDBACK_SECONDS = 1.0  # of each segment's end, which the next segment may overlap


class PositionedSegment(NamedTuple):
    """The audio that replaces one time range of the source."""

    source_range: TimeRange
    samples: Samples
    warnings: tuple[str, ...] = ()


def align_to_source(
    source: AudioSource, segments: Iterable[PositionedSegment], time_scale: float, seed: int
) -> Iterator[Take]:
    """Mix `segments` into chunks that together last `time_scale` times as long as `source`.

    Each segment starts where its source range does, and has that range's level relative to the whole source.
    """
    sample_rate = source.sample_rate
    total_samples = max(1, round(source.duration_seconds * time_scale * sample_rate))
    holdback_samples = round(HOLDBACK_SECONDS * max(1, time_scale) * sample_rate)
    mixer = OverlapAddMixer()
    pending_warnings: list[str] = []

    def flush_chunks(end_sample: int) -> Iterator[Take]:
        for block in mixer.flush_until(end_sample):
            yield Take(block, sample_rate, seed, tuple(pending_warnings), last=mixer.position == total_samples)
            pending_warnings.clear()

    # The loop leaves at least one sample unflushed, so that a last chunk remains to carry the final warnings.
    for source_range, samples, warnings in segments:
        start_sample = round(source_range.start * time_scale * sample_rate)
        yield from flush_chunks(min(start_sample, total_samples - 1))
        relative_level = min(float(np.std(source.read(source_range))) / source.speech_rms, MAX_RELATIVE_LEVEL)
        mixer.add(start_sample, apply_gain(samples, relative_level * compute_normalization_gain(samples)))
        pending_warnings += warnings
        yield from flush_chunks(min(mixer.end - holdback_samples, total_samples - 1))
    yield from flush_chunks(total_samples)
