"""Generates and validates the speech codes of segments.

A segment that skips words, repeats them or never stops is sampled again, and after that split in two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from timbrel.errors import Refused, TimbrelError
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import CodeRequest, GeneratedCodes, SegmentPrompt, StylePrompt
from timbrel.tasks.segments import SegmentRequest
from timbrel.text import segmentation
from timbrel.utils.progress import ProgressMonitor

MAX_SEGMENT_CHARS = 240
MIN_SPLIT_CHARS = 24
MIN_MELODY_SECONDS = 1
MAX_MELODY_SECONDS = 15

# The speaking rates for which KV cache positions are reserved: slow for codes, fast for text.
BUDGET_SECONDS_PER_CHAR = 0.082
BUDGET_CHARS_PER_SECOND = 18

# A style reference in this range, such as a sung one, scales the length limits by its own rate.
MIN_SLOW_SECONDS_PER_CHAR = 0.1
MAX_SLOW_SECONDS_PER_CHAR = 1.0
MIN_SLOW_SEGMENT_CHARS = 8

# A segment outside these bounds has skipped words or failed to stop.
MIN_SEGMENT_SECONDS = 0.2
MIN_SECONDS_PER_CHAR = 0.03
MAX_SECONDS_PER_CHAR = 0.16
MIN_MELODY_RATIO = 0.6
MAX_MELODY_RATIO = 1.25
DURATION_MARGIN_SECONDS = 1.0
MAX_ALIGNMENT_ERROR_CHARS = 5

MAX_ATTEMPTS = 3
# Branches of a segment's seed key. Those below MAX_ATTEMPTS belong to its sampling attempts.
NOISE_BRANCH = MAX_ATTEMPTS
SPLIT_BRANCH = MAX_ATTEMPTS + 1
RESEED_BRANCH = MAX_ATTEMPTS + 2

CONTEXT_FULL_MESSAGE = "The voice's clip fills the model's context length. Use a shorter clip."


@dataclass(frozen=True)
class GeneratedSegment:
    """The speech codes of a segment, with the result of validating them."""

    request: SegmentRequest
    codes: list[int]
    defect: str | None  # completes a sentence whose subject is the segment's text
    alignment_error: float = math.inf  # in characters; infinite if it was not measured
    time_scale: float = 1.0  # output duration / natural duration

    @property
    def warnings(self) -> tuple[str, ...]:
        if not self.defect:
            return ()
        return (f"“{self.request.text_segment.text}” {self.defect} Try another seed.",)


def bisect_segment(segment: SegmentRequest) -> list[SegmentRequest]:
    """Split `segment` for a retry. Returns [] if it has a melody or under 2 * MIN_SPLIT_CHARS characters."""
    if segment.melody is not None or segment.char_count < 2 * MIN_SPLIT_CHARS:
        return []
    max_chars = segment.char_count * 2 // 3 + 1
    return [
        replace(segment, text_segment=fragment, seed_key=(*segment.seed_key, SPLIT_BRANCH, index))
        for index, fragment in enumerate(segmentation.split_segment(segment.text_segment, max_chars))
    ]


def reseed_segment(segment: SegmentRequest) -> SegmentRequest:
    """Return `segment` with random numbers that are independent of its current ones."""
    return replace(segment, seed_key=(*segment.seed_key, RESEED_BRANCH))


def create_segment_rng(segment: SegmentRequest, branch: int) -> np.random.Generator:
    """Return a generator that depends only on the take's seed, the segment's seed key and `branch`."""
    seed_sequence = np.random.SeedSequence(segment.conditioning.seed, spawn_key=(*segment.seed_key, branch))
    return np.random.default_rng(seed_sequence)


class TokenGenerator:
    """Runs the autoregressive stage within the model's context length. Requires the engine lock."""

    def __init__(self, context: InferenceContext, monitor: ProgressMonitor) -> None:
        self._context = context
        self._codec = context.model.codec
        self._monitor = monitor

    def get_max_segment_chars(self, style: StylePrompt) -> int:
        """Return the length of the longest segment that fits the context after `style`."""
        free_positions = self._context.runner.count_free_positions(SegmentPrompt("", style))
        slowdown = self._compute_slowdown(style)
        # A character takes at most one text token, and then its share of the frames.
        positions_per_char = 1 + BUDGET_SECONDS_PER_CHAR * slowdown * self._codec.frame_rate
        max_chars = int(free_positions / positions_per_char)
        if max_chars < MIN_SPLIT_CHARS / slowdown:
            raise Refused(CONTEXT_FULL_MESSAGE)
        return max(min(max_chars, int(MAX_SEGMENT_CHARS / slowdown)), MIN_SLOW_SEGMENT_CHARS)

    def get_max_melody_seconds(self, style: StylePrompt | None) -> float:
        """Return the duration of the longest melody that fits the context after `style`.

        If `style` is None, the clip that gives the melody is also the style reference, and so counts twice.
        """
        free_positions = self._context.runner.count_free_positions(SegmentPrompt("", style or StylePrompt(), melody=()))
        positions_per_second = BUDGET_CHARS_PER_SECOND + self._codec.melody_frame_rate + self._codec.frame_rate
        overrun_per_second = (MAX_MELODY_RATIO - 1) * self._codec.frame_rate
        clip_count = 1 if style else 2
        max_seconds = free_positions / (clip_count * positions_per_second + overrun_per_second)
        if max_seconds < MIN_MELODY_SECONDS:
            raise Refused(CONTEXT_FULL_MESSAGE)
        return min(max_seconds, MAX_MELODY_SECONDS)

    def split_segment(self, segment: SegmentRequest) -> list[SegmentRequest]:
        """Split a segment without a melody into segments that fit the context."""
        max_chars = self.get_max_segment_chars(segment.conditioning.style)
        return [
            replace(segment, text_segment=fragment, seed_key=(*segment.seed_key, index))
            for index, fragment in enumerate(segmentation.split_segment(segment.text_segment, max_chars))
        ]

    def fits_context(self, segment: SegmentRequest) -> bool:
        """Return whether the segment's prompt and its expected frames fit the context."""
        seconds_per_char = BUDGET_SECONDS_PER_CHAR * self._compute_slowdown(segment.conditioning.style)
        expected_seconds = self._get_melody_seconds(segment) or seconds_per_char * segment.char_count
        return expected_seconds * self._codec.frame_rate < self._context.runner.count_free_positions(
            _build_prompt(segment)
        )

    def generate_segments(self, segments: Sequence[SegmentRequest]) -> dict[SegmentRequest, list[GeneratedSegment]]:
        """Return each segment's best attempt or, if it had to be split, the results of its fragments in order."""
        best_attempts = self._sample_with_retries(segments)
        results = {segment: [attempt] for segment, attempt in best_attempts.items()}

        defective = [segment for segment, attempt in best_attempts.items() if attempt.defect]
        fragments_by_segment = {segment: bisect_segment(segment) for segment in defective}
        all_fragments = [fragment for fragments in fragments_by_segment.values() for fragment in fragments]
        if not all_fragments:
            return results
        fragment_results = self.generate_segments(all_fragments)
        for segment, fragments in fragments_by_segment.items():
            if fragments:
                results[segment] = [result for fragment in fragments for result in fragment_results[fragment]]
        return results

    def _sample_with_retries(self, segments: Sequence[SegmentRequest]) -> dict[SegmentRequest, GeneratedSegment]:
        """Sample each segment until it has no defect, keeping the attempt with the smallest alignment error."""
        best_attempts: dict[SegmentRequest, GeneratedSegment] = {}
        pending = segments
        for attempt_index in range(MAX_ATTEMPTS):
            requests = [self._build_code_request(segment, attempt_index) for segment in pending]
            outputs = self._context.runner.generate_codes(requests, self._monitor.raise_if_cancelled)
            for segment, output in zip(pending, outputs, strict=True):
                attempt = self._validate_codes(segment, output)
                if segment not in best_attempts or attempt.alignment_error <= best_attempts[segment].alignment_error:
                    best_attempts[segment] = attempt
            pending = [segment for segment in pending if best_attempts[segment].defect]
            if not pending:
                break
        return best_attempts

    def _build_code_request(self, segment: SegmentRequest, attempt_index: int) -> CodeRequest:
        max_seconds_per_char = MAX_SECONDS_PER_CHAR * self._compute_slowdown(segment.conditioning.style)
        max_text_seconds = max_seconds_per_char * segment.max_spoken_char_count
        max_seconds = MAX_MELODY_RATIO * self._get_melody_seconds(segment) or max_text_seconds
        return CodeRequest(
            _build_prompt(segment),
            create_segment_rng(segment, attempt_index),
            min_frames=int(MIN_SEGMENT_SECONDS * self._codec.frame_rate) + 1,
            max_frames=round((DURATION_MARGIN_SECONDS + max_seconds) * self._codec.frame_rate),
        )

    def _validate_codes(self, segment: SegmentRequest, output: GeneratedCodes) -> GeneratedSegment:
        codes = output.codes
        if not codes:
            raise TimbrelError("The model made no speech. Its weights, or an adapter, may be damaged.")
        if output.is_truncated:
            return GeneratedSegment(segment, codes, "reached the length limit and was truncated.")
        min_seconds = MIN_MELODY_RATIO * self._get_melody_seconds(segment) or MIN_SECONDS_PER_CHAR * segment.char_count
        if self._codec.count_frames(codes) < min_seconds * self._codec.frame_rate:
            return GeneratedSegment(segment, codes, "is too short to contain all its words.")
        alignment_error = self._context.runner.count_alignment_errors(segment.text_segment.text, codes)
        if alignment_error is None:
            return GeneratedSegment(segment, codes, None)
        defect = "seems to skip or repeat words." if alignment_error > MAX_ALIGNMENT_ERROR_CHARS else None
        return GeneratedSegment(segment, codes, defect, alignment_error)

    def _compute_slowdown(self, style: StylePrompt) -> float:
        """Return the seconds per character of `style` over `BUDGET_SECONDS_PER_CHAR`, or 1 at a speaking rate."""
        seconds_per_char = self._codec.get_duration(style.codes) / max(
            1, segmentation.count_characters(style.transcript)
        )
        if seconds_per_char < MIN_SLOW_SECONDS_PER_CHAR:
            return 1.0
        return min(seconds_per_char, MAX_SLOW_SECONDS_PER_CHAR) / BUDGET_SECONDS_PER_CHAR

    def _get_melody_seconds(self, segment: SegmentRequest) -> float:
        """Return the duration of the segment's melody, or 0 if it has none."""
        return len(segment.melody) / self._codec.melody_frame_rate if segment.melody else 0.0


def _build_prompt(segment: SegmentRequest) -> SegmentPrompt:
    text = segmentation.ensure_final_punctuation(segment.text_segment.text)
    return SegmentPrompt(text, segment.conditioning.style, segment.melody, segment.conditioning.timbre)
