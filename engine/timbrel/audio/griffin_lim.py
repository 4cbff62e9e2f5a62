"""Phase reconstruction for a vocoder that was trained on magnitudes only. Spectrograms are complex, [frames, bins]."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from timbrel.audio.stft import InverseStft, StftConfig, compute_stft

MOMENTUM = 0.99 / 1.99
CROSSFADE_HZ = 1000


def reconstruct_phase(
    spectrogram: Tensor,
    window: Tensor,
    stft_config: StftConfig,
    iteration_count: int,
    noise_cutoff_hz: float | None,
    check_cancelled: Callable[[], None],
) -> Tensor:
    """Find phases that are consistent with the magnitudes of `spectrogram`, starting from its own phases.

    A network predicts noise-like magnitudes too smoothly, and Griffin-Lim makes those sound metallic. Above
    `noise_cutoff_hz`, the result is therefore white noise shaped by the magnitudes.
    """
    hop_size = stft_config.hop_size
    sample_rate = stft_config.sample_rate
    if noise_cutoff_hz is None:
        return _run_griffin_lim(spectrogram, window, hop_size, iteration_count, check_cancelled)

    # If the upper half of the spectrum is all noise, the iterations can run at half the sample rate.
    is_upper_half_noise = noise_cutoff_hz + CROSSFADE_HZ / 2 <= sample_rate / 4
    can_decimate = hop_size % 4 == 0 and len(window) % 4 == 0
    decimation = 2 if is_upper_half_noise and can_decimate else 1
    low_bin_count = len(window) // decimation // 2 + 1
    low_band = _run_griffin_lim(
        spectrogram[:, :low_bin_count], window[::decimation], hop_size // decimation, iteration_count, check_cancelled
    )

    # The noise is generated on the host from a fixed seed, so that a take is the same on every device.
    noise_samples = np.random.default_rng(0).standard_normal(len(spectrogram) * hop_size, np.float32)
    mean_noise_magnitude = (window.square().sum() * torch.pi / 4).sqrt()
    noise = compute_stft(torch.from_numpy(noise_samples).to(spectrogram.device), window, hop_size)
    noise = noise / mean_noise_magnitude

    # Equal-power crossfade.
    bin_hz = torch.linspace(0, sample_rate / 2, spectrogram.shape[1], device=spectrogram.device)
    noise_fraction = ((bin_hz - noise_cutoff_hz) / CROSSFADE_HZ + 0.5).clamp(0, 1)
    output = noise.mul_(spectrogram.abs().mul_(noise_fraction.sqrt()))
    output[:, :low_bin_count] += low_band * (1 - noise_fraction[:low_bin_count]).sqrt()
    return output


def _run_griffin_lim(
    spectrogram: Tensor, window: Tensor, hop_size: int, iteration_count: int, check_cancelled: Callable[[], None]
) -> Tensor:
    """Run the fast Griffin-Lim algorithm of Perraudin, Balazs and Søndergaard (2013)."""
    if not iteration_count:
        return spectrogram
    inverse_stft = InverseStft(window, hop_size, len(spectrogram))
    magnitudes = spectrogram.abs().to(spectrogram.dtype)
    previous_projection = None
    for _ in range(iteration_count):
        check_cancelled()
        projection = compute_stft(inverse_stft(spectrogram), window, hop_size)
        if previous_projection is None:
            estimate = projection.clone()
        else:
            estimate = torch.sub(projection, previous_projection, alpha=MOMENTUM, out=previous_projection)
        spectrogram = estimate.sgn_().mul_(magnitudes)
        previous_projection = projection
    return spectrogram
