"""Word splitting, and alignment of a transcript to the ASR hypotheses of a recording's segments."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate, chain, pairwise

import regex

from timbrel.text.language import CJK_RANGES

UNSPACED_RANGES = rf"{CJK_RANGES}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}"
OPENING_PUNCTUATION = r"\p{Ps}\p{Pi}"
SYLLABLE_SUFFIX = r"[\p{M}ぁぃぅぇぉゃゅょァィゥェォャュョー]"  # extends the syllable before it
WORD_PATTERN = regex.compile(
    rf"[{OPENING_PUNCTUATION}]{{0,3}}[{UNSPACED_RANGES}]{SYLLABLE_SUFFIX}*[^\P{{P}}{OPENING_PUNCTUATION}]*\s*"
    rf"|[^\s{UNSPACED_RANGES}]+\s*"
)
NON_WORD_CHARACTERS = regex.compile(r"[^\p{L}\p{N}\p{Mn}\p{Mc}]|\p{Variation_Selector}")


def split_words(text: str) -> list[str]:
    """Split `text` into words that keep their punctuation and trailing spaces.

    In Korean, and in a script without spaces, each syllable or Han character is one word.
    """
    return WORD_PATTERN.findall(text)


def normalize_word(word: str) -> str:
    """Lowercase `word` and keep only its letters, digits and combining marks, for comparison."""
    return NON_WORD_CHARACTERS.sub("", word.lower())


def join_word_groups(words: Sequence[str], start_indices: Sequence[int]) -> list[str]:
    """Join the output of `split_words` into one string for each of `start_indices`."""
    return ["".join(words[start:end]).strip() for start, end in pairwise([*start_indices, len(words)])]


def split_transcript(transcript: str, hypotheses: Sequence[str]) -> list[str]:
    """Split `transcript` into one string per segment, given the ASR hypothesis of each segment."""
    transcript_words = split_words(transcript)
    words_by_segment = [split_words(hypothesis) for hypothesis in hypotheses]
    asr_words = list(chain.from_iterable(words_by_segment))
    matcher = SequenceMatcher(None, list(map(normalize_word, asr_words)), list(map(normalize_word, transcript_words)))
    opcodes = iter(matcher.get_opcodes())

    start_indices = [0]
    asr_start = asr_end = transcript_start = transcript_end = 0
    for boundary in accumulate(len(words) for words in words_by_segment[:-1]):
        while asr_end < boundary:
            _, asr_start, asr_end, transcript_start, transcript_end = next(opcodes)
        offset = _map_word_offset(
            boundary - asr_start, asr_words[asr_start:asr_end], transcript_words[transcript_start:transcript_end]
        )
        start_indices.append(max(start_indices[-1], transcript_start + offset))
    return join_word_groups(transcript_words, start_indices)


def _map_word_offset(asr_offset: int, asr_words: list[str], transcript_words: list[str]) -> int:
    """Map an offset in `asr_words` to one in `transcript_words`: by characters, if their word counts differ."""
    if len(asr_words) == len(transcript_words):
        return asr_offset
    fraction = sum(map(len, asr_words[:asr_offset])) / max(1, sum(map(len, asr_words)))
    char_offsets = [0, *accumulate(map(len, transcript_words))]
    target_char_offset = fraction * char_offsets[-1]
    return min(range(len(char_offsets)), key=lambda index: abs(char_offsets[index] - target_char_offset))
