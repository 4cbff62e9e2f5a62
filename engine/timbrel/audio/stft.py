"""The short-time Fourier transform, its inverse, and the mel features of the acoustic model and of Whisper."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

POWER_EPSILON = 1e-9
MIN_MEL_MAGNITUDE = 1e-5

WHISPER_SAMPLE_RATE = 16_000
WHISPER_WINDOW_SAMPLES = 30 * WHISPER_SAMPLE_RATE
WHISPER_FFT_SIZE = 400
WHISPER_HOP_SIZE = 160
WHISPER_MAX_HZ = 8000
WHISPER_MIN_POWER = 1e-10
WHISPER_DYNAMIC_RANGE_BELS = 8

# torchaudio's default resampling filter.
RESAMPLER_ROLLOFF = 0.99
RESAMPLER_ZERO_CROSSINGS = 6

# Slaney's mel scale is linear below this frequency and logarithmic above it.
MEL_BREAK_HZ = 1000
MEL_BREAK = 15
MEL_LOG_STEP = math.log(6.4) / 27


@dataclass(frozen=True)
class StftConfig:
    """STFT parameters. The field names are keys of upstream's config files, and sizes are in samples."""

    sample_rate: int
    hop_size: int
    n_fft: int
    win_size: int


@dataclass(frozen=True)
class MelConfig(StftConfig):
    """Mel filterbank parameters in Hz, with the mean and variance that normalize the log-mel."""

    num_mels: int
    fmin: float
    fmax: float
    mel_mean: float
    mel_var: float


def compute_stft(waveform: Tensor, window: Tensor, hop_size: int) -> Tensor:
    """Transform [..., samples] to complex [..., samples // hop_size, bins], with frame i centered on hop i."""
    padding = (len(window) - hop_size) // 2
    padded_waveform = F.pad(waveform[None], (padding, padding), mode="reflect")[0]
    spectrogram: Tensor = torch.fft.rfft(padded_waveform.unfold(-1, len(window), hop_size) * window)
    return spectrogram


class InverseStft:
    """The inverse of `compute_stft`, with the window envelope precomputed for `frame_count` frames."""

    def __init__(self, window: Tensor, hop_size: int, frame_count: int) -> None:
        self._window = window
        self._hop_size = hop_size
        self._envelope = self._overlap_add(window.square().expand(frame_count, -1))

    def __call__(self, spectrogram: Tensor) -> Tensor:
        """Transform complex [frames, bins] to [frames * hop_size]."""
        frames = torch.fft.irfft(spectrogram, len(self._window)).mul_(self._window)
        return self._overlap_add(frames) / self._envelope

    def _overlap_add(self, frames: Tensor) -> Tensor:
        frame_count, frame_size = frames.shape
        chunks = torch.split(frames, self._hop_size, dim=1)
        output = frames.new_zeros(frame_count + len(chunks) - 1, self._hop_size)
        for offset, chunk in enumerate(chunks):
            output[offset : offset + frame_count, : chunk.shape[1]] += chunk
        padding = (frame_size - self._hop_size) // 2
        return output.flatten()[padding : padding + frame_count * self._hop_size]


def compute_power(spectrogram: Tensor) -> Tensor:
    return spectrogram.real.square() + spectrogram.imag.square()


def compute_mel(waveform: Tensor, config: MelConfig) -> Tensor:
    """Compute the normalized log-mel, [..., frames, num_mels], that the flow model and the vocoder share."""
    return magnitudes_to_mel(compute_magnitudes(waveform, config), config)


def compute_magnitudes(waveform: Tensor, config: MelConfig) -> Tensor:
    """Compute the magnitude spectrogram, [..., frames, bins], with a Hann window padded to `n_fft`."""
    padding = config.n_fft - config.win_size
    window = torch.hann_window(config.win_size, device=waveform.device)
    window = F.pad(window, (padding // 2, padding - padding // 2))
    return (compute_power(compute_stft(waveform, window, config.hop_size)) + POWER_EPSILON).sqrt()


def magnitudes_to_mel(magnitudes: Tensor, config: MelConfig) -> Tensor:
    """Convert [..., frames, bins] to the normalized log-mel, [..., frames, num_mels]."""
    filterbank = _build_mel_filterbank(
        config.sample_rate, config.n_fft, config.num_mels, config.fmin, config.fmax, magnitudes.device
    )
    log_mel = (magnitudes @ filterbank).clamp(min=MIN_MEL_MAGNITUDE).log()
    return (log_mel - config.mel_mean) / math.sqrt(config.mel_var)


def compute_whisper_mel(waveform_16k: Tensor, mel_count: int) -> Tensor:
    """Compute Whisper's input features, [mel_count, 3000], from up to 30 seconds of audio."""
    sample_count = len(waveform_16k)
    if sample_count > WHISPER_WINDOW_SAMPLES:
        raise ValueError(f"`waveform_16k` must have at most {WHISPER_WINDOW_SAMPLES} samples, got {sample_count}")
    padded_waveform = F.pad(waveform_16k, (0, WHISPER_WINDOW_SAMPLES - sample_count))
    window = torch.hann_window(WHISPER_FFT_SIZE)
    spectrogram = torch.stft(padded_waveform, WHISPER_FFT_SIZE, WHISPER_HOP_SIZE, window=window, return_complex=True)
    power = compute_power(spectrogram[:, :-1])
    filterbank = _build_mel_filterbank(
        WHISPER_SAMPLE_RATE, WHISPER_FFT_SIZE, mel_count, 0, WHISPER_MAX_HZ, power.device
    )
    log_mel = (filterbank.T @ power).clamp(min=WHISPER_MIN_POWER).log10()
    log_mel = log_mel.maximum(log_mel.max() - WHISPER_DYNAMIC_RANGE_BELS)
    return (log_mel + 4) / 4  # to about [-1, 1]


def resample_for_whisper(waveform: Tensor, sample_rate: int) -> Tensor:
    """Resample to 16 kHz with the short windowed-sinc filter whose output the content tokenizer was trained on."""
    common_divisor = math.gcd(sample_rate, WHISPER_SAMPLE_RATE)
    down_factor = sample_rate // common_divisor
    up_factor = WHISPER_SAMPLE_RATE // common_divisor
    cutoff = RESAMPLER_ROLLOFF * min(down_factor, up_factor)
    radius = math.ceil(RESAMPLER_ZERO_CROSSINGS * down_factor / cutoff)

    # One kernel for each output phase: [up_factor, taps].
    tap_times = torch.arange(-radius, radius + down_factor, dtype=torch.float64) / down_factor
    phase_times = torch.arange(up_factor, dtype=torch.float64)[:, None] / up_factor
    sinc_inputs = (cutoff * (tap_times - phase_times)).clamp(-RESAMPLER_ZERO_CROSSINGS, RESAMPLER_ZERO_CROSSINGS)
    window = (math.pi * sinc_inputs / (2 * RESAMPLER_ZERO_CROSSINGS)).cos().square()
    kernels = cutoff / down_factor * sinc_inputs.sinc() * window

    frames = F.pad(waveform, (radius, radius + down_factor)).unfold(0, len(tap_times), down_factor)
    output_length = math.ceil(len(waveform) * up_factor / down_factor)
    return (frames @ kernels.float().T).flatten()[:output_length]


@cache
@torch.inference_mode(False)  # training uses the same cached tensor
def _build_mel_filterbank(
    sample_rate: int, n_fft: int, mel_count: int, min_hz: float, max_hz: float, device: torch.device
) -> Tensor:
    """Build unit-area triangular filters on Slaney's mel scale, [bins, mel_count]."""
    edge_mels = np.linspace(_convert_hz_to_mel(min_hz), _convert_hz_to_mel(max_hz), mel_count + 2)
    linear_hz = edge_mels * MEL_BREAK_HZ / MEL_BREAK
    logarithmic_hz = MEL_BREAK_HZ * np.exp((edge_mels - MEL_BREAK) * MEL_LOG_STEP)
    edge_hz = np.where(edge_mels < MEL_BREAK, linear_hz, logarithmic_hz)
    lower_hz = edge_hz[:-2]
    center_hz = edge_hz[1:-1]
    upper_hz = edge_hz[2:]
    bin_hz = np.fft.rfftfreq(n_fft, 1 / sample_rate)[:, None]
    rising_slopes = (bin_hz - lower_hz) / (center_hz - lower_hz)
    falling_slopes = (upper_hz - bin_hz) / (upper_hz - center_hz)
    triangles = np.minimum(rising_slopes, falling_slopes).clip(min=0)
    return torch.from_numpy(triangles * 2 / (upper_hz - lower_hz)).float().to(device)


def _convert_hz_to_mel(frequency_hz: float) -> float:
    if frequency_hz < MEL_BREAK_HZ:
        return frequency_hz * MEL_BREAK / MEL_BREAK_HZ
    return MEL_BREAK + math.log(frequency_hz / MEL_BREAK_HZ) / MEL_LOG_STEP
