"""Splitting of text into paragraphs, sentences and segments that fit the model, each with its trailing pause."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import regex

from timbrel.errors import Refused
from timbrel.text.character_filter import CharacterFilter
from timbrel.text.language import HAN_RANGES, HANGUL_RANGES, KANA_RANGES, detect_language
from timbrel.text.normalization.english import normalize_english
from timbrel.text.normalization.multilingual import DIGIT_GROUP_SPACE, normalize_sentence
from timbrel.text.sentence_boundaries import UNSPACED_CHARACTER, ends_abbreviation, split_written_sentences
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

# A pause is added to the silence that a segment's audio already starts and ends with.
WORD_PAUSE_SECONDS = 0
CLAUSE_PAUSE_SECONDS = 0.05
SENTENCE_PAUSE_SECONDS = 0.2
PARAGRAPH_PAUSE_SECONDS = 0.55
WORDLESS_PAUSE_SECONDS = 0.6  # for a line such as "* * *"
MAX_PAUSE_SECONDS = 3

HEADING_LENGTH_LIMIT = 30
# The time that a character takes to say, in letters of English, which is spoken at about 15 a second.
HAN_WEIGHT = 3  # a Chinese syllable, or about two Japanese morae
SYLLABARY_WEIGHT = 2  # a kana is one mora; a Korean syllable is about as long, without the spaces between words
# The context in which punctuation is tested for belonging to an abbreviation.
LEFT_CONTEXT_CHARS = 60
RIGHT_CONTEXT_CHARS = 40

HAN_CHARACTER = re.compile(f"[{HAN_RANGES}]")
SYLLABARY_CHARACTER = re.compile(f"[{KANA_RANGES}{HANGUL_RANGES}]")
INVISIBLE_SEQUENCE = regex.compile(r"\p{Cf}|\x1b\[[\d;]*m")  # format characters and ANSI color codes
SPACE_CHARACTER = regex.compile(rf"(?!{DIGIT_GROUP_SPACE.pattern})[^\P{{Zs}} ]")
CONTROL_CHARACTER = regex.compile(r"\p{Cc}")
LIST_MARKER = re.compile(r"[-*•] |\d\d?[.)] [A-Z]")
HYPHENATED_LINE_END = re.compile(r"\w-")
UNSPACED_SCRIPT_CHARACTER = re.compile(f"{UNSPACED_CHARACTER}|[，。、；：！？]")
CLOSING_PUNCTUATION = "[\"'”’»)\\]」』）]"
SENTENCE_END = regex.compile(
    rf"(?<![.!?…。！？])(?:[.!?…]*[。！？]+|……+){CLOSING_PUNCTUATION}*+"
    rf"|(?<![.!?…])(?:(?<!\d)\.|[.!?…]{{2,}}+|[!?…]){CLOSING_PUNCTUATION}*+(?= [^\p{{Ll}}])"
    r"|(?<=\p{L})[.!?](?= )"
)
# Where a long sentence may be split, and the pause there, in order of preference.
SPLIT_RULES = [
    (regex.compile(r"[;:] |[；：—–]"), CLAUSE_PAUSE_SECONDS),
    (regex.compile(r"[,.!?…] |[，、]"), CLAUSE_PAUSE_SECONDS),
    (
        regex.compile(r" (?=(?:and|but|or|because|which|that|when|while|until|so|with|before|after) )"),
        WORD_PAUSE_SECONDS,
    ),
    (regex.compile(r"(?<=\w{4}) (?=(?:the|an?|to|in|on|at|for|from|he|she|they|we|I|it) )"), WORD_PAUSE_SECONDS),
    (regex.compile(r"(?<=\w{4}) "), WORD_PAUSE_SECONDS),  # a short word usually belongs with the next one
    (regex.compile(r"(?<=\p{Hiragana})(?=[\p{Han}\p{Katakana}])"), WORD_PAUSE_SECONDS),  # a Japanese phrase starts
    (regex.compile(r"(?<=\p{Han})(?=\p{Han})"), WORD_PAUSE_SECONDS),  # not within a number or a Latin word
]


@dataclass(frozen=True)
class TextSegment:
    """Text that is synthesized in one pass, and the pause after it."""

    text: str
    pause_seconds: float


def has_words(text: str) -> bool:
    return any(char.isalnum() for char in text)


def count_characters(text: str) -> int:
    """Return the length of `text` with CJK characters weighted, as an estimate of its spoken duration."""
    han_count = len(HAN_CHARACTER.findall(text))
    syllabary_count = len(SYLLABARY_CHARACTER.findall(text))
    return len(text) + (HAN_WEIGHT - 1) * han_count + (SYLLABARY_WEIGHT - 1) * syllabary_count


def clean_text(text: str) -> str:
    """Normalize to NFC, drop invisible characters and unify spaces. Digit groups that a space separates are joined."""
    return DIGIT_GROUP_SPACE.sub("", _clean_characters(text))


def ensure_final_punctuation(text: str) -> str:
    """Append a period if there is no punctuation, without which a model often repeats or drops the last word."""
    if not text[-1].isalnum():
        return text
    return f"{text}。" if UNSPACED_SCRIPT_CHARACTER.match(text[-1]) else f"{text}."


def split_and_normalize(
    text: str,
    character_filter: CharacterFilter,
    english_only: bool,
    monitor: ProgressMonitor = NULL_MONITOR,
    language: str | None = None,
) -> list[TextSegment]:
    """Return one segment per sentence, in spoken form. The last has no pause.

    `language` applies to all of `text`. If it is None, each sentence has the detected language of its document,
    unless it is plainly in another.

    Raises `Refused` if `text` has no words, or has letters that the model does not support.
    """
    segments: list[TextSegment] = []
    document_language = language or detect_language(text)
    for paragraph, pause_seconds in split_paragraphs(text):
        monitor.raise_if_cancelled()
        runs = [(language, paragraph)] if language else _split_language_runs(paragraph, document_language, monitor)
        previous_count = len(segments)
        for sentence in _normalize_runs(runs, english_only):
            monitor.raise_if_cancelled()
            filtered_sentence = character_filter.filter_sentence(sentence)
            if has_words(filtered_sentence):
                segments.append(TextSegment(filtered_sentence, SENTENCE_PAUSE_SECONDS))
        if not segments:
            continue
        if len(segments) == previous_count:
            pause_seconds = segments[-1].pause_seconds + WORDLESS_PAUSE_SECONDS
        segments[-1] = replace(segments[-1], pause_seconds=min(pause_seconds, MAX_PAUSE_SECONDS))
    if not segments:
        raise Refused("There is nothing to say: the text has no words.")
    character_filter.require_supported("".join(segment.text for segment in segments))
    segments[-1] = replace(segments[-1], pause_seconds=0)
    return segments


def split_paragraphs(text: str) -> Iterator[tuple[str, float]]:
    """Yield each paragraph, with its wrapped lines joined, and the pause after it in seconds.

    A blank line ends a paragraph. A heading, a list item or a line without words is a paragraph of its own.
    """
    lines = [CONTROL_CHARACTER.sub(" ", line).strip() for line in _clean_characters(text).splitlines()]
    wrapped_lines: list[str] = []
    for line, next_line in pairwise([*lines, ""]):
        if not line:
            continue
        if _ends_paragraph(line, next_line):
            pause_seconds = SENTENCE_PAUSE_SECONDS if next_line else PARAGRAPH_PAUSE_SECONDS
            yield "".join([*wrapped_lines, line]), pause_seconds
            wrapped_lines = []
        elif HYPHENATED_LINE_END.match(line[-2:]) or UNSPACED_SCRIPT_CHARACTER.match(line[-1]):
            wrapped_lines.append(line)
        else:
            wrapped_lines.append(f"{line} ")


def split_sentences(text: str) -> list[str]:
    """Split normalized English, in which a period before a space always ends a sentence."""
    end_offsets = [match.end() for match in SENTENCE_END.finditer(text)]
    sentences = (text[start:end].strip() for start, end in pairwise([0, *end_offsets, len(text)]))
    return [sentence for sentence in sentences if sentence]


def split_unnormalized_sentences(text: str, min_chars: int, language: str | None = None) -> list[str]:
    """Split text that still has its abbreviations. A sentence under `min_chars` is joined to the next.

    `language` is that of the document that `text` is from.
    """
    language = detect_language(text, default=language or "en")
    sentences = []
    start = 0
    for match in SENTENCE_END.finditer(text):
        end = match.end()
        left_context = text[max(start, end - LEFT_CONTEXT_CHARS) : end]
        right_context = text[end : end + RIGHT_CONTEXT_CHARS]
        if language == "en":
            is_boundary = _is_sentence_boundary(left_context, right_context)
        else:
            is_boundary = has_words(right_context) and not ends_abbreviation(text, end, language)
        if is_boundary and count_characters(text[start:end]) >= min_chars:
            sentences.append(text[start:end].strip())
            start = end
    return [*sentences, text[start:].strip()]


def split_segment(segment: TextSegment, max_chars: int) -> Iterator[TextSegment]:
    """Yield segments of similar length, each up to `max_chars` by `count_characters`, split at natural breaks."""
    text = segment.text
    start = 0
    remaining_chars = count_characters(text)
    while remaining_chars > max_chars and start < len(text) - 1:
        window = _truncate_text(text[start : start + max_chars], max_chars)
        target_chars = remaining_chars / math.ceil(remaining_chars / max_chars)
        target_offset = target_chars * len(window) / count_characters(window)
        offset, pause_seconds = _find_split_point(window, target_offset)
        fragment = window[:offset]
        if has_words(fragment):
            yield TextSegment(fragment.strip(), pause_seconds)
        start += len(fragment)
        remaining_chars -= count_characters(fragment)
    if has_words(text[start:]):
        yield TextSegment(text[start:].strip(), segment.pause_seconds)


def _clean_characters(text: str) -> str:
    """Do what `clean_text` does, but keep the spaces between digit groups, which tell an amount from a year."""
    text = unicodedata.normalize("NFC", text)
    text = INVISIBLE_SEQUENCE.sub("", text)
    return SPACE_CHARACTER.sub(" ", text)


def _split_language_runs(paragraph: str, document_language: str, monitor: ProgressMonitor) -> Iterator[tuple[str, str]]:
    """Yield the language and the text of each run of consecutive sentences in one language."""
    paragraph_language = detect_language(paragraph, default=document_language)

    def detect_sentence_language(sentence: str) -> str:
        monitor.raise_if_cancelled()
        return detect_language(sentence, default=paragraph_language)

    sentences = split_written_sentences(paragraph, paragraph_language)
    for language, run in groupby(sentences, key=detect_sentence_language):
        yield language, "".join(run)


def _normalize_runs(runs: Iterable[tuple[str, str]], english_only: bool) -> Iterator[str]:
    """Yield the spoken form of each sentence of `runs`, which are (language, text) pairs."""
    for language, text in runs:
        if language == "en":
            yield from split_sentences(normalize_english(text))
        else:
            for sentence in split_written_sentences(text, language):
                yield normalize_sentence(sentence, language, expand_all=english_only)


def _ends_paragraph(line: str, next_line: str) -> bool:
    is_heading = count_characters(line) < HEADING_LENGTH_LIMIT and line[-1].isalnum() and next_line[:1].isupper()
    return is_heading or not has_words(line) or not has_words(next_line) or bool(LIST_MARKER.match(next_line))


def _is_sentence_boundary(left_context: str, right_context: str) -> bool:
    """Normalization keeps an abbreviation's period at the end of a text, and removes it if the sentence continues."""
    normalized_left = normalize_english(left_context)
    return (
        normalized_left.endswith(left_context[-1])
        and normalize_english(left_context + right_context).startswith(normalized_left)
        and has_words(right_context)
    )


def _truncate_text(text: str, max_chars: int) -> str:
    """Shorten `text` to `max_chars` by `count_characters`, keeping at least one character."""
    while len(text) > 1:
        excess_chars = count_characters(text) - max_chars
        if excess_chars <= 0:
            break
        text = text[: -max(1, excess_chars // HAN_WEIGHT)]
    return text


def _find_split_point(window: str, target_offset: float) -> tuple[int, float]:
    """Return the offset nearest to `target_offset` at the best kind of break, and the pause there in seconds."""

    def compute_distance(offset: int) -> float:
        return abs(offset - target_offset)

    for pattern, pause_seconds in SPLIT_RULES:
        if offsets := [match.end() for match in pattern.finditer(window) if match.end() >= target_offset / 2]:
            return min(offsets, key=compute_distance), pause_seconds
    space_offsets = [match.end() for match in re.finditer(" ", window)]
    return min(space_offsets, key=compute_distance, default=max(1, int(target_offset))), WORD_PAUSE_SECONDS
