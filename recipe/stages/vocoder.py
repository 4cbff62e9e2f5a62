"""Trains the vocoder to predict STFT magnitudes from mels that are degraded to resemble the flow model's output."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipe.data.augmentation import augment_channel
from recipe.data.crop_sampler import CropSampler
from recipe.stages.base import Stage
from timbrel.audio.stft import compute_magnitudes, magnitudes_to_mel
from timbrel.loader.device import to_device
from timbrel.models.vevo2.model import Vevo2Model

LEARNING_RATE = 2e-3
BATCH_SIZE = 8
CROP_CODES = 18
EDGE_FRAMES = 4  # excluded from the loss at each end of a crop
SPEAKER_TYPE_WEIGHTS = (0.45, 0.15, 0.4)
AUGMENTATION_PROBABILITIES = np.array([0.15, 0.6, 0.5])  # by SpeakerType
DEGRADATION_PROBABILITY = 0.7
MIN_LOG_MAGNITUDE = -8.0
MAX_LOG_MAGNITUDE = 5.0
SQRT_LOSS_WEIGHT = 15.0


class VocoderStage(Stage[CropSampler]):
    """Trains the magnitudes only; Griffin-Lim reconstructs the phases at inference."""

    def __init__(self, model: Vevo2Model) -> None:
        self._vocoder = model.vocoder
        self._mel_config = model.config.mel
        train_dataset = CropSampler(model.device, SPEAKER_TYPE_WEIGHTS)
        validation_dataset = CropSampler(model.device, SPEAKER_TYPE_WEIGHTS)
        super().__init__("vocoder", model.vocoder, LEARNING_RATE, train_dataset, validation_dataset)

    def compute_batch_losses(self, dataset: CropSampler, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        batch_size = self.batch_multiplier * BATCH_SIZE
        crops = dataset.sample_batch(batch_size, CROP_CODES, rng)
        is_augmented = rng.random(batch_size) < AUGMENTATION_PROBABILITIES[crops.speaker_types]
        magnitudes = compute_magnitudes(augment_channel(crops.waveforms, is_augmented, rng), self._mel_config)
        with self.create_autocast_context():
            mels = _degrade_mels(magnitudes_to_mel(magnitudes, self._mel_config), rng)
            hidden_states = self._vocoder.backbone(mels)

        scored_frames = slice(EDGE_FRAMES, -EDGE_FRAMES)
        bin_count = magnitudes.shape[2]
        log_targets = magnitudes[:, scored_frames].log().clamp(MIN_LOG_MAGNITUDE, MAX_LOG_MAGNITUDE)
        head_outputs = self._vocoder.head.out(hidden_states[:, scored_frames])
        log_predictions = head_outputs[..., :bin_count].clamp(max=MAX_LOG_MAGNITUDE)

        # The square-root term emphasizes loud bins, the mel term each band's sum, and the log term quiet bins.
        sqrt_loss = F.mse_loss((log_predictions / 2).exp(), (log_targets / 2).exp()) / log_targets.exp().mean()
        predicted_mels = magnitudes_to_mel(log_predictions.exp(), self._mel_config)
        mel_loss = F.l1_loss(predicted_mels, magnitudes_to_mel(log_targets.exp(), self._mel_config))
        log_loss = F.l1_loss(log_predictions, log_targets)
        loss = log_loss + SQRT_LOSS_WEIGHT * sqrt_loss + mel_loss
        return loss, loss


def _degrade_mels(mels: Tensor, rng: np.random.Generator) -> Tensor:
    """Blur `mels` [batch, frames, bands] along time and frequency and add noise, each by a random amount."""
    shape = (3, len(mels), 1, 1)
    strengths = rng.random(shape)
    strengths *= rng.random(shape) < DEGRADATION_PROBABILITY
    time_blur, frequency_blur, noise_strength = to_device(strengths, mels.device)
    mels = mels.lerp(_blur_last_dim(mels.mT).mT, time_blur)
    mels = mels.lerp(_blur_last_dim(mels), 0.6 * frequency_blur)
    return mels.addcmul(0.12 * noise_strength, torch.randn_like(mels))


def _blur_last_dim(values: Tensor) -> Tensor:
    return F.avg_pool1d(values, kernel_size=3, stride=1, padding=1, count_include_pad=False)
