"""The segment: the unit of text whose speech codes are generated and decoded at once."""

from dataclasses import dataclass

from timbrel.models.inputs import EncodedReference, StylePrompt
from timbrel.text.segmentation import CLAUSE_PAUSE_SECONDS, SPLIT_RULES, TextSegment, count_characters

SECONDS_PER_CHAR = 0.065  # at a typical speaking rate
DIGIT_WEIGHT = 6  # outside English a digit may be left for the model, which says it as a word or two
MIN_CLAUSE_CHARS = 16
MAX_FIRST_SEGMENT_CHARS = 64
CLAUSE_BOUNDARIES = SPLIT_RULES[:3]


@dataclass(frozen=True, eq=False)
class SegmentConditioning:
    """The settings that all segments of one take share."""

    timbre: EncodedReference
    style: StylePrompt
    seed: int
    has_target_duration: bool = False
    semitones: int = 0


@dataclass(frozen=True)
class SegmentRequest:
    """One segment to generate."""

    text_segment: TextSegment
    seed_key: tuple[int, ...]  # combined with the take's seed, so that its random numbers depend on no other segment
    conditioning: SegmentConditioning
    melody: tuple[int, ...] | None = None

    @property
    def char_count(self) -> int:
        return count_characters(self.text_segment.text)

    @property
    def max_spoken_char_count(self) -> int:
        """An upper estimate of `char_count` with every digit written as a word."""
        return self.char_count + (DIGIT_WEIGHT - 1) * sum(map(str.isdecimal, self.text_segment.text))


def split_first_segment(segment: TextSegment) -> list[TextSegment]:
    """Split a long first segment at a clause boundary, to shorten the time to first audio.

    Returns `[segment]` if it is short, or if no boundary leaves two clauses of `MIN_CLAUSE_CHARS`.
    """
    text = segment.text
    if count_characters(text) <= MAX_FIRST_SEGMENT_CHARS:
        return [segment]
    for pattern, pause_seconds in CLAUSE_BOUNDARIES:
        for match in reversed(list(pattern.finditer(text))):
            head = text[: match.end()].strip()
            tail = text[match.end() :].strip()
            min_clause_chars = min(_count_alphanumerics(head), _count_alphanumerics(tail))
            if count_characters(head) <= MAX_FIRST_SEGMENT_CHARS and min_clause_chars >= MIN_CLAUSE_CHARS:
                punctuated_head = head if pause_seconds == CLAUSE_PAUSE_SECONDS else f"{head},"
                return [TextSegment(punctuated_head, pause_seconds), TextSegment(tail, segment.pause_seconds)]
    return [segment]


def _count_alphanumerics(text: str) -> int:
    return count_characters("".join(filter(str.isalnum, text)))
