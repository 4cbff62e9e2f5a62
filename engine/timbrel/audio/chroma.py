"""Chroma (pitch-class) features, from which both audio tokenizers take the melody. Equivalent to librosa's."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from timbrel.audio.stft import StftConfig, compute_power

A0_HZ = 27.5
TUNING_MIN_HZ = 150
TUNING_MAX_HZ = 4000
TUNING_PEAK_THRESHOLD = 0.1  # as a fraction of the frame's maximum power
TUNING_HISTOGRAM_BINS = 100
CENTER_OCTAVE = 5  # above A0; the filterbank weights the octaves with a Gaussian around it
OCTAVE_VARIANCE = 4


def compute_chroma(waveform: Tensor, stft_config: StftConfig, chroma_count: int) -> Tensor:
    """Compute the chromagram, [samples // hop_size, chroma_count], with each frame scaled to a maximum of 1."""
    power = _compute_power_spectrogram(waveform, stft_config)
    tuning = _estimate_tuning(power, stft_config, chroma_count)
    filterbank = _build_chroma_filterbank(stft_config, chroma_count, tuning)
    frame_count = len(waveform) // stft_config.hop_size
    chroma = (filterbank @ power).T[:frame_count]
    frame_maxima = chroma.amax(dim=1, keepdim=True)
    return chroma / frame_maxima.where(frame_maxima >= torch.finfo(chroma.dtype).tiny, 1)


def stretch_chroma(chroma: Tensor, ratio: float) -> Tensor:
    """Resize a chromagram to `ratio` times its frame count, which sets the duration of the speech that follows it."""
    return F.interpolate(chroma.T[None], int(len(chroma) * ratio), mode="linear")[0].T


def _compute_power_spectrogram(waveform: Tensor, stft_config: StftConfig) -> Tensor:
    """Return [bins, frames]. The STFT is in float64, because rounding can change the tuning histogram's mode."""
    spectrogram = torch.stft(
        waveform.double(),
        stft_config.n_fft,
        stft_config.hop_size,
        stft_config.win_size,
        torch.hann_window(stft_config.win_size, dtype=torch.float64),
        pad_mode="constant",
        return_complex=True,
    )
    return compute_power(spectrogram).float()


def _estimate_tuning(power_spectrogram: Tensor, stft_config: StftConfig, chroma_count: int) -> float:
    """Estimate the offset of the strongest partials from concert pitch, in fractions of a chroma bin."""
    bin_hz = stft_config.sample_rate / stft_config.n_fft
    power = power_spectrogram.numpy()
    gated_power = np.where(power > TUNING_PEAK_THRESHOLD * power.max(axis=0), power, 0)
    is_peak = (gated_power[1:-1] > gated_power[:-2]) & (gated_power[1:-1] >= gated_power[2:])
    bin_indices, frame_indices = np.nonzero(is_peak)
    bin_indices += 1
    is_in_range = (bin_indices * bin_hz >= TUNING_MIN_HZ) & (bin_indices * bin_hz < TUNING_MAX_HZ)
    bin_indices = bin_indices[is_in_range]
    frame_indices = frame_indices[is_in_range]
    if not len(bin_indices):
        return 0.0

    # Refine each peak by parabolic interpolation.
    lower_power = power[bin_indices - 1, frame_indices]
    center_power = power[bin_indices, frame_indices]
    upper_power = power[bin_indices + 1, frame_indices]
    curvature = upper_power + lower_power - 2 * center_power
    slope = (upper_power - lower_power) / 2
    bin_offsets = np.divide(-slope, curvature, out=np.zeros_like(slope), where=np.abs(slope) < np.abs(curvature))
    peak_power = center_power + slope * bin_offsets / 2
    peak_hz = (bin_indices + bin_offsets) * bin_hz

    strongest_hz = peak_hz[peak_power >= np.median(peak_power)]
    deviations = (chroma_count * np.log2(strongest_hz / A0_HZ) + 0.5) % 1 - 0.5
    histogram, edges = np.histogram(deviations, TUNING_HISTOGRAM_BINS, (-0.5, 0.5))
    return float(edges[histogram.argmax()])


def _build_chroma_filterbank(stft_config: StftConfig, chroma_count: int, tuning: float) -> Tensor:
    """Build Gaussian filters, [chroma_count, bins], with the pitch class C in row 0."""
    bin_hz = np.arange(1, stft_config.n_fft // 2 + 2) * stft_config.sample_rate / stft_config.n_fft
    pitches = chroma_count * np.log2(bin_hz / A0_HZ) - tuning  # in chroma bins above A0
    dc_pitch = pitches[0] - 1.5 * chroma_count  # 0 Hz has no pitch, so it counts as 1.5 octaves below bin 1
    pitches = np.concatenate([[dc_pitch], pitches])
    widths = np.diff(pitches).clip(min=1)
    pitches = pitches[:-1]
    half_octave = chroma_count // 2
    distances = (pitches - np.arange(chroma_count)[:, None] + half_octave) % chroma_count - half_octave
    weights = np.exp(-2 * (distances / widths) ** 2)
    octave_weights = np.exp(-((pitches / chroma_count - CENTER_OCTAVE) ** 2) / (2 * OCTAVE_VARIANCE))
    weights *= octave_weights / np.linalg.norm(weights, axis=0)
    bins_from_a_to_c = 3 * (chroma_count // 12)
    return torch.from_numpy(np.roll(weights, -bins_from_a_to_c, axis=0)).float()
