"""Text to speech, streamed segment by segment, for one request or for a batch of them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from timbrel.audio import Samples
from timbrel.audio.loudness import apply_gain, compute_take_gain
from timbrel.audio.reader import pad_or_trim
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import DecodeOptions, EncodedReference
from timbrel.runtime.scheduler import GenerationBatch
from timbrel.take import Take
from timbrel.tasks.prebuffer import PrebufferEstimator
from timbrel.tasks.segments import SECONDS_PER_CHAR, SegmentConditioning, SegmentRequest, split_first_segment
from timbrel.tasks.synthesizer import SegmentSynthesizer
from timbrel.tasks.token_generation import GeneratedSegment, TokenGenerator
from timbrel.tasks.voice_resolver import VoiceConditioning
from timbrel.text.segmentation import TextSegment, split_segment
from timbrel.types.request import Request
from timbrel.utils.progress import ProgressMonitor

OVERRUN_TOLERANCE_SECONDS = 0.05

type GenerationResults = dict[SegmentRequest, list[GeneratedSegment]]


class TtsRequestState:
    """The segments of one request, and the gain and timing of the audio emitted so far."""

    def __init__(
        self,
        context: InferenceContext,
        request: Request,
        voices: VoiceConditioning,
        sentences: Sequence[TextSegment],
        monitor: ProgressMonitor,
    ) -> None:
        self.request = request
        self.conditioning = SegmentConditioning(
            voices.timbre,
            voices.build_style_prompt(),
            seed=request.seed or 0,
            has_target_duration=request.duration is not None or request.max_duration is not None,
            semitones=request.pitch or 0,
        )
        max_chars = TokenGenerator(context, monitor).get_max_segment_chars(self.conditioning.style)
        texts = [fragment for sentence in sentences for fragment in split_segment(sentence, max_chars)]
        if request.split_first_sentence:
            texts[:1] = split_first_segment(texts[0])
        self.segments = [SegmentRequest(text, (index,), self.conditioning) for index, text in enumerate(texts)]
        self.time_scale = 1 / request.speed
        self._codec = context.model.codec
        self._cancel_event = monitor.cancel_event
        self._gain = 0.0  # set by the first audible segment
        self._emitted_seconds = 0.0
        self._emitted_sample_count = 0

    @property
    def is_cancelled(self) -> bool:
        return self._cancel_event is not None and self._cancel_event.is_set()

    def fit_duration(self, results: GenerationResults) -> None:
        """Set `time_scale` so that the request's generated segments meet its target duration."""
        generated = [segment for request in self.segments for segment in results[request]]
        natural_seconds = sum(map(self._get_natural_seconds, generated))
        self.time_scale = self.request.compute_time_scale(natural_seconds)

    def build_chunk(self, segment: GeneratedSegment, samples: Samples, head_start: float, is_last: bool) -> Take:
        """Return the segment's audio followed by its pause, which also absorbs rounding errors in its length."""
        sample_rate = self._codec.sample_rate
        self._gain = self._gain or compute_take_gain(samples, sample_rate)
        self._emitted_seconds += self._get_natural_seconds(segment) * segment.time_scale
        sample_count = round(self._emitted_seconds * sample_rate) - self._emitted_sample_count
        samples = pad_or_trim(apply_gain(samples, self._gain), sample_count)
        self._emitted_sample_count += len(samples)

        warnings = segment.warnings
        max_seconds = self.request.max_duration
        if is_last and max_seconds and self._emitted_seconds > max_seconds + OVERRUN_TOLERANCE_SECONDS:
            overrun = f"Even spoken fast, it takes {self._emitted_seconds:.1f} s and has only {max_seconds:.1f} s."
            warnings += (f"{overrun} Shorten it.",)
        return Take(samples, sample_rate, self.conditioning.seed, warnings, head_start, is_last)

    def _get_natural_seconds(self, segment: GeneratedSegment) -> float:
        return self._codec.get_duration(segment.codes) + segment.request.text_segment.pause_seconds


class TextToSpeechTask:
    """Interleaves the segments of several requests, so that the audio of each starts early."""

    def __init__(
        self,
        context: InferenceContext,
        states: Sequence[TtsRequestState],
        decode_options: DecodeOptions,
        monitor: ProgressMonitor,
    ) -> None:
        self._context = context
        self._monitor = monitor
        self._synthesizer = SegmentSynthesizer(context, decode_options, monitor)
        self._states = {state.conditioning: state for state in states}

    def generate_chunks(self) -> Iterator[tuple[TtsRequestState, Take]]:
        """Yield one chunk for each segment, with the state of its request."""
        codec = self._context.model.codec
        references = (state.conditioning.timbre for state in self._states.values())
        max_reference = max(references, key=lambda reference: len(reference.codes))
        plan = self._plan_batches(max_reference)
        prebuffer = PrebufferEstimator(plan, codec.get_duration(max_reference.codes))
        self._monitor.report_progress("Speaking", 0)
        start_time = time.perf_counter()
        for batch in self._iter_decoding_batches(plan):
            decoded = list(self._synthesizer.decode_segments(batch)) if batch else []
            audio_seconds = sum(
                len(samples) / codec.sample_rate + segment.request.text_segment.pause_seconds
                for segment, samples in decoded
            )
            head_start = prebuffer.record_batch(time.perf_counter() - start_time, audio_seconds)
            # A retry may have split a request's last segment, and only its last fragment ends the stream.
            latest_segments = {self._get_state(segment.request): segment for segment, _ in decoded}
            for segment, samples in decoded:
                state = self._get_state(segment.request)
                is_last = segment is latest_segments[state] and segment.request.seed_key[0] == len(state.segments) - 1
                yield state, state.build_chunk(segment, samples, head_start, is_last)
            if prebuffer.completed_fraction < 1:
                self._monitor.report_progress("Speaking", prebuffer.completed_fraction)
            start_time = time.perf_counter()

    def _get_state(self, segment: SegmentRequest) -> TtsRequestState:
        return self._states[segment.conditioning]

    def _plan_batches(self, reference: EncodedReference) -> list[GenerationBatch[SegmentRequest]]:
        def estimate_cost(segment: SegmentRequest) -> float:
            return self._context.runner.estimate_decode_cost(reference, segment.char_count * SECONDS_PER_CHAR)

        states = list(self._states.values())
        segments = [segment for state in states for segment in state.segments]
        segments.sort(key=lambda segment: segment.seed_key)
        return self._context.scheduler.plan_segments(
            segments,
            get_char_count=lambda segment: segment.char_count,
            get_cost=estimate_cost,
            ramp_up=len(states) == 1 and states[0].request.split_first_sentence,
        )

    def _iter_decoding_batches(
        self, plan: Sequence[GenerationBatch[SegmentRequest]]
    ) -> Iterator[list[GeneratedSegment]]:
        """Yield the generated segments of each decoding batch, without those of cancelled requests."""
        results: GenerationResults = {}
        # The time scale of a request with a target duration is known only once all its codes are.
        timed_states = [state for state in self._states.values() if state.conditioning.has_target_duration]
        if timed_states:
            for generation_batch in plan:
                results |= self._generate_batch(generation_batch)
            for state in timed_states:
                if not state.is_cancelled:
                    state.fit_duration(results)

        for generation_batch in plan:
            if not timed_states:
                results = self._generate_batch(generation_batch)
            for decoding_batch in generation_batch:
                active_requests = self._filter_active(decoding_batch)
                self._monitor.raise_if_cancelled()
                yield [
                    replace(segment, time_scale=self._get_state(request).time_scale)
                    for request in active_requests
                    for segment in results[request]
                ]

    def _generate_batch(self, batch: GenerationBatch[SegmentRequest]) -> GenerationResults:
        segments = [segment for decoding_batch in batch for segment in decoding_batch]
        return self._synthesizer.generate_segments(self._filter_active(segments))

    def _filter_active(self, segments: Sequence[SegmentRequest]) -> list[SegmentRequest]:
        return [segment for segment in segments if not self._get_state(segment).is_cancelled]
