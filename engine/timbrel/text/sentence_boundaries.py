"""Sentence boundaries in text of any language that still has its abbreviations and digits."""

from collections.abc import Iterator
from itertools import pairwise

import regex

from timbrel.text.language import HAN_RANGES, KANA_RANGES
from timbrel.text.normalization.multilingual import ABBREVIATIONS, GERMAN_ORDINAL

UNSPACED_CHARACTER = f"[{HAN_RANGES}{KANA_RANGES}]"
# In Japanese, a sentence continues after a quotation with "と" or "って".
UNSPACED_SENTENCE_END = (
    rf"(?:[.!?…]*+[。！？｡।؟]++|……++|(?<={UNSPACED_CHARACTER})[.!?．]++)[\"'”’»)\]」』）]*+(?!(?<=[」』])(?:と|って))"
)
# French puts a space before its closing quotation mark, and German closes with an English opening one.
SPACED_SENTENCE_END = r"[.!?…]++(?:[\"'”’“‘»«)\]]|\s»(?!\w))*+(?=\s++[^\p{Ll}])"
CANDIDATE_BOUNDARY = regex.compile(rf"(?<![.!?…。！？])(?:{UNSPACED_SENTENCE_END}|{SPACED_SENTENCE_END})")
LAST_WORD = regex.compile(r"\w+\.$")
INITIAL = regex.compile(r"[\p{Lu}\p{Ll}]\.")
CONTEXT_CHARS = 24
# A short word before a number below 1000 is taken for a reference, such as "Abb. 3" or "chap. 12".
MAX_REFERENCE_ABBREVIATION_CHARS = 5
BEFORE_REFERENCE_NUMBER = regex.compile(r"\s\d{1,3}\b")
# These write an ordinal as a number and a period. German has a rule of its own.
ORDINAL_PERIOD_LANGUAGES = ("cs", "da", "fi", "hr", "hu", "lv", "no", "pl", "sk", "sl", "sr", "tr")
MAX_ORDINAL_DIGITS = 2
SENTENCE_FINAL_ABBREVIATIONS = ("etc.", "usw.")
# Such as "Mrs.", "bzw." or "Srt.", but not a metric unit.
VOWELLESS_WORD = regex.compile(r"(?![ckm][glm]\.)[B-DF-HJ-NP-TV-XZb-df-hj-np-tv-xz][b-df-hj-np-tv-xz]{1,4}\.")
# Abbreviations with a vowel that usually precede a name or a noun, and that are rarely words.
OTHER_ABBREVIATIONS = frozenset(
    "abb abs adj anm apdo approx aprox avda avv bijv capt dott dra dipl ehem etw evtl exmo geb inkl ing insb lic "
    "mevr mlle mlles mme mmes pág prof profa rev sig sog sra sras sres srta ste tel ud uds urspr zzgl "
    "акад проф см тов ул".split()
)


def split_written_sentences(text: str, language: str) -> Iterator[str]:
    """Yield the sentences of `text`, with their surrounding spaces, so that they join to `text`."""
    candidates = (match.end() for match in CANDIDATE_BOUNDARY.finditer(text))
    offsets = [offset for offset in candidates if not ends_abbreviation(text, offset, language)]
    return (text[start:end] for start, end in pairwise([0, *offsets, len(text)]) if start < end)


def ends_abbreviation(text: str, offset: int, language: str) -> bool:
    """Return whether `text[offset - 1]` is the period of an abbreviation, an initial or an ordinal."""
    start = max(0, offset - CONTEXT_CHARS)
    match = LAST_WORD.search(text[start:offset])
    if not match or not text[offset : offset + 1].isspace():
        return False
    word = match[0]
    if word[:-1].isdecimal():
        if language == "de":
            return bool(GERMAN_ORDINAL.match(text, offset - len(word)))
        return language in ORDINAL_PERIOD_LANGUAGES and len(word) <= MAX_ORDINAL_DIGITS + 1
    if word in SENTENCE_FINAL_ABBREVIATIONS or text[start:offset].endswith(("°C.", "°F.")):
        return False
    if INITIAL.fullmatch(word) or word in ABBREVIATIONS.get(language, {}):
        return True
    if len(word) <= MAX_REFERENCE_ABBREVIATION_CHARS and BEFORE_REFERENCE_NUMBER.match(text, offset):
        return True
    return word[:-1].lower() in OTHER_ABBREVIATIONS or bool(VOWELLESS_WORD.fullmatch(word))
