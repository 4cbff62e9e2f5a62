"""Speech editing: regenerates only the clauses of a recording whose words differ from the new text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from timbrel.audio import Samples
from timbrel.audio.source import AudioSource, TimeRange
from timbrel.audio.vad import trim_silence
from timbrel.errors import Refused
from timbrel.models.asr.correction import Correction
from timbrel.models.asr.decoding import WhisperDecodingSession
from timbrel.models.asr.verification import (
    LLR_THRESHOLD,
    compute_text_similarity,
    have_same_words,
    score_differences,
    split_spaced_words,
    verify_transcript,
)
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import DecodeOptions
from timbrel.take import Take
from timbrel.tasks.reference_audio import (
    create_normalized_clip,
    create_padded_clip,
    encode_melodic_style,
    encode_source_timbre,
    format_corrections,
    has_plausible_rate,
    normalize_for_model,
)
from timbrel.tasks.segments import SegmentConditioning, SegmentRequest
from timbrel.tasks.splice import Splice, apply_splices
from timbrel.tasks.synthesizer import SegmentSynthesizer, concatenate_segments
from timbrel.tasks.token_generation import reseed_segment
from timbrel.tasks.transcription import Clause, LongFormTranscriber, NoSpeechError
from timbrel.text.alignment import split_transcript
from timbrel.text.segmentation import TextSegment, count_characters, ensure_final_punctuation, has_words
from timbrel.types.request import Request
from timbrel.utils.progress import ProgressMonitor

MAX_ATTEMPTS = 6
MAX_MELODIC_ATTEMPTS = 2
LLR_TOLERANCE_PER_ATTEMPT = 0.5  # in nats; the bar for accepting an attempt is lowered by this much each time
MAX_CLAUSE_SECONDS = 3  # short clauses leave more of the recording untouched
SAME_LENGTH_TOLERANCE = 0.12  # a clause whose character count changes by at most this fraction keeps its timing
MAX_MELODIC_LENGTH_RATIO = 2  # a clause that grows by more than this does not follow the old melody
MIN_STRETCHED_MELODY_SECONDS = 0.3
MIN_MISRECOGNITION_SIMILARITY = 0.5  # of the typed words to the ones that Whisper wrote for them
OLD_WORDS_LLR_THRESHOLD = 3.0  # in nats; above it, an attempt that Whisper transcribes as the old clause is wrong
MAX_OMITTED_CHARS = 20  # of consecutive speech that `source_text` may lack


@dataclass(frozen=True)
class ClauseEdit:
    """A clause of the source and the words that replace it."""

    clause: Clause
    new_text: str
    timbre_ranges: list[TimeRange]  # the clause, and then its neighbors by distance
    next_start_seconds: float


class _Candidate(NamedTuple):
    is_wrong: bool
    cost: float
    samples: Samples
    warnings: tuple[str, ...]


class SpeechEditTask:
    """Finds the changed clauses, regenerates them and splices them into the source. Requires the engine lock."""

    def __init__(
        self,
        context: InferenceContext,
        request: Request,
        source: AudioSource,
        decode_options: DecodeOptions,
        monitor: ProgressMonitor,
    ) -> None:
        self._model = context.model
        self._request = request
        self._source = source
        self._monitor = monitor
        self._synthesizer = SegmentSynthesizer(context, decode_options, monitor)
        self._token_generator = self._synthesizer.token_generator
        self._transcriber = LongFormTranscriber(context.model, source, monitor, request.language)
        self._transcript_warnings: tuple[str, ...] = ()

    def generate_chunks(self) -> Iterator[Take]:
        edits = list(self._find_edits())
        if not edits:
            raise Refused("No word of the new text differs from what the recording says.")
        splices = []
        for index, edit in enumerate(edits):
            self._monitor.report_progress("Speaking the new words", index / len(edits))
            splices.append(self._create_splice(index, edit))
        splices[0] = replace(splices[0], warnings=self._transcript_warnings + splices[0].warnings)
        yield from apply_splices(self._source.path, splices, self._request.seed or 0, self._monitor)

    def _find_edits(self) -> Iterator[ClauseEdit]:
        old_texts = self._transcriber.get_window_texts(self._request.source_text)
        if self._request.source_text:
            old_texts = self._verify_source_texts(old_texts)
        new_texts = split_transcript(" ".join(self._request.text.split()), old_texts)
        if not self._request.source_text:
            old_texts = self._correct_hypotheses(old_texts, new_texts)
        max_clause_seconds = min(self._token_generator.get_max_melody_seconds(None), MAX_CLAUSE_SECONDS)
        for index, (old_text, new_text) in enumerate(zip(old_texts, new_texts, strict=True)):
            if have_same_words(old_text, new_text):
                continue
            window = self._transcriber.get_window(index)
            clauses = window.split_clauses(old_text, max_clause_seconds, at_every_pause=True)
            if not clauses:
                raise NoSpeechError(self._source.path)
            yield from _diff_clauses(clauses, new_text)

    def _verify_source_texts(self, source_texts: Sequence[str]) -> list[str]:
        """Return each window's share of `source_text`, corrected. Raises `Refused` if it lacks part of the speech."""
        verified_texts = []
        corrections: list[Correction] = []
        for index, source_text in enumerate(source_texts):
            self._monitor.report_progress("Checking the transcript", index / len(source_texts))
            verified = self._transcriber.verify_window_text(index, source_text)
            verified_texts.append(verified.text)
            corrections += verified.corrections
        # If `text` lacks the same speech, it is unknown whether the user meant to keep that speech or to delete it.
        for supplied_text, recognized_text in corrections:
            if count_characters(recognized_text) - count_characters(supplied_text) > MAX_OMITTED_CHARS:
                raise Refused(
                    f"The transcript of {self._source.path} lacks words that the recording says: “{recognized_text}” "
                    "Give the whole transcript, or leave it out."
                )
        self._transcript_warnings = format_corrections(self._source.path, corrections)
        return verified_texts

    def _correct_hypotheses(self, hypotheses: Sequence[str], new_texts: Sequence[str]) -> Sequence[str]:
        """Return Whisper's hypotheses, with the new text's words wherever the audio already says those."""
        corrected = []
        for index, (hypothesis, new_text) in enumerate(zip(hypotheses, new_texts, strict=True)):
            self._monitor.report_progress("Finding the changed words", index / len(hypotheses))
            if have_same_words(hypothesis, new_text):
                corrected.append(hypothesis)
            else:
                corrected.append(correct_hypothesis(self._transcriber.get_window(index).session, hypothesis, new_text))
        # The user meant to change something, so if no difference remains, each of them counts as an edit.
        return hypotheses if all(map(have_same_words, corrected, new_texts)) else corrected

    def _create_splice(self, index: int, edit: ClauseEdit) -> Splice:
        clause = edit.clause
        sample_rate = self._source.sample_rate
        if not has_words(edit.new_text):
            deleted_range = TimeRange(clause.time_range.start, edit.next_start_seconds)
            return Splice(deleted_range, np.zeros(0, np.float32), sample_rate, clause.text, "")
        best = self._generate_best_candidate(self._build_segment(index, edit), edit)
        samples = trim_silence(best.samples, sample_rate)
        return Splice(clause.time_range, samples, sample_rate, clause.text, edit.new_text, best.warnings)

    def _generate_best_candidate(self, segment: SegmentRequest, edit: ClauseEdit) -> _Candidate:
        """Synthesize `segment` until Whisper accepts it as the new text, and return the most likely attempt."""
        expected_text = edit.new_text
        candidates = []
        for attempt_index in range(MAX_ATTEMPTS):
            if attempt_index >= MAX_MELODIC_ATTEMPTS:
                segment = replace(segment, melody=None)
            segment = reseed_segment(segment)
            samples, warnings = self._synthesize_segment(segment)
            clip = create_normalized_clip(self._model, samples, self._monitor)
            session = clip.create_decoding_session(self._request.language)
            hypothesis, llr = verify_transcript(session, expected_text)
            has_old_words = have_same_words(hypothesis, edit.clause.text)
            is_wrong = llr >= (OLD_WORDS_LLR_THRESHOLD if has_old_words else LLR_THRESHOLD)
            if is_wrong:
                warnings += (f"“{expected_text}” sounds like “{hypothesis}”. Try another seed.",)
            cost = max(llr, 0) - session.compute_log_prob(expected_text)
            candidates.append(_Candidate(is_wrong, cost, samples, warnings))
            if llr <= attempt_index * LLR_TOLERANCE_PER_ATTEMPT:
                break
        return min(candidates, key=lambda candidate: (candidate.is_wrong, candidate.cost))

    def _build_segment(self, index: int, edit: ClauseEdit) -> SegmentRequest:
        """Return a segment with the old clause as its style and, if the lengths are similar, as its melody."""
        model = self._model
        time_range = edit.clause.time_range
        new_text = normalize_for_model(model, edit.new_text, self._request.language)
        old_text = normalize_for_model(model, edit.clause.text, self._request.language)
        clip = create_padded_clip(model, self._source.read(time_range), self._monitor)
        is_plausible = has_plausible_rate(old_text, time_range.duration_seconds)
        style_transcript = ensure_final_punctuation(old_text) if is_plausible else None
        style = encode_melodic_style(model, clip, style_transcript, semitones=None)
        timbre = encode_source_timbre(model, self._source, edit.timbre_ranges, self._monitor)
        conditioning = SegmentConditioning(timbre, style, self._request.seed or 0)
        segment = SegmentRequest(TextSegment(new_text, 0), (index,), conditioning)

        length_ratio = count_characters(new_text) / count_characters(old_text)
        if length_ratio > MAX_MELODIC_LENGTH_RATIO:
            return segment
        melody_seconds = None
        if abs(length_ratio - 1) > SAME_LENGTH_TOLERANCE:
            melody_seconds = max(MIN_STRETCHED_MELODY_SECONDS, length_ratio * len(clip.samples) / clip.sample_rate)
        melodic_segment = replace(segment, melody=tuple(model.encoder.encode_melody(clip, seconds=melody_seconds)))
        return melodic_segment if self._token_generator.fits_context(melodic_segment) else segment

    def _synthesize_segment(self, segment: SegmentRequest) -> tuple[Samples, tuple[str, ...]]:
        requests = self._token_generator.split_segment(segment) if segment.melody is None else [segment]
        results = self._synthesizer.generate_segments(requests)
        decoded = [item for request in requests for item in self._synthesizer.decode_segments(results[request])]
        return concatenate_segments(decoded)


def correct_hypothesis(session: WhisperDecodingSession, hypothesis: str, new_text: str) -> str:
    """Return `hypothesis`, with the words of `new_text` wherever Whisper finds them at least as likely as its own.

    The words must also be similar: where Whisper is unsure of a word, deleting it or using a common one scores higher.
    """
    words = split_spaced_words(hypothesis)
    new_words = split_spaced_words(new_text)
    for diff, llr in reversed(score_differences(session, hypothesis, new_text)):
        similarity = compute_text_similarity("".join(new_words[diff.new]), "".join(words[diff.old]))
        if llr <= 0 and similarity >= MIN_MISRECOGNITION_SIMILARITY:
            words[diff.old] = new_words[diff.new]
    return "".join(words).strip()


def _diff_clauses(clauses: list[Clause], new_text: str) -> Iterator[ClauseEdit]:
    """Yield an edit for each clause whose share of `new_text` has different words."""
    ranges = [clause.time_range for clause in clauses]
    next_starts = [*(time_range.start for time_range in ranges[1:]), ranges[-1].end]
    new_clause_texts = split_transcript(new_text, [clause.text for clause in clauses])
    for clause, new_clause_text, next_start in zip(clauses, new_clause_texts, next_starts, strict=True):
        if not have_same_words(clause.text, new_clause_text):
            by_distance = sorted(ranges, key=lambda time_range: abs(time_range.start - clause.time_range.start))
            yield ClauseEdit(clause, new_clause_text, by_distance, next_start)
