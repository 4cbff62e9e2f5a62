"""Trains the flow model to predict mels from codes. Speaker augmentation forces it to rely on the reference prompt."""

import numpy as np
import torch
from torch import Tensor

from recipe.codes import FloatArray, IntArray, compute_content_codes, corrupt_codes
from recipe.data.augmentation import augment_channel, augment_spectral_envelope, scale_frequencies
from recipe.data.corpus import CODES_PER_SECOND
from recipe.data.crop_sampler import CropBatch, CropSampler
from recipe.stages.base import Stage
from recipe.stages.factorized_embedding import factorize_embedding
from timbrel.audio.stft import compute_magnitudes, magnitudes_to_mel
from timbrel.loader.device import to_device
from timbrel.models.vevo2.losses import compute_flow_loss, sample_timesteps
from timbrel.models.vevo2.model import Vevo2Model

LEARNING_RATE = 2e-3
SECONDS_PER_BATCH = 20
CROP_SECONDS_PROBABILITIES = {4: 0.2, 8: 0.45, 14: 0.25, 24: 0.1}
SPEAKER_TYPE_WEIGHTS = (0.52, 0.13, 0.35)
AUGMENTATION_PROBABILITIES = np.array([0.15, 0.8, 0.7])  # by SpeakerType
PER_AUGMENTATION_PROBABILITY = 0.85  # of each of the three augmentations, in an augmented crop
PROMPT_DROPOUT = 0.08  # for classifier-free guidance
MAX_PROMPT_SECONDS = 8.5
MAX_PROMPT_FRACTION = 0.75
# For the prompt and for the target. A reference's codes often come from the tokenizer, as all do in voice conversion.
CORRUPTION_PROBABILITIES = (0.5, 0.25)
MAX_CODE_ERROR_RATES = (0.2, 0.15)


class FlowStage(Stage[CropSampler]):
    """Trains conditional flow matching on crops whose beginning serves as the prompt."""

    def __init__(self, model: Vevo2Model) -> None:
        self._flow = model.flow
        self._mel_config = model.config.mel
        factorize_embedding(model.flow.cond_emb, first_code_row=0)
        train_dataset = CropSampler(model.device, SPEAKER_TYPE_WEIGHTS)
        validation_dataset = CropSampler(model.device, SPEAKER_TYPE_WEIGHTS)
        super().__init__("flow", model.flow, LEARNING_RATE, train_dataset, validation_dataset)

    def compute_batch_losses(self, dataset: CropSampler, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        crop_seconds = int(rng.choice(list(CROP_SECONDS_PROBABILITIES), p=list(CROP_SECONDS_PROBABILITIES.values())))
        batch_size = max(1, self.batch_multiplier * SECONDS_PER_BATCH // crop_seconds)
        code_count = crop_seconds * CODES_PER_SECOND
        crops = dataset.sample_batch(batch_size, code_count, rng)
        mels, shifts_semitones = self._compute_augmented_mels(crops, rng)

        prompt_lengths = _sample_prompt_lengths(batch_size, code_count, rng)
        error_rates = _sample_error_rates(prompt_lengths, code_count, rng)
        clean_codes = compute_content_codes(crops.phone_ids, crops.semitones + shifts_semitones[:, None])
        codes = to_device(corrupt_codes(clean_codes, error_rates, rng), self.device)
        timesteps = to_device(sample_timesteps(batch_size, rng).numpy(), self.device)
        prompt_frame_counts = to_device(prompt_lengths * self._flow.config.cond_scale_factor, self.device)
        noise = torch.randn_like(mels)
        with self.create_autocast_context():
            loss, _ = compute_flow_loss(self._flow, mels, None, codes, timesteps, noise, prompt_frame_counts)
        return loss, loss

    def _compute_augmented_mels(self, crops: CropBatch, rng: np.random.Generator) -> tuple[Tensor, FloatArray]:
        """Return mels [batch, frames, bands], and the pitch shift of each in semitones."""
        batch_size = len(crops.speaker_types)
        is_augmented = rng.random(batch_size) < AUGMENTATION_PROBABILITIES[crops.speaker_types]
        masks = is_augmented & (rng.random((3, batch_size)) < PER_AUGMENTATION_PROBABILITY)
        channel_mask, frequency_mask, envelope_mask = masks
        waveforms = augment_channel(crops.waveforms, channel_mask, rng)
        magnitudes = compute_magnitudes(waveforms, self._mel_config)
        magnitudes, shifts_semitones = scale_frequencies(magnitudes, frequency_mask, rng)
        mels = magnitudes_to_mel(magnitudes, self._mel_config)
        return augment_spectral_envelope(mels, envelope_mask, rng), shifts_semitones


def _sample_prompt_lengths(batch_size: int, code_count: int, rng: np.random.Generator) -> IntArray:
    """Return each crop's prompt length in codes, which is 0 with probability `PROMPT_DROPOUT`."""
    max_length = min(MAX_PROMPT_FRACTION * code_count, MAX_PROMPT_SECONDS * CODES_PER_SECOND)
    lengths = rng.uniform(0.15 * max_length, max_length, batch_size).astype(np.int64)
    has_prompt = rng.random(batch_size) > PROMPT_DROPOUT
    return np.where(has_prompt, lengths, 0)


def _sample_error_rates(prompt_lengths: IntArray, code_count: int, rng: np.random.Generator) -> FloatArray:
    """Return [batch, code_count], with one rate for each crop's prompt and another for its target."""
    shape = (len(prompt_lengths), 2)
    rates = rng.uniform(0, MAX_CODE_ERROR_RATES, shape)
    rates *= rng.random(shape) < CORRUPTION_PROBABILITIES
    is_prompt = np.arange(code_count) < prompt_lengths[:, None]
    return np.where(is_prompt, rates[:, :1], rates[:, 1:])
