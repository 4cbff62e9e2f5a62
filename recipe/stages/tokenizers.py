"""Trains both audio tokenizers to classify the true codes. The codebooks are frozen, so codes keep their meaning."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe.codes import (
    NUM_PHONE_IDS,
    NUM_PITCH_CLASSES,
    SEMITONES_PER_OCTAVE,
    FloatArray,
    IntArray,
    compute_code_logits,
    compute_melody_codes,
)
from recipe.data.augmentation import augment_channel
from recipe.data.corpus import CODES_PER_SECOND, SAMPLE_RATE, SAMPLES_PER_CODE, Utterance
from recipe.data.crop_sampler import CropSampler
from recipe.stages.base import Stage
from timbrel.audio.reader import resample
from timbrel.loader.device import to_device
from timbrel.models.asr.service import AudioClip
from timbrel.models.vevo2.model import Vevo2Model

LEARNING_RATE = 6e-4
BATCH_SIZE = 4
CROP_CODES = 64
FRAMES_PER_CODE = 2
SPEAKER_TYPE_WEIGHTS = (0.25, 0.25, 0.5)

SEGMENT_SECONDS = (4, 8, 14, 24)
MAX_CACHED_SEGMENTS = 1500
CACHE_REFRESH_PROBABILITY = 1 / 3
SPEEDS = (0.88, 0.94, 1, 1, 1.06, 1.12, 1.2)
CHANNEL_AUGMENTATION_PROBABILITY = 0.8

TRANSPOSITION_PROBABILITY = 0.6
FEATURE_BIAS_STD = 0.4
FEATURE_NOISE_STD = 0.3
PHONE_LABEL_SMOOTHING = 0.02
PITCH_TARGET_CONCENTRATION = 22.0  # of a von Mises distribution that spans about one class on each side


@dataclass(frozen=True)
class LabeledFeatures:
    """Tokenizer inputs with their labels. A batch has an additional leading dimension in every field."""

    whisper_features: Tensor  # [codes, FRAMES_PER_CODE, whisper_dim], float16
    chroma: Tensor  # [codes, FRAMES_PER_CODE, NUM_PITCH_CLASSES]
    phone_ids: IntArray  # [codes]
    semitones: FloatArray  # [codes]

    def __getitem__(self, codes: slice) -> "LabeledFeatures":
        return LabeledFeatures(
            self.whisper_features[codes], self.chroma[codes], self.phone_ids[codes], self.semitones[codes]
        )


class WhisperFeatureCache:
    """Reuses each encoded segment for many crops, because Whisper's encoder costs more than a training step."""

    def __init__(self, model: Vevo2Model) -> None:
        self._model = model
        self._crop_sampler = CropSampler(model.device, SPEAKER_TYPE_WEIGHTS)
        self._segments = deque[LabeledFeatures](maxlen=MAX_CACHED_SEGMENTS)

    def add_utterances(self, utterances: Sequence[Utterance]) -> None:
        self._crop_sampler.add_utterances(utterances)

    def sample_batch(self, batch_size: int, rng: np.random.Generator) -> LabeledFeatures:
        """Return `batch_size` crops of `CROP_CODES` codes, after encoding a random number of new segments."""
        while len(self._segments) < batch_size or rng.random() < CACHE_REFRESH_PROBABILITY:
            self._segments.append(self._encode_random_segment(rng))
        crops = []
        for index in rng.integers(len(self._segments), size=batch_size):
            segment = self._segments[index]
            start_code = rng.integers(len(segment.whisper_features) - CROP_CODES + 1)
            crops.append(segment[start_code : start_code + CROP_CODES])
        return LabeledFeatures(
            whisper_features=torch.stack([crop.whisper_features for crop in crops]),
            chroma=torch.stack([crop.chroma for crop in crops]),
            phone_ids=np.stack([crop.phone_ids for crop in crops]),
            semitones=np.stack([crop.semitones for crop in crops]),
        )

    @torch.no_grad()
    def _encode_random_segment(self, rng: np.random.Generator) -> LabeledFeatures:
        """Encode a random crop, usually with speed perturbation and channel augmentation."""
        code_count = int(rng.choice(SEGMENT_SECONDS)) * CODES_PER_SECOND
        source_code_count = round(code_count * rng.choice(SPEEDS))
        speed = source_code_count / code_count
        crops = self._crop_sampler.sample_batch(1, source_code_count, rng)
        is_augmented = rng.random(1) < CHANNEL_AUGMENTATION_PROBABILITY
        waveform = augment_channel(crops.waveforms, is_augmented, rng)[0].cpu().numpy()
        samples = np.resize(resample(waveform, SAMPLE_RATE * speed, SAMPLE_RATE), code_count * SAMPLES_PER_CODE)

        encoder = self._model.encoder
        whisper_features = encoder.compute_whisper_features(AudioClip(self._model.asr, samples, SAMPLE_RATE)).half()
        chroma = encoder.compute_chroma(samples, NUM_PITCH_CLASSES)
        source_indices = ((np.arange(code_count) + 0.5) * speed).astype(np.int64)
        return LabeledFeatures(
            whisper_features=torch.unflatten(whisper_features, 0, (-1, FRAMES_PER_CODE)),
            chroma=torch.unflatten(chroma, 0, (-1, FRAMES_PER_CODE)),
            phone_ids=crops.phone_ids[0, source_indices],
            semitones=crops.semitones[0, source_indices] + SEMITONES_PER_OCTAVE * np.log2(speed),
        )


class TokenizerStage(Stage[WhisperFeatureCache]):
    """Trains the content tokenizer on phones and pitch classes, and the prosody tokenizer on melody codes."""

    def __init__(self, model: Vevo2Model) -> None:
        self._content_tokenizer = model.encoder.content_tokenizer
        self._prosody_tokenizer = model.encoder.get_prosody_tokenizer()
        networks = nn.ModuleList([self._content_tokenizer, self._prosody_tokenizer])
        super().__init__("tokenizers", networks, LEARNING_RATE, WhisperFeatureCache(model), WhisperFeatureCache(model))

    def compute_batch_losses(self, dataset: WhisperFeatureCache, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        batch = dataset.sample_batch(self.batch_multiplier * BATCH_SIZE, rng)
        chroma, semitones = _transpose_pitch(batch, rng)
        whisper_features = _add_feature_noise(batch.whisper_features).flatten(0, 2)
        phone_ids = batch.phone_ids.ravel()

        phone_targets = to_device(phone_ids, self.device)
        pitch_offsets = np.arange(NUM_PITCH_CLASSES) / NUM_PITCH_CLASSES - semitones[:, None] / SEMITONES_PER_OCTAVE
        pitch_target_logits = PITCH_TARGET_CONCENTRATION * np.cos(2 * np.pi * pitch_offsets)
        pitch_targets = to_device(pitch_target_logits, self.device).softmax(1)
        melody_targets = to_device(compute_melody_codes(phone_ids, semitones), self.device)

        content_logits = compute_code_logits(self._content_tokenizer, chroma, whisper_features)
        content_logits = content_logits.view(-1, NUM_PHONE_IDS, NUM_PITCH_CLASSES)
        phone_loss = F.cross_entropy(content_logits.logsumexp(2), phone_targets, label_smoothing=PHONE_LABEL_SMOOTHING)
        pitch_loss = F.cross_entropy(content_logits.logsumexp(1), pitch_targets)
        melody_loss = F.cross_entropy(compute_code_logits(self._prosody_tokenizer, chroma), melody_targets)
        loss = phone_loss + pitch_loss + melody_loss
        return loss, loss


def _transpose_pitch(batch: LabeledFeatures, rng: np.random.Generator) -> tuple[Tensor, FloatArray]:
    """Rotate the chroma and the pitch labels of some crops. Returns [frames, NUM_PITCH_CLASSES] and [codes].

    The Whisper features stay unchanged, so the tokenizer learns to take the pitch from the chroma alone.
    """
    shape = (len(batch.chroma), 1)
    class_shifts = rng.integers(NUM_PITCH_CLASSES, size=shape)
    class_shifts *= rng.random(shape) < TRANSPOSITION_PROBABILITY
    source_classes = to_device((np.arange(NUM_PITCH_CLASSES) - class_shifts) % NUM_PITCH_CLASSES, batch.chroma.device)
    chroma = batch.chroma.take_along_dim(source_classes[:, None, None], 3)
    semitones = batch.semitones + class_shifts * SEMITONES_PER_OCTAVE / NUM_PITCH_CLASSES
    return chroma.flatten(0, 2), semitones.ravel()


def _add_feature_noise(features: Tensor) -> Tensor:
    """Add a random bias per crop and channel, and white noise, to `features` [batch, codes, frames, channels]."""
    biases = FEATURE_BIAS_STD * torch.randn(len(features), 1, 1, features.shape[3], device=features.device)
    return features + biases + FEATURE_NOISE_STD * torch.randn_like(features)
