"""Verifies a text against audio, telling real differences from Whisper's own recognition errors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from timbrel.models.asr.decoding import WhisperDecodingSession
from timbrel.text.alignment import normalize_word, split_words
from timbrel.text.normalization.english import normalize_english

# The log-likelihood ratio, in nats, of Whisper's hypothesis to other words above which those words were not spoken.
LLR_THRESHOLD = 9.0
FINAL_PUNCTUATION = ".,;:!?"
AUDIBLE_APOSTROPHE = re.compile(r"(?<=\w)['’](?=(?:ll|re|d)\b)", re.IGNORECASE)  # "we'll" does not sound like "well"


@dataclass(frozen=True)
class WordDiff:
    """A slice of one word list that is replaced by a slice of another."""

    old: slice
    new: slice


def diff_words(old_words: Sequence[str], new_words: Sequence[str]) -> Iterator[WordDiff]:
    """Yield the differences, ignoring case, punctuation, hyphens and the spelling of numbers."""
    old_keys = [get_spoken_key(word) for word in old_words]
    new_keys = [get_spoken_key(word) for word in new_words]
    matcher = SequenceMatcher(None, old_keys, new_keys, autojunk=False)
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        diff = WordDiff(slice(old_start, old_end), slice(new_start, new_end))
        if tag != "equal" and not have_same_words("".join(old_words[diff.old]), "".join(new_words[diff.new])):
            yield diff


def get_spoken_key(text: str) -> str:
    """Return the letters of the spoken form of `text`, for comparison."""
    return "'".join(map(normalize_word, AUDIBLE_APOSTROPHE.split(normalize_english(text))))


def have_same_words(first_text: str, second_text: str) -> bool:
    """Return whether two texts have the same spoken form."""
    return get_spoken_key(first_text) == get_spoken_key(second_text)


def compute_text_similarity(transcript: str, hypothesis: str) -> float:
    """Return the character similarity in [0, 1], ignoring case, spaces and punctuation."""
    return SequenceMatcher(None, normalize_word(transcript), normalize_word(hypothesis), autojunk=False).ratio()


def split_spaced_words(text: str) -> list[str]:
    """Return the words of `text`. The last also ends in a space, so that a word can be inserted after it."""
    return split_words(f"{text} ")


def score_differences(session: WhisperDecodingSession, hypothesis: str, text: str) -> list[tuple[WordDiff, float]]:
    """Return each difference from `hypothesis` to `text`, with the log-likelihood ratio in favor of the hypothesis.

    The slices index the results of `split_spaced_words`.
    """
    hypothesis_words = split_spaced_words(hypothesis)
    text_words = split_spaced_words(text)
    diffs = list(diff_words(hypothesis_words, text_words))
    if not diffs:
        return []
    hypothesis_log_prob = session.compute_log_prob(hypothesis)
    return [
        (diff, hypothesis_log_prob - session.compute_log_prob(_apply_diff(hypothesis_words, text_words, diff)))
        for diff in diffs
    ]


def verify_transcript(session: WhisperDecodingSession, text: str) -> tuple[str, float]:
    """Return Whisper's hypothesis and the highest log-likelihood ratio against any words of `text`."""
    hypothesis = session.transcribe()
    return hypothesis, max((llr for _, llr in score_differences(session, hypothesis, text)), default=0)


def _apply_diff(old_words: Sequence[str], new_words: Sequence[str], diff: WordDiff) -> str:
    """Return the old text with `diff` applied, in its own case and punctuation, so that only the words are scored."""
    prefix = "".join(old_words[: diff.old.start])
    original = "".join(old_words[diff.old])
    suffix = "".join(old_words[diff.old.stop :])
    return f"{prefix}{_match_formatting(original, ''.join(new_words[diff.new]))}{suffix}".strip()


def _match_formatting(original: str, replacement: str) -> str:
    """Give `replacement` the capitalization and final punctuation of `original`."""
    words = replacement.lower() if replacement.isupper() else replacement
    words = words.strip().rstrip(f'{FINAL_PUNCTUATION}"”').lstrip('"“')
    if not words:
        return ""
    if original[:1].isupper():
        words = words[0].upper() + words[1:]
    stripped = original.strip()
    punctuation = stripped.removeprefix(stripped.rstrip(FINAL_PUNCTUATION))
    separator = " " if (original or replacement)[-1].isspace() else ""
    return f"{words}{punctuation}{separator}"
