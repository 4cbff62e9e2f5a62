"""Pitch shifting by phase vocoder. The output feeds only the chroma features, so its artifacts are never audible."""

import numpy as np
import torch

from timbrel.audio import Samples
from timbrel.audio.reader import pad_or_trim, resample

FFT_SIZE = 2048
HOP_SIZE = 512


def shift_pitch(waveform: Samples, sample_rate: int, semitones: int) -> Samples:
    """Shift the pitch of a mono waveform, keeping its length."""
    speed = 2 ** (-semitones / 12)
    return pad_or_trim(resample(_stretch_time(waveform, speed), sample_rate / speed, sample_rate), len(waveform))


def _stretch_time(waveform: Samples, speed: float) -> Samples:
    """Divide the duration by `speed`, keeping the pitch."""
    window = torch.hann_window(FFT_SIZE, dtype=torch.float64)
    spectrogram = torch.stft(
        torch.tensor(waveform).double(), FFT_SIZE, HOP_SIZE, window=window, pad_mode="constant", return_complex=True
    )
    bin_count, frame_count = spectrogram.shape
    frames = np.pad(spectrogram.T.numpy().astype(np.complex64), ((0, 2), (0, 0)))
    magnitudes = np.abs(frames)
    angles = np.angle(frames)
    expected_advance = np.linspace(0, np.pi * HOP_SIZE, bin_count)

    # The phase accumulates in float32, as upstream's does: its rounding error is large enough to change a code.
    phase = angles[0].copy()
    output_frames = []
    for position in np.arange(0, frame_count, speed):
        index = int(position)
        fraction = position % 1
        magnitude = (1 - fraction) * magnitudes[index] + fraction * magnitudes[index + 1]
        output_frames.append(magnitude * np.exp(1j * phase))
        deviation = angles[index + 1] - angles[index] - expected_advance
        wrapped_deviation = deviation - 2 * np.pi * np.round(deviation / (2 * np.pi))
        phase += expected_advance + wrapped_deviation

    output_spectrogram = torch.from_numpy(np.stack(output_frames, 1))
    output = torch.istft(output_spectrogram, FFT_SIZE, HOP_SIZE, window=window, length=round(len(waveform) / speed))
    return output.float().numpy()
