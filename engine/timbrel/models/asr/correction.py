"""Corrects a supplied transcript where the audio contradicts it, and keeps its spelling everywhere else."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from timbrel.models.asr.decoding import WhisperDecodingSession
from timbrel.models.asr.verification import (
    LLR_THRESHOLD,
    compute_text_similarity,
    score_differences,
    split_spaced_words,
)
from timbrel.text.alignment import normalize_word, split_words
from timbrel.text.segmentation import count_characters

MIN_TRANSCRIPT_SIMILARITY = 0.55  # unrelated sentences share about a third of their letters
MAX_GREEDY_GAP = 3.0  # in nats; a transcript this close to Whisper's first choices needs no transcription
EDGE_LLR_THRESHOLD = 4.0  # for a word more or less at either end, which a take would leak or drop
SUBSTITUTION_LLR_THRESHOLD = 14.0  # for other words of about the same length, which Whisper often mishears
SKIPPED_LLR_PER_CHAR = 0.4  # what spoken words may cost that Whisper skipped; unspoken ones cost more
MAX_SKIPPED_CHARS = 100
MIN_VARIANT_SIMILARITY = 0.5  # of another spelling of the same sounds
MAX_SUBSTITUTION_LENGTH_DIFFERENCE = 4  # in letters
MAX_QUOTED_CHARS = 60


class Correction(NamedTuple):
    """Words of a transcript, and those that the audio has instead. Either may be empty."""

    supplied_text: str
    recognized_text: str

    def format_change(self) -> str:
        supplied_text, recognized_text = map(_truncate_text, self)
        if not supplied_text:
            return f"added “{recognized_text}”"
        if not recognized_text:
            return f"removed “{supplied_text}”"
        return f"replaced “{supplied_text}” with “{recognized_text}”"


@dataclass(frozen=True)
class VerifiedTranscript:
    """A transcript that matches its audio, and the corrections that this took."""

    text: str
    corrections: tuple[Correction, ...] = ()


def is_greedy_transcript(session: WhisperDecodingSession, transcript: str) -> bool:
    """Return whether Whisper would write `transcript` almost token for token."""
    return session.compute_greedy_gap(transcript) <= MAX_GREEDY_GAP


def correct_transcript(session: WhisperDecodingSession, hypothesis: str, transcript: str) -> VerifiedTranscript:
    """Return `transcript`, with the words of `hypothesis` wherever a difference is not a recognition error."""
    hypothesis_words = split_spaced_words(hypothesis)
    words = split_spaced_words(transcript)
    is_unrelated = compute_text_similarity(transcript, hypothesis) < MIN_TRANSCRIPT_SIMILARITY
    if is_unrelated:
        llr = session.compute_log_prob(hypothesis) - session.compute_log_prob(transcript)
        if llr >= _get_skip_threshold(count_characters(transcript) - count_characters(hypothesis)):
            return VerifiedTranscript(hypothesis, (Correction(transcript, hypothesis),))

    corrections: list[Correction] = []
    for diff, llr in reversed(score_differences(session, hypothesis, transcript)):
        correction = Correction("".join(words[diff.new]).strip(), "".join(hypothesis_words[diff.old]).strip())
        is_at_edge = diff.old.start == 0 or diff.old.stop == len(hypothesis_words)
        if llr >= _get_llr_threshold(correction, is_at_edge):
            words[diff.new] = hypothesis_words[diff.old]
            corrections.insert(0, correction)
    return VerifiedTranscript("".join(words).strip(), tuple(corrections))


def find_closest_prefix(transcript: str, hypothesis: str) -> str:
    """Return the prefix of `transcript` with the least edit distance to `hypothesis`, and then the nearest length."""
    hypothesis_key = normalize_word(hypothesis)
    words = split_words(transcript[: 4 * len(hypothesis) + 100])
    prefixes = ["".join(words[:word_count]).strip() for word_count in range(1, len(words) + 1)]

    def compute_distance(prefix: str) -> tuple[int, int, int]:
        key = normalize_word(prefix)
        return Levenshtein.distance(key, hypothesis_key), abs(len(key) - len(hypothesis_key)), -len(prefix)

    return min(prefixes, key=compute_distance, default="")


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_QUOTED_CHARS else f"{text[:MAX_QUOTED_CHARS]}…"


def _get_skip_threshold(extra_char_count: int) -> float:
    """Return the log-likelihood ratio threshold for a text that is longer than the hypothesis by `extra_char_count`."""
    return max(LLR_THRESHOLD, SKIPPED_LLR_PER_CHAR * min(extra_char_count, MAX_SKIPPED_CHARS))


def _get_llr_threshold(correction: Correction, is_at_edge: bool) -> float:
    """Return the log-likelihood ratio from which `correction` is made. Another spelling is never corrected."""
    supplied_key, recognized_key = map(normalize_word, correction)
    supplied_length = count_characters(supplied_key)
    recognized_length = count_characters(recognized_key)
    length_difference = supplied_length - recognized_length
    if not (supplied_key and recognized_key) and is_at_edge:
        return EDGE_LLR_THRESHOLD
    if not (supplied_key and recognized_key) or abs(length_difference) > MAX_SUBSTITUTION_LENGTH_DIFFERENCE:
        return _get_skip_threshold(length_difference)
    # Han characters with the same sound share no letters, and neither do a word's kanji and its kana.
    is_syllabic = supplied_length > len(supplied_key) and recognized_length > len(recognized_key)
    is_similar = compute_text_similarity(supplied_key, recognized_key) >= MIN_VARIANT_SIMILARITY
    has_same_word_count = len(split_words(correction.supplied_text)) == len(split_words(correction.recognized_text))
    if is_syllabic or (is_similar and (has_same_word_count or not is_at_edge)):
        return math.inf
    return SUBSTITUTION_LLR_THRESHOLD
