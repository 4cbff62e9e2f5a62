"""Level normalization, peak limiting and loudness measurement (ITU-R BS.1770)."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from timbrel.audio import Samples

REFERENCE_RMS = 0.07
OUTPUT_RMS = 10 ** (-25 / 20)
MAX_GAIN = 10.0
MAX_PEAK = 0.97
MIN_MEASURED_SECONDS = 2
EPSILON = 1e-9

LIMITER_CEILING = 10 ** (-1.5 / 20)
LIMITER_RADIUS_MS = 6

# pyloudnorm is not used because it needs the whole signal in memory.
K_WEIGHTING_SAMPLE_RATE = 48_000
K_WEIGHTING_FILTERS = (  # (numerator, denominator) of each biquad
    ((1.53512485958697, -2.69169618940638, 1.19839281085285), (1, -1.69065929318241, 0.73248077421585)),
    ((1, -2, 1), (1, -1.99004745483398, 0.99007225036621)),
)
BLOCKS_PER_SECOND = 10
BLOCKS_PER_GATING_WINDOW = 4
LUFS_OFFSET = -0.691
ABSOLUTE_GATE_LUFS = -70
RELATIVE_GATE_RATIO = 10  # 10 LU below the mean


def compute_rms(samples: Samples) -> float:
    return float(np.sqrt(np.mean(np.square(samples, dtype=np.float64))))


def compute_normalization_gain(samples: Samples) -> float:
    """Return the gain that brings `samples` to `OUTPUT_RMS`, capped so that near-silence stays quiet."""
    return min(OUTPUT_RMS / (compute_rms(samples) + EPSILON), MAX_GAIN)


def compute_take_gain(first_segment: Samples, sample_rate: int) -> float:
    """Return one gain for a whole take from its first segment alone, so that streaming gives the same samples.

    A short segment is a poor estimate of the level, so it is padded to `MIN_MEASURED_SECONDS` at the level of the
    reference audio, which the model imitates.
    """
    padding = max(0, MIN_MEASURED_SECONDS * sample_rate - len(first_segment))
    return compute_normalization_gain(np.pad(first_segment, (0, padding), constant_values=REFERENCE_RMS))


def apply_gain(samples: Samples, gain: float) -> Samples:
    """Multiply `samples` by `gain`, or by less if the peak would exceed `MAX_PEAK`."""
    peak = float(np.abs(samples).max())
    return samples * np.float32(min(gain, MAX_PEAK / (peak + EPSILON)))


def apply_limiter(samples: Samples, sample_rate: int) -> Samples:
    """Reduce the gain smoothly around each peak that exceeds `LIMITER_CEILING`."""
    if not len(samples) or np.abs(samples).max() <= LIMITER_CEILING:
        return samples
    samples_per_ms = sample_rate // 1000
    window_ms = 2 * LIMITER_RADIUS_MS + 1
    peaks = np.maximum.reduceat(np.abs(samples), np.arange(0, len(samples), samples_per_ms))
    required_gains = np.pad(LIMITER_CEILING / peaks.clip(min=LIMITER_CEILING), window_ms, "edge")
    # The minimum covers 1 ms more on each side than the mean, so that interpolation cannot exceed a required gain.
    min_gains = sliding_window_view(required_gains, window_ms + 2).min(1)
    smoothed_gains = sliding_window_view(min_gains, window_ms).mean(1)
    sample_times_ms = np.arange(len(samples)) / samples_per_ms - 0.5
    return samples * np.interp(sample_times_ms, np.arange(len(smoothed_gains)), smoothed_gains).astype(np.float32)


def compute_block_energies(samples: Samples, sample_rate: int, pause_seconds: float = 0) -> NDArray[np.float64]:
    """Return the K-weighted mean square of each 100 ms block of `samples` followed by `pause_seconds` of silence."""
    block_size = sample_rate // BLOCKS_PER_SECOND
    blocks = np.pad(samples, (0, -len(samples) % block_size)).reshape(-1, block_size)
    response = _compute_k_weighting(np.fft.rfftfreq(block_size, 1 / sample_rate))
    energies: NDArray[np.float64] = 2 * np.abs(np.fft.rfft(blocks)) ** 2 @ np.abs(response) ** 2 / block_size**2
    block_count = round(BLOCKS_PER_SECOND * (len(samples) / sample_rate + pause_seconds))
    return np.pad(energies, (0, max(0, block_count - len(energies))))


def compute_integrated_loudness(energies: Sequence[NDArray[np.float64]]) -> float:
    """Return the gated loudness in LUFS of consecutive results of `compute_block_energies`, or -inf for silence."""
    block_energies = np.concatenate(energies)
    window_size = min(BLOCKS_PER_GATING_WINDOW, len(block_energies))
    window_energies = sliding_window_view(block_energies, window_size).mean(1)
    absolute_threshold = 10 ** ((ABSOLUTE_GATE_LUFS - LUFS_OFFSET) / 10)
    window_energies = window_energies[window_energies > absolute_threshold]
    if not len(window_energies):
        return -math.inf
    relative_threshold = window_energies.mean() / RELATIVE_GATE_RATIO
    return LUFS_OFFSET + 10 * math.log10(window_energies[window_energies > relative_threshold].mean())


def _compute_k_weighting(frequencies_hz: NDArray[np.floating]) -> NDArray[np.complex128]:
    """Return the complex frequency response of the K-weighting filters."""
    nyquist_hz = K_WEIGHTING_SAMPLE_RATE / 2
    unit_delay = np.exp(-2j * np.pi * frequencies_hz.clip(max=nyquist_hz) / K_WEIGHTING_SAMPLE_RATE)
    filter_responses = [
        np.polyval(numerator[::-1], unit_delay) / np.polyval(denominator[::-1], unit_delay)
        for numerator, denominator in K_WEIGHTING_FILTERS
    ]
    response: NDArray[np.complex128] = np.prod(filter_responses, axis=0)
    return response
