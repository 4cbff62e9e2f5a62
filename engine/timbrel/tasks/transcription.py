"""Transcribes a recording of any length, and locates its clauses in time."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from timbrel.audio.source import AudioSource, TimeRange
from timbrel.audio.vad import QUIET_BELOW_SPEECH_DB, VAD_FRAMES_PER_SECOND
from timbrel.errors import Refused
from timbrel.models.asr.correction import VerifiedTranscript, correct_transcript, is_greedy_transcript
from timbrel.models.asr.decoding import WhisperDecodingSession
from timbrel.models.asr.verification import have_same_words
from timbrel.models.interface import SpeechModel
from timbrel.tasks.reference_audio import (
    MIN_SPEECH_SECONDS,
    create_normalized_clip,
    format_corrections,
    has_plausible_rate,
)
from timbrel.text.alignment import split_transcript, split_words
from timbrel.text.segmentation import has_words
from timbrel.utils.progress import ProgressMonitor

MAX_WINDOW_SECONDS = 20  # Whisper skips sentences in longer windows
WINDOW_MARGIN_SECONDS = 0.1

# A word boundary is the quietest frame near Whisper's timestamp, with a penalty for its distance from that.
SEARCH_BEFORE_SECONDS = 0.15
SEARCH_AFTER_SECONDS = 0.12
DISTANCE_PENALTY_DB_PER_SECOND = 80

SPEECH_LEVEL_PERCENTILE = 90
LEVEL_FLOOR_DB = -QUIET_BELOW_SPEECH_DB - 10
PAUSE_LEVEL_DB = -34
PUNCTUATION_BONUS_DB = 10  # a boundary after punctuation counts as this much quieter
SHORT_AVERAGE_FRAMES = 7
LONG_AVERAGE_FRAMES = 20
LEADING_MARGIN_FRAMES = 5
TRAILING_MARGIN_FRAMES = 9


class NoSpeechError(Refused):
    """A task needs the words of a recording, and Whisper found none."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"Whisper heard no words in {path}. Give its transcript.")


@dataclass(frozen=True)
class Clause:
    """Consecutive words, with their position in the source."""

    time_range: TimeRange
    text: str
    warnings: tuple[str, ...] = ()


class AsrWindow:
    """A range of the source that Whisper processes at once. After its first use it holds encoder tensors."""

    def __init__(
        self,
        model: SpeechModel,
        source: AudioSource,
        time_range: TimeRange,
        monitor: ProgressMonitor,
        language: str | None = None,
    ) -> None:
        self._language = language
        self._source = source
        self._time_range = time_range
        self._clip = create_normalized_clip(model, source.read(time_range), monitor)
        self._whisper = model.asr.get_whisper(monitor)
        if not self._whisper.can_transcribe:
            raise Refused("This needs the words of the recording, and the model's Whisper has no tokenizer.json.")

    @cached_property
    def session(self) -> WhisperDecodingSession:
        return self._clip.create_decoding_session(self._language)

    def transcribe(self) -> str:
        """Return Whisper's hypothesis, which is cached by the window's samples and the language."""
        cache_key = (hashlib.sha256(self._clip.samples.data).digest(), self._language)
        return self._whisper.transcript_cache.get_or_create(cache_key, lambda: self.session.transcribe())

    def verify_text(self, text: str) -> VerifiedTranscript:
        """Return `text`, a supplied transcript of the window, corrected wherever the audio contradicts it."""
        if is_greedy_transcript(self.session, text):
            return VerifiedTranscript(text)
        hypothesis = self.transcribe()
        if not has_plausible_rate(hypothesis, self._time_range.duration_seconds):
            return VerifiedTranscript(text)
        return correct_transcript(self.session, hypothesis, text)

    def split_clauses(self, text: str, max_seconds: float, at_every_pause: bool = False) -> list[Clause]:
        """Split `text`, the window's transcript, at its quietest word boundaries into clauses of `max_seconds`.

        With `at_every_pause`, shorter clauses are also split wherever the speaker pauses.
        """
        words = split_words(text)
        if not words:
            return []
        levels_db = self._source.levels_db[self._source.to_frame_slice(self._time_range)]
        levels_db = np.maximum(levels_db - np.percentile(levels_db, SPEECH_LEVEL_PERCENTILE), LEVEL_FLOOR_DB)
        boundary_frames, boundary_levels_db = self._locate_boundaries(words, levels_db)

        def iter_clause_ends(first: int, last: int) -> Iterator[int]:
            """Yield the end index of each clause in `words[first:last]`, splitting recursively."""
            seconds = (boundary_frames[last] - boundary_frames[first]) / VAD_FRAMES_PER_SECOND
            is_too_long = seconds > max_seconds
            min_seconds = min(MIN_SPEECH_SECONDS, seconds / 4) if is_too_long else MIN_SPEECH_SECONDS
            min_frames = min_seconds * VAD_FRAMES_PER_SECOND
            candidates = [
                index
                for index in range(first + 1, last)
                if boundary_frames[index] - boundary_frames[first] >= min_frames
                and boundary_frames[last] - boundary_frames[index] >= min_frames
            ]
            best = min(candidates, key=lambda index: boundary_levels_db[index], default=None)
            if best is not None and (is_too_long or (at_every_pause and boundary_levels_db[best] < PAUSE_LEVEL_DB)):
                yield from iter_clause_ends(first, best)
                yield from iter_clause_ends(best, last)
            else:
                yield last

        clauses = []
        for first, last in pairwise([0, *iter_clause_ends(0, len(words))]):
            time_range = self._trim_silence(levels_db, boundary_frames[first], boundary_frames[last] + 1)
            clauses.append(Clause(time_range, "".join(words[first:last]).strip()))
        return clauses

    def _locate_boundaries(self, words: list[str], levels_db: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the VAD frame and the level in dB of each of the `len(words) + 1` word boundaries."""
        short_average_db = _compute_moving_average(levels_db, SHORT_AVERAGE_FRAMES)
        long_average_db = _compute_moving_average(levels_db, LONG_AVERAGE_FRAMES)
        search_levels_db = (short_average_db + long_average_db) / 2
        word_starts = self.session.align_words(words, self._time_range.duration_seconds)
        inner_frames = [_find_quietest_frame(search_levels_db, start_seconds) for start_seconds in word_starts[1:]]
        frames = np.maximum.accumulate([0, *inner_frames, len(levels_db) - 1])
        follows_punctuation = np.array([0, *(not word.rstrip()[-1].isalnum() for word in words)])
        boundary_levels_db = (short_average_db[frames] + 2 * long_average_db[frames]) / 3
        return frames, boundary_levels_db - PUNCTUATION_BONUS_DB * follows_punctuation

    def _trim_silence(self, levels_db: np.ndarray, start_frame: int, end_frame: int) -> TimeRange:
        """Return the source time range of these frames, without the silence at either end."""
        audible_offsets = np.flatnonzero(levels_db[start_frame:end_frame] > -QUIET_BELOW_SPEECH_DB)
        if len(audible_offsets):
            end_frame = min(end_frame - 1, start_frame + int(audible_offsets[-1]) + TRAILING_MARGIN_FRAMES)
            start_frame += max(0, int(audible_offsets[0]) - LEADING_MARGIN_FRAMES)
        end_frame = max(end_frame, start_frame + 1)
        offset_seconds = self._time_range.start
        return TimeRange(
            offset_seconds + int(start_frame) / VAD_FRAMES_PER_SECOND,
            offset_seconds + int(end_frame) / VAD_FRAMES_PER_SECOND,
        )


class LongFormTranscriber:
    """Divides a source into ASR windows and transcribes them in order. Only the latest window is kept in memory."""

    def __init__(
        self, model: SpeechModel, source: AudioSource, monitor: ProgressMonitor, language: str | None = None
    ) -> None:
        self.hypotheses: list[str] = []  # of the windows transcribed so far
        self._model = model
        self._source = source
        self._monitor = monitor
        self._language = language
        self._window_ranges = _find_window_ranges(source)
        self._latest_window: dict[int, AsrWindow] = {}

    @property
    def window_count(self) -> int:
        return len(self._window_ranges)

    def transcribe_windows(self) -> Iterator[None]:
        """Transcribe the remaining windows, yielding after each so that the caller can release the engine lock."""
        for index in range(len(self.hypotheses), self.window_count):
            self._monitor.report_progress("Listening to the recording", index / self.window_count)
            self.hypotheses.append(self.get_window(index).transcribe())
            yield

    def get_window(self, index: int) -> AsrWindow:
        if index not in self._latest_window:
            window = AsrWindow(self._model, self._source, self._window_ranges[index], self._monitor, self._language)
            self._latest_window = {index: window}
        return self._latest_window[index]

    def get_window_texts(self, transcript: str | None) -> Sequence[str]:
        """Return each window's share of `transcript` or, without a transcript, Whisper's hypotheses."""
        if transcript and self.window_count == 1:
            return [" ".join(transcript.split())]
        list(self.transcribe_windows())
        if not transcript:
            return self.hypotheses
        return split_transcript(" ".join(transcript.split()), self.hypotheses)

    def verify_window_text(self, index: int, text: str) -> VerifiedTranscript:
        """Verify the share of a transcript for window `index`. It is encoded again only if its hypothesis differs."""
        if index < len(self.hypotheses) and have_same_words(self.hypotheses[index], text):
            return VerifiedTranscript(text)
        return self.get_window(index).verify_text(text)

    def iter_clauses(self, transcript: str | None, max_seconds: float) -> Iterator[Clause]:
        """Yield the clauses that have words, from the verified `transcript` or else from Whisper."""
        window_texts = self.get_window_texts(transcript) if transcript else None
        has_speech = False
        warnings: tuple[str, ...] = ()
        for index in range(self.window_count):
            window = self.get_window(index)
            if window_texts is None:
                verified = VerifiedTranscript(window.transcribe())
            else:
                verified = self.verify_window_text(index, window_texts[index])
            warnings += format_corrections(self._source.path, verified.corrections)
            for clause in window.split_clauses(verified.text, max_seconds):
                if has_words(clause.text):
                    has_speech = True
                    yield replace(clause, warnings=warnings)
                    warnings = ()
        if not has_speech:
            raise NoSpeechError(self._source.path)


def _find_window_ranges(source: AudioSource) -> list[TimeRange]:
    """Merge the source's speech ranges into windows, padded by at most half the gap to their neighbors."""
    windows: list[TimeRange] = []
    for speech_range in source.find_speech_ranges(MAX_WINDOW_SECONDS):
        if windows and speech_range.end - windows[-1].start <= MAX_WINDOW_SECONDS:
            windows[-1] = TimeRange(windows[-1].start, speech_range.end)
        else:
            windows.append(speech_range)
    gaps = [current.start - previous.end for previous, current in pairwise(windows)]
    inner_margins = [min(WINDOW_MARGIN_SECONDS, max(0, gap) / 2) for gap in gaps]
    margins = [WINDOW_MARGIN_SECONDS, *inner_margins, WINDOW_MARGIN_SECONDS]
    return [
        source.pad_range(window, before_seconds, after_seconds)
        for window, (before_seconds, after_seconds) in zip(windows, pairwise(margins), strict=True)
    ]


def _compute_moving_average(values: np.ndarray, window_length: int) -> np.ndarray:
    return np.convolve(values, np.ones(window_length) / window_length, "same")


def _find_quietest_frame(levels_db: np.ndarray, near_seconds: float) -> int:
    first_frame = round((near_seconds - SEARCH_BEFORE_SECONDS) * VAD_FRAMES_PER_SECOND)
    end_frame = round((near_seconds + SEARCH_AFTER_SECONDS) * VAD_FRAMES_PER_SECOND)
    frames = np.arange(first_frame, end_frame).clip(0, len(levels_db) - 1)
    penalties_db = DISTANCE_PENALTY_DB_PER_SECOND * np.abs(frames / VAD_FRAMES_PER_SECOND - near_seconds)
    return int(frames[(levels_db[frames] + penalties_db).argmin()])
