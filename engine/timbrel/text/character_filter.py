"""Restriction of text to the characters that a model supports, so that its tokenizer never silently drops a word."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

import regex

from timbrel.errors import Refused, format_truncated_list

LETTER_NAMES = {
    "A": "ay", "B": "bee", "C": "see", "D": "dee", "E": "ee", "F": "eff", "G": "jee", "H": "aitch", "I": "eye",
    "J": "jay", "K": "kay", "L": "ell", "M": "em", "N": "en", "O": "oh", "P": "pee", "Q": "cue", "R": "are",
    "S": "ess", "T": "tee", "U": "you", "V": "vee", "W": "double you", "X": "ex", "Y": "why", "Z": "zee",
}  # fmt: skip
# Normalization separates the letters of an initialism. A single "A", "I" or "O" is usually a word.
INITIALISM = re.compile(r"(?<![\w'’])(?:(?:[A-Z](?: [A-Z])+|[B-HJ-NP-Z])(?:['’]s)?|A(?=\W*$))(?!\w|['’]\w)")
# Pictographs and invisible marks. The emoji components are listed individually, because that class has "#" and digits.
UNPRONOUNCEABLE_CHARACTER = regex.compile(
    r"(?![°℃℉])[\p{So}\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Co}\p{Cn}\p{Cs}\ufffd\ufe0e\ufe0f\u20e3]"
)
PUNCTUATION_FALLBACKS = {
    "(": ", ", ")": ", ", "[": ", ", "]": ", ", "。": ". ", "、": ", ", "‘": "'", "‐": "-", "‑": "-",
}  # fmt: skip
SINGLE_QUOTATION_MARK = regex.compile(r"(?<!\p{L})['‘’]|['‘’](?!\p{L})")  # not an apostrophe within a word
DASH = re.compile(r"--+| [-–—] ")
SPACE_BEFORE_PUNCTUATION = re.compile(r" (?=[,.;:!?](?!\w))")
COMMAS_BEFORE_PUNCTUATION = re.compile(r"(?:, ?)+(?=[,.;:!?])")
CHARACTER_CACHE_SIZE = 4096
MAX_REPORTED_CHARACTERS = 12


class CharacterFilter:
    """Adapts text to a tokenizer. A character is supported if `encode` returns at least one token for it."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._is_supported = lru_cache(CHARACTER_CACHE_SIZE)(lambda char: bool(encode(char)))
        self._is_case_insensitive = encode("Q") == encode("q")

    def filter_sentence(self, sentence: str) -> str:
        """Remove pictographs, transliterate unsupported Latin letters and clean up the punctuation.

        Unsupported letters of other scripts remain, for `require_supported` to report.
        """
        text = UNPRONOUNCEABLE_CHARACTER.sub(" ", sentence)
        if self._is_case_insensitive:
            text = INITIALISM.sub(_spell_initialism, text)
            text = SINGLE_QUOTATION_MARK.sub("", text)
        replacements = {ord(char): _get_fallback(char) for char in set(text) if not self._is_supported(char)}
        text = " ".join(text.translate(replacements).split())
        text = DASH.sub("—", text)
        text = SPACE_BEFORE_PUNCTUATION.sub("", text)
        text = COMMAS_BEFORE_PUNCTUATION.sub("", text)
        return text.lstrip(" ,.;:!?…—–-").rstrip()

    def require_supported(self, text: str) -> None:
        """Raise `Refused` if `text` has a letter or digit that the tokenizer would drop."""
        unsupported_chars = [char for char in dict.fromkeys(text) if char.isalnum() and not self._is_supported(char)]
        if unsupported_chars:
            char_list = format_truncated_list(unsupported_chars, MAX_REPORTED_CHARACTERS)
            raise Refused(f"This model cannot speak these characters: {char_list}.")


def _get_fallback(char: str) -> str:
    """Return the replacement for an unsupported character."""
    if unicodedata.name(char, "").startswith(("LATIN", "MODIFIER LETTER")):
        from anyascii import anyascii

        return anyascii(char)
    if char.isalnum():
        return char
    is_combining_mark = unicodedata.category(char).startswith("M")
    return PUNCTUATION_FALLBACKS.get(char, "" if is_combining_mark else " ")


def _spell_initialism(match: re.Match[str]) -> str:
    """Replace capitals with their names, because a case-insensitive model would misread "B B C"."""
    letter_names = " ".join(LETTER_NAMES[letter] for letter in match[0] if letter.isupper())
    return f"{letter_names}'s" if match[0].endswith("s") else letter_names
