"""Augmentations that simulate other speakers and recording conditions. Each changes only the rows in `mask` [batch]."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from recipe.codes import SEMITONES_PER_OCTAVE, FloatArray
from recipe.data.corpus import SAMPLE_RATE
from timbrel.audio.loudness import REFERENCE_RMS
from timbrel.loader.device import to_device

type BoolMask = NDArray[np.bool_]

REVERB_SECONDS = 0.25
EQUALIZER_KNOT_COUNT = 12
COMMON_CUTOFFS_HZ = (7800, SAMPLE_RATE)  # a 16 kHz recording, and a full-band one
PITCH_SHIFT_STD_SEMITONES = 1.6
MAX_PITCH_SHIFT_SEMITONES = 3.5
ENVELOPE_SMOOTHING_BANDS = 2.5  # wide enough to remove the harmonics of a high voice
FORMANT_SHIFT_SCALES = (0, 0.8, 1.2, 1.2, 1.2, 0)  # in mel bands, at evenly spaced knots


def augment_channel(waveforms: Tensor, mask: BoolMask, rng: np.random.Generator) -> Tensor:
    """Apply random equalization, reverb, noise, band limits and gain to `waveforms` [batch, samples]."""
    # Unmasked rows are processed too, because cuFFT creates a new plan for each batch size.
    batch_size, sample_count = waveforms.shape
    device = waveforms.device
    frequencies_hz = torch.linspace(0, SAMPLE_RATE / 2, sample_count // 2 + 1, device=device)

    def to_column(values: np.ndarray) -> Tensor:
        return to_device(values, device)[:, None]

    def sample_uniform(low: float, high: float) -> Tensor:
        return to_column(rng.uniform(low, high, batch_size))

    def sample_equalizer(log_gain_stds: FloatArray) -> Tensor:
        log_gains = to_device(rng.normal(0, 1, (batch_size, EQUALIZER_KNOT_COUNT)) * log_gain_stds[:, None], device)
        warped_frequencies = (frequencies_hz / frequencies_hz[-1]).sqrt().expand(batch_size, -1)
        return _interpolate_last_dim(log_gains, warped_frequencies * (EQUALIZER_KNOT_COUNT - 1)).exp()

    delays_seconds = torch.arange(int(REVERB_SECONDS * SAMPLE_RATE), device=device) / SAMPLE_RATE
    decay = (-delays_seconds / sample_uniform(0.005, 0.05)).exp()
    reverb_tails = torch.randn(batch_size, len(delays_seconds), device=device) * decay
    reverb_gains = rng.uniform(0, 0.025, batch_size)
    has_reverb = rng.random(batch_size) < 0.5
    reverb_tails *= to_column(reverb_gains * has_reverb)
    reverb_response = 1 + torch.fft.rfft(reverb_tails, sample_count)
    speech_spectra = torch.fft.rfft(waveforms) * sample_equalizer(rng.uniform(0, 0.7, batch_size)) * reverb_response

    noise_spectra = torch.fft.rfft(torch.randn_like(waveforms)) * sample_equalizer(np.full(batch_size, 0.6))
    noise_gains = 10 ** sample_uniform(-4.3, -2.7)
    noise_tilts = (2000 / (frequencies_hz + 60)) ** sample_uniform(0, 0.8)
    noise_spectra *= noise_gains * noise_tilts

    has_common_cutoff = rng.random(batch_size) < 0.8
    common_cutoffs_hz = rng.choice(COMMON_CUTOFFS_HZ, batch_size)
    cutoffs_hz = np.where(has_common_cutoff, common_cutoffs_hz, rng.uniform(3500, 11_000, batch_size))
    low_pass = ((to_column(cutoffs_hz) - frequencies_hz) / 40).sigmoid()
    high_pass = (frequencies_hz / sample_uniform(10, 90)).tanh()
    augmented = torch.fft.irfft((speech_spectra + noise_spectra) * (low_pass * high_pass), sample_count)

    target_rms = to_column(REFERENCE_RMS * rng.lognormal(0, 0.15, batch_size))
    gains = target_rms / augmented.std(1, keepdim=True).clamp(min=0.01)
    return torch.where(to_column(mask), augmented * gains, waveforms)


def scale_frequencies(magnitudes: Tensor, mask: BoolMask, rng: np.random.Generator) -> tuple[Tensor, FloatArray]:
    """Stretch the frequency axis of `magnitudes` [batch, frames, bins], which shifts pitch and formants together.

    Returns the result and each row's shift in semitones.
    """
    shifts_semitones = rng.normal(0, PITCH_SHIFT_STD_SEMITONES, len(mask))
    shifts_semitones = shifts_semitones.clip(-MAX_PITCH_SHIFT_SEMITONES, MAX_PITCH_SHIFT_SEMITONES) * mask
    bins = torch.arange(magnitudes.shape[2], device=magnitudes.device)
    source_ratios = to_device(2 ** (-shifts_semitones / SEMITONES_PER_OCTAVE), magnitudes.device)
    return _interpolate_last_dim(magnitudes, source_ratios[:, None, None] * bins), shifts_semitones


def augment_spectral_envelope(mels: Tensor, mask: BoolMask, rng: np.random.Generator) -> Tensor:
    """Shift the formants of `mels` [batch, frames, bands], and scale the harmonics' contrast without moving them."""
    batch_size, _, band_count = mels.shape
    device = mels.device
    bands = torch.arange(band_count, device=device)
    smoothing_kernel = (-0.5 * ((bands[:, None] - bands) / ENVELOPE_SMOOTHING_BANDS) ** 2).softmax(0)
    envelopes = mels @ smoothing_kernel

    local_shifts = rng.normal(0, 1, (batch_size, 1, len(FORMANT_SHIFT_SCALES)))
    global_shifts = rng.normal(0, 1, (batch_size, 1, 1))
    knot_shifts = to_device((local_shifts + global_shifts) * mask[:, None, None] * FORMANT_SHIFT_SCALES, device)
    band_shifts = F.interpolate(knot_shifts, band_count, mode="linear", align_corners=True)
    shifted_envelopes = _interpolate_last_dim(envelopes, bands + band_shifts)

    harmonic_gains = to_device(1 + rng.uniform(-0.2, 0.1, batch_size) * mask, device)
    return shifted_envelopes + (mels - envelopes) * harmonic_gains[:, None, None]


def _interpolate_last_dim(values: Tensor, positions: Tensor) -> Tensor:
    """Read `values` at fractional `positions` along the last dimension, with linear interpolation."""
    positions = positions.clamp(0, values.shape[-1] - 1)
    lower_indices = positions.long().clamp(max=values.shape[-1] - 2)
    gather_indices = lower_indices.expand(*values.shape[:-1], -1)
    upper_gather_indices = (lower_indices + 1).expand_as(gather_indices)
    lower_values = values.gather(-1, gather_indices)
    upper_values = values.gather(-1, upper_gather_indices)
    return lower_values.lerp(upper_values, positions - lower_indices)
