"""The starter's discrete codes, which are defined by construction rather than learned.

A phone ID is `2 * phone_index + is_word_start`. A content code is `phone_id * NUM_PITCH_CLASSES + pitch_class`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from timbrel.models.vevo2.audio_tokenizer import CocoTokenizer
from timbrel.text.phone_alignment import decode_phone_letters, find_alignment_anchors

type IntArray = NDArray[np.int64]
type FloatArray = NDArray[np.floating]
type ProsodySequence = tuple[IntArray, FloatArray]  # the phone ID and the pitch in semitones of each code

PHONES = "_abdefhijklmnpstuvwzðŋɐɑɒɔəɛɜɡɪɹʃʊʌʒθ"  # index 0 is silence
PHONE_LETTERS = ",abdefhejclmnpstovwstgaaooeeegirsuust"  # the most likely letter for each phone
PHONE_SUBSTITUTIONS = str.maketrans("rx", "ɹk")
STRESS_MARKS = "ˈˌ"
PUNCTUATION_MARKS = ",.?!;:"
LENGTH_MARK = "ː"

SILENCE_ID = 0
FIRST_SPEECH_ID = 2
NUM_PHONE_IDS = 2 * len(PHONES)
NUM_PITCH_CLASSES = 24
SEMITONES_PER_OCTAVE = 12
BASE_F0_HZ = 55  # semitone 0
CODES_PER_MELODY_CODE = 4

PHONE_ID_COLUMN = 0
IS_LONG_COLUMN = 3


@dataclass(frozen=True)
class Pronunciation:
    """A phoneme string, parsed into phones and pauses.

    `phone_features` is [phones, 4]: the phone ID, the stress mark, the punctuation mark (both 1-based, with 0 for
    none) and whether the phone is long. `symbol_to_phone` is [symbols + 2]: the row of `phone_features` for the
    leading silence, for each symbol of the string, and for the trailing silence.
    """

    phone_features: IntArray
    symbol_to_phone: IntArray

    @classmethod
    def from_phonemes(cls, phonemes: str) -> Self:
        """Parse eSpeak NG's IPA output. The result starts and ends with a pause."""
        rows = [[SILENCE_ID, 0, 0, 0]]
        row_indices = [0]
        is_word_start = True
        stress = 0
        for symbol in phonemes.translate(PHONE_SUBSTITUTIONS):
            if symbol in STRESS_MARKS:
                stress = STRESS_MARKS.index(symbol) + 1
            elif symbol in PHONES[1:]:
                rows.append([2 * PHONES.index(symbol) + is_word_start, stress, 0, 0])
                is_word_start = False
                stress = 0
            elif symbol in PUNCTUATION_MARKS and rows[-1][PHONE_ID_COLUMN] != SILENCE_ID:
                rows.append(_create_pause_row(symbol))
            elif symbol == LENGTH_MARK:
                rows[-1][IS_LONG_COLUMN] = 1
            elif symbol == " ":
                is_word_start = True
            # A stress mark belongs to the phone that follows it.
            row_indices.append(len(rows) if symbol in STRESS_MARKS else len(rows) - 1)
        if rows[-1][PHONE_ID_COLUMN] != SILENCE_ID:
            rows.append(_create_pause_row("."))
        last_row = len(rows) - 1
        return cls(np.array(rows), np.array([*row_indices, last_row]).clip(max=last_row))


def _create_pause_row(punctuation_mark: str) -> list[int]:
    return [SILENCE_ID, 0, PUNCTUATION_MARKS.index(punctuation_mark) + 1, 0]


def round_durations(durations: FloatArray) -> IntArray:
    """Round phone durations to at least one code each, without accumulating rounding error."""
    min_ends = np.arange(1, len(durations) + 1)
    extra_codes = np.maximum.accumulate((np.cumsum(durations).round() - min_ends).clip(min=0))
    return np.asarray(np.diff(extra_codes + min_ends, prepend=0), np.int64)


def compute_content_codes(phone_ids: IntArray, semitones: FloatArray) -> IntArray:
    """Combine phone IDs and pitches of the same shape into content codes."""
    pitch_classes = np.round(semitones * NUM_PITCH_CLASSES / SEMITONES_PER_OCTAVE).astype(np.int64) % NUM_PITCH_CLASSES
    return phone_ids * NUM_PITCH_CLASSES + pitch_classes


def compute_melody_codes(phone_ids: IntArray, semitones: FloatArray) -> IntArray:
    """Return one code per `CODES_PER_MELODY_CODE` inputs: 0 for silence, else 1 + the semitone within the octave."""
    group_starts = np.arange(0, len(phone_ids), CODES_PER_MELODY_CODE)
    group_sizes = np.diff(group_starts, append=len(phone_ids))
    is_silent = (phone_ids < FIRST_SPEECH_ID).astype(np.float64)
    silent_fractions = np.add.reduceat(is_silent, group_starts) / group_sizes
    mean_semitones = np.add.reduceat(semitones, group_starts) / group_sizes
    return np.asarray(np.where(silent_fractions > 0.5, 0, 1 + mean_semitones.round() % SEMITONES_PER_OCTAVE), np.int64)


def align_phones_to_text(text: str, phone_ids: IntArray) -> IntArray:
    """Return each phone's character index in `text`. Indices of phones that match no letter are interpolated."""
    spellings = decode_phone_letters(phone_ids.tolist(), PHONE_LETTERS)
    spelling_anchors, text_anchors = find_alignment_anchors("".join(spellings), text)
    spelling_indices = np.cumsum([len(spelling) for spelling in spellings]) - 1
    char_indices = np.interp(spelling_indices, spelling_anchors, text_anchors)
    return np.asarray(char_indices.round().clip(max=len(text) - 1), np.int64)


def corrupt_codes(codes: IntArray, error_rates: FloatArray, rng: np.random.Generator) -> IntArray:
    """Simulate a tokenizer's errors on real audio: one-code shifts, and wrong phones, word starts and pitches.

    `error_rates` gives the probability of a shift, and of a wrong pitch, for each element of `codes`.
    """
    is_shifted = rng.random(codes.shape) < error_rates
    has_wrong_phone = rng.random(codes.shape) < error_rates * 0.6
    has_wrong_word_start = rng.random(codes.shape) < error_rates * 0.4
    has_wrong_pitch = rng.random(codes.shape) < error_rates

    shifted_codes = np.where(is_shifted, np.roll(codes, rng.choice([-1, 1])), codes)
    phone_ids, pitch_classes = np.divmod(shifted_codes, NUM_PITCH_CLASSES)
    random_phone_ids = rng.integers(FIRST_SPEECH_ID, NUM_PHONE_IDS, codes.shape)
    word_start_flips = has_wrong_word_start & (phone_ids >= FIRST_SPEECH_ID)
    phone_ids = np.where(has_wrong_phone, random_phone_ids, phone_ids) ^ word_start_flips
    pitch_classes = np.where(has_wrong_pitch, rng.integers(NUM_PITCH_CLASSES, size=codes.shape), pitch_classes)
    corrupted_codes: IntArray = phone_ids * NUM_PITCH_CLASSES + pitch_classes
    return corrupted_codes


def compute_pitch_basis(harmonic_count: int) -> Tensor:
    """Return Fourier features [NUM_PITCH_CLASSES, 2 * harmonic_count], which are periodic over the octave."""
    harmonics = torch.arange(1, harmonic_count + 1)
    angles = torch.outer(torch.arange(NUM_PITCH_CLASSES), harmonics) * (2 * torch.pi / NUM_PITCH_CLASSES)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def compute_code_logits(tokenizer: CocoTokenizer, chroma: Tensor, whisper_features: Tensor | None = None) -> Tensor:
    """Return logits [codes, codebook_size]. All codebook rows have one norm, so the argmax is the nearest row."""
    return tokenizer.encode_latent(chroma, whisper_features) @ tokenizer.codebook.T
