"""Assignment of lyrics to the phrases of a melody."""

import re
from collections.abc import Sequence
from itertools import accumulate, chain

from timbrel.text.alignment import join_word_groups, split_words
from timbrel.text.segmentation import count_characters, has_words

SECTION_LABEL = re.compile(r"\[[^\]]*\]|^\W*(?:verse|chorus|bridge|intro|outro|refrain)[\s\d]*[:)]\W*$", re.IGNORECASE)
LINE_END_BONUS = 0.35  # how far a split may move to reach a line end, as a fraction of the mean phrase length


def split_lyric_lines(lyrics: str) -> list[str]:
    """Return the lines that have words, without section labels such as "[Chorus]"."""
    lines = (" ".join(SECTION_LABEL.sub(" ", line).split()) for line in lyrics.splitlines())
    return [line for line in lines if has_words(line)]


def assign_lyrics(lines: Sequence[str], phrase_durations: Sequence[float]) -> list[str]:
    """Return the lyrics of each phrase.

    If the counts match, each phrase gets one line. Otherwise the words are split in proportion to
    `phrase_durations`, with a preference for line ends.
    """
    if len(lines) == len(phrase_durations):
        return list(lines)
    words_by_line = [split_words(f"{line} ") for line in lines]
    words = list(chain.from_iterable(words_by_line))
    line_end_indices = set(accumulate(map(len, words_by_line)))
    char_offsets = [0, *accumulate(map(count_characters, words))]
    char_count = char_offsets[-1]
    bonus_chars = LINE_END_BONUS * char_count / len(phrase_durations)

    def find_split_index(min_index: int, target_offset: float) -> int:
        def compute_cost(index: int) -> float:
            distance = abs(char_offsets[index] - target_offset)
            return distance - bonus_chars if index in line_end_indices else distance

        return min(range(min_index, len(char_offsets)), key=compute_cost)

    total_seconds = sum(phrase_durations)
    start_indices = [0]
    for elapsed_seconds in accumulate(phrase_durations[:-1]):
        start_indices.append(find_split_index(start_indices[-1], char_count * elapsed_seconds / total_seconds))
    return join_word_groups(words, start_indices)
