"""Synthesis that follows the timing of a source: singing lyrics to its melody, or respeaking it in another style."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise

from timbrel.audio.pitch import compute_semitone_shift
from timbrel.audio.source import AudioSource
from timbrel.errors import Refused
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import DecodeOptions
from timbrel.take import Take
from timbrel.tasks.pitch_range import track_reference_pitch, track_source_pitch
from timbrel.tasks.reference_audio import (
    MAX_CHARS_PER_SECOND,
    create_normalized_clip,
    encode_source_timbre,
    normalize_for_model,
)
from timbrel.tasks.segments import SegmentConditioning, SegmentRequest
from timbrel.tasks.source_alignment import PositionedSegment, align_to_source
from timbrel.tasks.synthesizer import SegmentSynthesizer, concatenate_segments
from timbrel.tasks.token_generation import BUDGET_CHARS_PER_SECOND, GeneratedSegment
from timbrel.tasks.transcription import Clause, LongFormTranscriber
from timbrel.tasks.voice_resolver import VoiceConditioning
from timbrel.text.language import detect_language
from timbrel.text.lyrics import assign_lyrics, split_lyric_lines
from timbrel.text.segmentation import TextSegment, count_characters
from timbrel.types.request import Request
from timbrel.utils.progress import ProgressMonitor

MAX_SPEECH_CLAUSE_SECONDS = 12
MIN_CLAUSE_SECONDS = 0.1
MIN_STRETCHED_MELODY_SECONDS = 0.2


class GuidedSynthesisTask:
    """Generates one clause for each clause of the source, and places it at the same time. Requires the engine lock."""

    def __init__(
        self,
        context: InferenceContext,
        request: Request,
        source: AudioSource,
        voices: VoiceConditioning,
        keeps_timbre: bool,
        decode_options: DecodeOptions,
        monitor: ProgressMonitor,
    ) -> None:
        model = context.model
        self._model = model
        self._scheduler = context.scheduler
        self._request = request
        self._source = source
        self._monitor = monitor
        self._synthesizer = SegmentSynthesizer(context, decode_options, monitor)
        self._token_generator = self._synthesizer.token_generator
        self._time_scale = request.compute_time_scale(source.duration_seconds)
        self._melody_semitones = request.pitch
        self._document_language = request.language or detect_language(request.text or request.source_text or "")

        timbre = voices.timbre
        if keeps_timbre:
            timbre = encode_source_timbre(model, source, source.find_speech_ranges(MAX_SPEECH_CLAUSE_SECONDS), monitor)
        if request.is_singing:
            source_f0 = track_source_pitch(source)
            target_f0 = source_f0 if keeps_timbre else track_reference_pitch(model, timbre)
            if request.pitch is None:
                self._melody_semitones = compute_semitone_shift(source_f0, target_f0)
            style_semitones = compute_semitone_shift(track_reference_pitch(model, voices.style), target_f0)
            style = voices.build_singing_style_prompt(model, style_semitones, monitor)
            output_semitones = 0  # the melody carries the shift
            self._max_clause_seconds = self._token_generator.get_max_melody_seconds(style) / max(1, self._time_scale)
        else:
            style = voices.build_style_prompt()
            output_semitones = request.pitch or 0
            max_seconds = self._token_generator.get_max_segment_chars(style) / BUDGET_CHARS_PER_SECOND
            self._max_clause_seconds = min(max_seconds, MAX_SPEECH_CLAUSE_SECONDS)
        self._conditioning = SegmentConditioning(
            timbre, style, request.seed or 0, has_target_duration=True, semitones=output_semitones
        )

    def generate_chunks(self) -> Iterator[Take]:
        clauses = self._assign_lyrics() if self._request.route == "sing" else self._transcribe_clauses()
        segments = self._synthesize_clauses(clauses)
        return align_to_source(self._source, segments, self._time_scale, self._conditioning.seed)

    def _assign_lyrics(self) -> list[Clause]:
        """Distribute the lyrics over the phrases of the melody."""
        phrases = self._source.find_speech_ranges(self._max_clause_seconds)
        phrase_durations = [phrase.duration_seconds for phrase in phrases]
        lines = split_lyric_lines(self._request.text)
        melody_seconds = sum(phrase_durations) * self._time_scale
        char_count = sum(map(count_characters, lines))
        if char_count > MAX_CHARS_PER_SECOND * melody_seconds:
            raise Refused(f"The lyrics have {char_count} characters, too many for {melody_seconds:.0f} s of melody.")
        texts = assign_lyrics([self._normalize_line(line) for line in lines], phrase_durations)
        return [Clause(phrase, text) for phrase, text in zip(phrases, texts, strict=True) if text]

    def _transcribe_clauses(self) -> Iterator[Clause]:
        """Yield the source's clauses, with words from `source_text` or else from Whisper."""
        transcriber = LongFormTranscriber(self._model, self._source, self._monitor, self._request.language)
        for clause in transcriber.iter_clauses(self._request.source_text, self._max_clause_seconds):
            yield replace(clause, text=self._normalize_line(clause.text))

    def _normalize_line(self, text: str) -> str:
        """Return the spoken form of a clause or a line of lyrics, which may be too short to tell its own language."""
        language = self._request.language or detect_language(text, default=self._document_language)
        return normalize_for_model(self._model, text, language)

    def _synthesize_clauses(self, clauses: Iterable[Clause]) -> Iterator[PositionedSegment]:
        activity = "Singing" if self._request.is_singing else "Converting"
        for batch in self._scheduler.batch_by_count(self._attach_deadlines(clauses)):
            requests_by_index = {index: self._build_segments(index, clause) for index, clause, _ in batch}
            results = self._synthesizer.generate_segments(list(chain.from_iterable(requests_by_index.values())))
            for index, clause, deadline_seconds in batch:
                self._monitor.report_progress(activity, clause.time_range.start / self._source.duration_seconds)
                segments = [segment for request in requests_by_index[index] for segment in results[request]]
                yield self._decode_clause(clause, segments, deadline_seconds)

    def _attach_deadlines(self, clauses: Iterable[Clause]) -> Iterator[tuple[int, Clause, float]]:
        """Yield each clause with its index and the source time at which the next one starts."""
        for index, (clause, next_clause) in enumerate(pairwise(chain(clauses, [None]))):
            assert clause is not None
            yield index, clause, next_clause.time_range.start if next_clause else self._source.duration_seconds

    def _build_segments(self, index: int, clause: Clause) -> list[SegmentRequest]:
        """Return one segment with the clause's melody or, for speech and for overlong lyrics, segments without."""
        segment = SegmentRequest(TextSegment(clause.text, 0), (index,), self._conditioning)
        if self._request.is_singing:
            clip = create_normalized_clip(self._model, self._source.read(clause.time_range), self._monitor)
            seconds = None
            if self._time_scale != 1:
                seconds = max(MIN_STRETCHED_MELODY_SECONDS, clause.time_range.duration_seconds * self._time_scale)
            melody = self._model.encoder.encode_melody(clip, self._melody_semitones, seconds)
            melodic_segment = replace(segment, melody=tuple(melody))
            if self._token_generator.fits_context(melodic_segment):
                return [melodic_segment]
        return self._token_generator.split_segment(segment)

    def _decode_clause(
        self, clause: Clause, segments: list[GeneratedSegment], deadline_seconds: float
    ) -> PositionedSegment:
        codec = self._model.codec
        natural_seconds = sum(codec.count_frames(segment.codes) for segment in segments) / codec.frame_rate
        # A melody keeps its duration exactly. Speech keeps its own rate, unless it would overlap the next clause.
        if segments[0].request.melody:
            target_seconds = clause.time_range.duration_seconds
        else:
            target_seconds = min(natural_seconds, deadline_seconds - clause.time_range.start)
        time_scale = max(target_seconds, MIN_CLAUSE_SECONDS) * self._time_scale / natural_seconds
        scaled_segments = [replace(segment, time_scale=time_scale) for segment in segments]
        samples, warnings = concatenate_segments(list(self._synthesizer.decode_segments(scaled_segments)))
        return PositionedSegment(clause.time_range, samples, clause.warnings + warnings)
