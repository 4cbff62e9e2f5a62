"""Phase reconstruction."""

import pytest
import torch

from timbrel.audio.griffin_lim import reconstruct_phase
from timbrel.audio.stft import InverseStft, StftConfig, compute_stft

SAMPLE_RATE = 24_000
HOP_SIZE = 240
FFT_SIZE = 960
BIN_COUNT = FFT_SIZE // 2 + 1
BIN_HZ = SAMPLE_RATE // FFT_SIZE
STFT_CONFIG = StftConfig(SAMPLE_RATE, HOP_SIZE, FFT_SIZE, FFT_SIZE)
WINDOW = torch.hann_window(FFT_SIZE)


def resynthesize_magnitudes(magnitudes, noise_cutoff_hz, iteration_count=32):
    """Reconstruct a waveform from `magnitudes` and random initial phases, and return its magnitudes."""
    initial_phases = 7 * torch.rand(BIN_COUNT, generator=torch.Generator().manual_seed(0))
    spectrogram = reconstruct_phase(
        torch.polar(magnitudes, initial_phases), WINDOW, STFT_CONFIG, iteration_count, noise_cutoff_hz, lambda: None
    )
    waveform = InverseStft(WINDOW, HOP_SIZE, len(spectrogram))(spectrogram)
    return compute_stft(waveform, WINDOW, HOP_SIZE).abs()


@pytest.mark.parametrize("noise_cutoff_hz", [None, 4000, 9000])
def test_iterations_restore_harmonics_of_pitch_sweep(noise_cutoff_hz):
    phase = torch.linspace(140, 190, SAMPLE_RATE).cumsum(0) * 2 * torch.pi / SAMPLE_RATE
    waveform = sum(torch.sin(harmonic * phase) / harmonic for harmonic in range(1, 16))
    expected = compute_stft(waveform, WINDOW, HOP_SIZE).abs()

    def compute_relative_error(iteration_count):
        actual = resynthesize_magnitudes(expected, noise_cutoff_hz, iteration_count)
        return (actual - expected).norm() / expected.norm()

    assert compute_relative_error(0) > 0.5
    assert compute_relative_error(32) < 0.15


@pytest.mark.parametrize("noise_cutoff_hz", [4000, 9000])
def test_flat_spectrum_becomes_noise_of_same_level_above_cutoff(noise_cutoff_hz):
    magnitudes = resynthesize_magnitudes(torch.ones(200, BIN_COUNT), noise_cutoff_hz)[4:-4]
    cutoff_bin = noise_cutoff_hz // BIN_HZ
    crossfade_margin = 25
    low_band = magnitudes[:, 20 : cutoff_bin - crossfade_margin]
    high_band = magnitudes[:, cutoff_bin + crossfade_margin : -5]
    rayleigh_std = (4 / torch.pi - 1) ** 0.5  # at a mean of 1
    assert high_band.mean() == pytest.approx(1, abs=0.03)
    assert high_band.std() == pytest.approx(rayleigh_std, abs=0.03)
    assert low_band.std() < 0.35
