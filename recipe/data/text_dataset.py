"""Text examples for the AR model: targets of a requested length, and references with realistic transcript errors."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np

from recipe.codes import PHONE_ID_COLUMN, IntArray, Pronunciation, ProsodySequence, align_phones_to_text
from recipe.data.corpus import Utterance
from timbrel.text.segmentation import ensure_final_punctuation

MIN_CHARS_WITH_REFERENCE = 70
MAX_REFERENCE_CHARS = 140
MAX_REFERENCE_FRACTION = 0.55
REFERENCE_PROBABILITY = 0.88
RECORDED_REFERENCE_PROBABILITY = 0.4
MAX_RECORDING_ATTEMPTS = 4
TWO_SENTENCE_REFERENCE_PROBABILITY = 0.2
LONG_TARGET_PROBABILITY = 0.75
REPETITION_PROBABILITY = 0.35
CHARS_PER_REPETITION = 45
REPETITION_BUDGET_FRACTION = 0.82  # of the character budget; the repeated words take the rest


@dataclass(frozen=True)
class TextExample:
    """A text with its pronunciation and, if it comes from the corpus, its speaker and actual prosody."""

    text: str
    phone_features: IntArray
    speaker: str = ""
    recorded_prosody: ProsodySequence | None = None
    is_supervised: bool = True  # whether the text determines the codes, so that they count in the loss


class TextDataset:
    """Samples (text, phonemes) pairs by length, and corpus utterances as references."""

    def __init__(self, phonemized_texts: Sequence[tuple[str, str]]) -> None:
        self._phonemized_texts = sorted(phonemized_texts, key=lambda pair: len(pair[0]))
        self._text_lengths = [len(text) for text, _ in self._phonemized_texts]
        self._recordings: list[TextExample] = []

    def add_utterances(self, utterances: Sequence[Utterance]) -> None:
        self._recordings += [
            TextExample(
                text=ensure_final_punctuation(utterance.text),
                phone_features=utterance.phone_features,
                speaker=utterance.speaker,
                recorded_prosody=(utterance.phone_ids, utterance.semitones),
                is_supervised=False,
            )
            for utterance in utterances
            if len(utterance.text) <= MAX_REFERENCE_CHARS
        ]

    def sample_examples(self, max_chars: float, rng: np.random.Generator) -> list[TextExample]:
        """Return `[reference, target]`, or sometimes `[target]`, with close to `max_chars` characters in total."""
        examples = []
        remaining_chars = max_chars
        if max_chars > MIN_CHARS_WITH_REFERENCE and rng.random() < REFERENCE_PROBABILITY:
            reference = self._sample_reference(min(MAX_REFERENCE_FRACTION * max_chars, MAX_REFERENCE_CHARS), rng)
            reference = _corrupt_transcript(reference, rng)
            examples.append(reference)
            remaining_chars -= len(reference.text)
        has_repetitions = rng.random() < REPETITION_PROBABILITY
        if has_repetitions:
            remaining_chars *= REPETITION_BUDGET_FRACTION
        min_fraction = 0.7 if rng.random() < LONG_TARGET_PROBABILITY else 0.0
        text, phonemes = self._sample_text(remaining_chars, min_fraction, rng)
        target = TextExample(text, _parse_phone_features(phonemes))
        examples.append(repeat_words(target, rng) if has_repetitions else target)
        return examples

    def _sample_reference(self, max_chars: float, rng: np.random.Generator) -> TextExample:
        if self._recordings and rng.random() < RECORDED_REFERENCE_PROBABILITY:
            for _ in range(MAX_RECORDING_ATTEMPTS):
                recording = self._recordings[rng.integers(len(self._recordings))]
                if len(recording.text) <= max_chars:
                    return recording
        sentence_count = 2 if rng.random() < TWO_SENTENCE_REFERENCE_PROBABILITY else 1
        texts = []
        feature_blocks = []
        for index in range(sentence_count):
            text, phonemes = self._sample_text(max_chars / sentence_count, 0.3, rng)
            phone_features = _parse_phone_features(phonemes)
            texts.append(text)
            # The previous sentence's final pause replaces this one's initial pause.
            feature_blocks.append(phone_features[1:] if index else phone_features)
        return TextExample(" ".join(texts), np.concatenate(feature_blocks))

    def _sample_text(self, max_chars: float, min_fraction: float, rng: np.random.Generator) -> tuple[str, str]:
        """Sample a pair with a length in (min_fraction * max_chars, max_chars], or else the nearest one."""
        max_chars = min(max_chars, self._text_lengths[-1])
        end_index = max(1, bisect_right(self._text_lengths, max_chars))
        start_index = min(bisect_right(self._text_lengths, min_fraction * max_chars), end_index - 1)
        return self._phonemized_texts[rng.integers(start_index, end_index)]


@cache
def _parse_phone_features(phonemes: str) -> IntArray:
    return Pronunciation.from_phonemes(phonemes).phone_features


def repeat_words(example: TextExample, rng: np.random.Generator) -> TextExample:
    """Insert copies of 1 to 3 consecutive words near the originals. Repeats are where the model loses alignment."""
    words, word_features = _split_words(example)
    word_order = list(range(len(words)))
    repetition_count = 1 + len(example.text) // CHARS_PER_REPETITION if len(words) > 3 else 0
    for _ in range(repetition_count):
        # The first and last words hold the outer pauses, so they are neither copied nor displaced.
        source_index = rng.integers(1, len(word_order) - 1)
        insert_index = np.clip(source_index + rng.integers(-5, 8), 1, len(word_order) - 1)
        word_count = rng.choice([1, 1, 2, 2, 3])
        word_order[insert_index:insert_index] = word_order[source_index:-1][:word_count]
    text = "".join(words[index] for index in word_order)
    return TextExample(text, np.concatenate([word_features[index] for index in word_order]))


def _split_words(example: TextExample) -> tuple[list[str], list[IntArray]]:
    """Split the text and its phone features at the word boundaries on which the two agree."""
    phone_ids = example.phone_features[:, PHONE_ID_COLUMN]
    word_start_rows = np.flatnonzero(phone_ids % 2)[1:]
    char_indices = align_phones_to_text(example.text, phone_ids)[word_start_rows].clip(min=1)
    rows_by_char_index = {
        char_index: row
        for char_index, row in zip(char_indices.tolist(), word_start_rows, strict=True)
        if example.text[char_index - 1] == " "
    }
    words = [example.text[start:end] for start, end in pairwise([0, *rows_by_char_index, None])]
    return words, np.split(example.phone_features, list(rows_by_char_index.values()))


def _corrupt_transcript(example: TextExample, rng: np.random.Generator) -> TextExample:
    """Sometimes remove the inner punctuation, and sometimes substitute or delete a word."""
    text = example.text
    if rng.random() < 0.2:
        text = re.sub(r"[,;:.?!] ", " ", text)
    words = text.split()
    if len(words) > 4 and rng.random() < 0.12:
        substitute = words[rng.integers(len(words) - 1)]
        is_substitution = rng.random() < 0.6
        word_index = rng.integers(len(words) - 1)
        if is_substitution:
            words[word_index] = substitute
        else:
            del words[word_index]
        text = " ".join(words)
    return example if text == example.text else replace(example, text=text, is_supervised=False)
