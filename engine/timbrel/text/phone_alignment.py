"""Alignment of generated speech to its text by edit distance, for a model whose codes represent phones.

A phone id is `2 * letter_index + starts_word`, where `letters[letter_index]` approximates the phone's spelling.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import regex
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

SILENT_LETTERS = regex.compile(r"['’]|u?gh|(?<=[pstw])h")
# The phonetic spelling and the text differ in length, so one may outpace the other by these ratios without error.
MAX_TEXT_TO_PHONETIC_RATIO = 1.4
MAX_PHONETIC_TO_TEXT_RATIO = 1.25


def decode_phone_letters(phone_ids: Sequence[int], letters: str) -> list[str]:
    """Return one string per phone id: its letter, after a space if it starts a word, or "" if the id repeats."""
    spellings = []
    for previous_id, phone_id in pairwise([-1, *phone_ids]):
        letter = letters[phone_id // 2]
        if phone_id == previous_id:
            spellings.append("")
        else:
            spellings.append(f" {letter}" if phone_id % 2 else letter)
    return spellings


def find_alignment_anchors(phonetic_text: str, text: str) -> NDArray[np.int64]:
    """Return the offsets in both strings, [2, anchors], of the origin and of each matching block's start and end."""
    anchors = [(0, 0)]
    for block in Levenshtein.editops(phonetic_text, text.lower()).as_matching_blocks():
        anchors.append((block.a, block.b))
        anchors.append((block.a + block.size, block.b + block.size))
    return np.array(anchors).T


def compute_alignment_error(text: str, phone_ids: Sequence[int], letters: str) -> float:
    """Estimate the length in letters of the longest skip or repetition in the speech."""
    phonetic_text = _strip_non_letters("".join(decode_phone_letters(phone_ids, letters)))
    pronounced_text = _strip_non_letters(SILENT_LETTERS.sub("", text.lower()))
    phonetic_offsets, text_offsets = find_alignment_anchors(phonetic_text, pronounced_text)
    skip_drift = text_offsets - MAX_TEXT_TO_PHONETIC_RATIO * phonetic_offsets
    repetition_drift = phonetic_offsets - MAX_PHONETIC_TO_TEXT_RATIO * text_offsets
    drifts = np.stack([skip_drift, repetition_drift])
    return float((drifts - np.minimum.accumulate(drifts, axis=1)).max())


def _strip_non_letters(text: str) -> str:
    """Keep only the runs of letters, separated by single spaces."""
    return " ".join(regex.findall(r"\p{L}+", text))
