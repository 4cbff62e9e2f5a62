"""Samples batches of fixed-length crops from speech that is held on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from recipe.codes import FloatArray, IntArray
from recipe.data.corpus import SAMPLES_PER_CODE, Utterance
from recipe.data.teachers import TEACHERS
from timbrel.loader.device import to_device


class SpeakerType(IntEnum):
    """The origin of a speaker's audio. The values index the stages' per-type weights and probabilities."""

    TEACHER = 0
    SPEED_PERTURBED_TEACHER = 1
    RECORDED = 2


@dataclass(frozen=True)
class CropBatch:
    """Audio crops with their labels."""

    waveforms: Tensor  # [batch, codes * SAMPLES_PER_CODE]
    phone_ids: IntArray  # [batch, codes]
    semitones: FloatArray  # [batch, codes]
    speaker_types: IntArray  # [batch]


class CropSampler:
    """Concatenates each speaker's utterances, so that crops need no padding.

    `speaker_type_weights` gives the fraction of crops for each `SpeakerType`, shared equally by its speakers.
    """

    def __init__(self, device: torch.device, speaker_type_weights: Sequence[float]) -> None:
        self._speaker_type_weights = np.array(speaker_type_weights)
        self._indices_by_speaker: dict[str, IntArray] = {}
        # These three have one row per code.
        self._samples = torch.empty(0, SAMPLES_PER_CODE, dtype=torch.float16, device=device)
        self._phone_ids = np.empty(0, np.int64)
        self._semitones = np.empty(0)

    def add_utterances(self, utterances: Sequence[Utterance]) -> None:
        start_index = len(self._phone_ids)
        for utterance in utterances:
            end_index = start_index + len(utterance.phone_ids)
            existing_indices = self._indices_by_speaker.get(utterance.speaker, np.empty(0, np.int64))
            new_indices = np.arange(start_index, end_index)
            self._indices_by_speaker[utterance.speaker] = np.concatenate([existing_indices, new_indices])
            start_index = end_index
        new_samples = [torch.from_numpy(utterance.samples_fp16).view(-1, SAMPLES_PER_CODE) for utterance in utterances]
        self._samples = torch.cat([self._samples, torch.cat(new_samples).to(self._samples.device)])
        self._phone_ids = np.concatenate([self._phone_ids, *(utterance.phone_ids for utterance in utterances)])
        self._semitones = np.concatenate([self._semitones, *(utterance.semitones for utterance in utterances)])

    def sample_batch(self, batch_size: int, code_count: int, rng: np.random.Generator) -> CropBatch:
        """Sample crops from the speakers that have at least `code_count` codes. If none has, crops wrap around."""
        speakers = [speaker for speaker, indices in self._indices_by_speaker.items() if len(indices) >= code_count]
        speakers = speakers or list(self._indices_by_speaker)
        speaker_types = np.array([_get_speaker_type(speaker) for speaker in speakers])
        weights = self._speaker_type_weights[speaker_types] / np.bincount(speaker_types)[speaker_types]
        speaker_indices = rng.choice(len(speakers), batch_size, p=weights / weights.sum())

        crop_indices = []
        for speaker_index in speaker_indices:
            code_indices = self._indices_by_speaker[speakers[speaker_index]]
            offset = rng.integers(max(0, len(code_indices) - code_count) + 1)
            crop_indices.append(code_indices.take(offset + np.arange(code_count), mode="wrap"))
        batch_indices = np.stack(crop_indices)
        return CropBatch(
            waveforms=self._samples[to_device(batch_indices, self._samples.device)].flatten(1).float(),
            phone_ids=self._phone_ids[batch_indices],
            semitones=self._semitones[batch_indices],
            speaker_types=speaker_types[speaker_indices],
        )


def _get_speaker_type(speaker: str) -> SpeakerType:
    if speaker in TEACHERS:
        return SpeakerType.TEACHER
    if speaker.split()[0] in TEACHERS:
        return SpeakerType.SPEED_PERTURBED_TEACHER
    return SpeakerType.RECORDED
