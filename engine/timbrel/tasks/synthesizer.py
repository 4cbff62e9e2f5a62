"""Turns segments into audio, with the retries for silence and out-of-memory errors that all tasks share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from timbrel.audio import Samples
from timbrel.audio.vad import measure_audible_seconds
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import AcousticInput, DecodeOptions
from timbrel.tasks.oom_retry import retry_with_bisection
from timbrel.tasks.segments import SegmentRequest
from timbrel.tasks.token_generation import (
    MAX_ATTEMPTS,
    NOISE_BRANCH,
    GeneratedSegment,
    TokenGenerator,
    bisect_segment,
    create_segment_rng,
    reseed_segment,
)
from timbrel.utils.memory import trim_heap
from timbrel.utils.progress import ProgressMonitor

# A segment with less audible time than this is silent. Speech has about four times as much.
MIN_AUDIBLE_SECONDS = 0.05
MIN_AUDIBLE_SECONDS_PER_CHAR = 0.012

type DecodedSegment = tuple[GeneratedSegment, Samples]


class SegmentSynthesizer:
    """Runs both stages of a model on segments. Requires the engine lock."""

    def __init__(self, context: InferenceContext, decode_options: DecodeOptions, monitor: ProgressMonitor) -> None:
        self.token_generator = TokenGenerator(context, monitor)
        self._context = context
        self._decode_options = decode_options
        self._monitor = monitor

    def generate_segments(self, segments: Sequence[SegmentRequest]) -> dict[SegmentRequest, list[GeneratedSegment]]:
        """Generate the speech codes of `segments`. If memory runs out, drop the caches and try once more."""
        generate_codes = partial(self.token_generator.generate_segments, segments)
        try:
            return self._context.retry_in_float32(generate_codes, self._monitor)
        except torch.OutOfMemoryError:
            pass
        self._context.free_memory()  # outside the handler, whose traceback still references tensors
        return self._context.retry_in_float32(generate_codes, self._monitor)

    def decode_segments(
        self, segments: Sequence[GeneratedSegment], max_attempts: int = MAX_ATTEMPTS
    ) -> Iterator[DecodedSegment]:
        """Yield the audio of `segments` in order. A retry may replace a segment with another one or with several."""
        for segment, samples in self._decode_batch(segments):
            if not self._is_silent(segment, samples):
                yield segment, samples
            elif max_attempts > 1:
                replacements = self._regenerate_segment(segment, [reseed_segment(segment.request)])
                yield from self.decode_segments(replacements, max_attempts - 1)
            else:
                yield replace(segment, defect="came out silent."), samples
        if self._context.model.device.type == "cpu":
            trim_heap()

    def _is_silent(self, segment: GeneratedSegment, samples: Samples) -> bool:
        min_speech_seconds = MIN_AUDIBLE_SECONDS_PER_CHAR * segment.request.char_count * min(1, segment.time_scale)
        audible_seconds = measure_audible_seconds(samples, self._context.model.codec.sample_rate)
        return audible_seconds < max(MIN_AUDIBLE_SECONDS, min_speech_seconds)

    def _decode_batch(self, segments: Sequence[GeneratedSegment]) -> list[DecodedSegment]:
        def decode_together(batch: Sequence[GeneratedSegment]) -> list[DecodedSegment]:
            inputs = [_build_acoustic_input(segment) for segment in batch]
            waveforms = self._context.runner.decode_audio(inputs, self._decode_options, self._monitor)
            return list(zip(batch, waveforms, strict=True))

        def can_split(segment: GeneratedSegment) -> bool:
            return bool(bisect_segment(segment.request))

        def decode_fragments(segment: GeneratedSegment) -> list[DecodedSegment]:
            fragments = self._regenerate_segment(segment, bisect_segment(segment.request))
            return [decoded for fragment in fragments for decoded in self._decode_batch([fragment])]

        return retry_with_bisection(
            self._context, segments, decode_together, can_split, decode_fragments, self._monitor
        )

    def _regenerate_segment(self, original: GeneratedSegment, requests: list[SegmentRequest]) -> list[GeneratedSegment]:
        """Generate `requests` to replace `original`. If it has a target duration, together they keep that."""
        results = self.generate_segments(requests)
        replacements = [segment for request in requests for segment in results[request]]
        time_scale = original.time_scale
        if original.request.conditioning.has_target_duration:
            time_scale *= len(original.codes) / sum(len(segment.codes) for segment in replacements)
        return [replace(segment, time_scale=time_scale) for segment in replacements]


def concatenate_segments(segments: Sequence[DecodedSegment]) -> tuple[Samples, tuple[str, ...]]:
    """Return the samples of `segments` end to end, and all their warnings."""
    warnings = tuple(warning for segment, _ in segments for warning in segment.warnings)
    return np.concatenate([samples for _, samples in segments]), warnings


def _build_acoustic_input(segment: GeneratedSegment) -> AcousticInput:
    conditioning = segment.request.conditioning
    rng = create_segment_rng(segment.request, NOISE_BRANCH)
    return AcousticInput(conditioning.timbre, segment.codes, rng, segment.time_scale, conditioning.semitones)
