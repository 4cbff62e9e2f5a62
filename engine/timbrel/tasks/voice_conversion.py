"""Voice conversion: a recording in another timbre, with its own words, timing and melody.

The source's speech codes are decoded directly, without the autoregressive stage.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from timbrel.audio import Samples
from timbrel.audio.pitch import compute_semitone_shift
from timbrel.audio.source import AudioSource, TimeRange
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import AcousticInput, DecodeOptions, EncodedReference
from timbrel.take import Take
from timbrel.tasks.oom_retry import retry_with_bisection
from timbrel.tasks.pitch_range import track_reference_pitch, track_source_pitch
from timbrel.tasks.reference_audio import create_normalized_clip
from timbrel.tasks.source_alignment import PositionedSegment, align_to_source
from timbrel.types.request import Request
from timbrel.utils.memory import trim_heap
from timbrel.utils.progress import ProgressMonitor

MAX_SEGMENT_SECONDS = 20
MIN_SPLIT_SECONDS = 3
LEFT_CONTEXT_SECONDS = 0.08
RIGHT_CONTEXT_SECONDS = 0.12
CROSSFADE_SECONDS = 0.02


class _CodeSegment(NamedTuple):
    codes: list[int]
    noise_key: int  # combined with the take's seed


class VoiceConversionTask:
    """Converts a source segment by segment. Requires the engine lock."""

    def __init__(
        self,
        context: InferenceContext,
        request: Request,
        source: AudioSource,
        timbre: EncodedReference,
        decode_options: DecodeOptions,
        monitor: ProgressMonitor,
    ) -> None:
        self._context = context
        self._model = context.model
        self._source = source
        self._timbre = timbre
        self._decode_options = decode_options
        self._monitor = monitor
        self._seed = request.seed or 0
        self._time_scale = request.compute_time_scale(source.duration_seconds)
        self._semitones = request.pitch
        if self._semitones is None:
            source_f0 = track_source_pitch(source)
            self._semitones = compute_semitone_shift(source_f0, track_reference_pitch(context.model, timbre))

    def generate_chunks(self) -> Iterator[Take]:
        return align_to_source(self._source, self._convert_segments(), self._time_scale, self._seed)

    def _convert_segments(self) -> Iterator[PositionedSegment]:
        """Yield the converted segments. Each includes some context, and crossfades where it overlaps a neighbor."""
        max_seconds = min(2 * self._model.capabilities.max_reference_seconds, MAX_SEGMENT_SECONDS)
        ranges = [
            self._source.pad_range(speech_range, LEFT_CONTEXT_SECONDS, RIGHT_CONTEXT_SECONDS)
            for speech_range in self._source.find_speech_ranges(max_seconds)
        ]
        overlap_seconds = [0, *(previous.end - current.start for previous, current in pairwise(ranges)), 0]

        def estimate_cost(index: int) -> float:
            return self._context.runner.estimate_decode_cost(self._timbre, ranges[index].duration_seconds)

        for indices in self._context.scheduler.batch_by_cost(range(len(ranges)), estimate_cost):
            self._monitor.report_progress("Converting", indices[0] / len(ranges))
            waveforms = self._decode_batch(
                [_CodeSegment(self._encode_range(ranges[index]), index) for index in indices]
            )
            for index, waveform in zip(indices, waveforms, strict=True):
                sample_count = round(ranges[index].duration_seconds * self._time_scale * self._source.sample_rate)
                samples = waveform[:sample_count]
                self._fade_in(samples, overlap_seconds[index])
                self._fade_in(samples[::-1], overlap_seconds[index + 1])
                yield PositionedSegment(ranges[index], samples)
            trim_heap()

    def _encode_range(self, time_range: TimeRange) -> list[int]:
        clip = create_normalized_clip(self._model, self._source.read(time_range), self._monitor)
        return self._model.encoder.encode_speech(clip, self._semitones or None)

    def _decode_batch(self, segments: Sequence[_CodeSegment]) -> list[Samples]:
        codec = self._model.codec

        def decode_together(batch: Sequence[_CodeSegment]) -> list[Samples]:
            inputs = [
                AcousticInput(self._timbre, codes, np.random.default_rng([self._seed, noise_key]), self._time_scale)
                for codes, noise_key in batch
            ]
            return self._context.runner.decode_audio(inputs, self._decode_options, self._monitor)

        def can_split(segment: _CodeSegment) -> bool:
            return codec.get_duration(segment.codes) >= MIN_SPLIT_SECONDS

        def decode_halves(segment: _CodeSegment) -> list[Samples]:
            middle = codec.count_frames(segment.codes) // 2 * codec.codebook_count
            (first_half,) = self._decode_batch([segment._replace(codes=segment.codes[:middle])])
            (second_half,) = self._decode_batch([segment._replace(codes=segment.codes[middle:])])
            return [np.concatenate([first_half, second_half])]

        return retry_with_bisection(self._context, segments, decode_together, can_split, decode_halves, self._monitor)

    def _fade_in(self, samples: Samples, overlap_seconds: float) -> None:
        """Apply an equal-power fade in place, centered in the overlap with the previous segment."""
        sample_rate = self._source.sample_rate
        center_seconds = max(overlap_seconds * self._time_scale, CROSSFADE_SECONDS) / 2
        fade_length = min(len(samples), round(2 * center_seconds * sample_rate))
        ramp = (np.arange(fade_length) / sample_rate - center_seconds) / CROSSFADE_SECONDS + 0.5
        samples[:fade_length] *= np.sin(np.pi / 2 * ramp.clip(0, 1))
