"""The Vocos vocoder, which converts a mel spectrogram to a waveform."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from timbrel.audio.stft import InverseStft
from timbrel.layers.basic import Linear, MetaInitModule, Network, create_meta_parameter
from timbrel.layers.convnext import KERNEL_SIZE, ConvNextBackbone

MAX_MAGNITUDE = 100


@dataclass(frozen=True)
class VocosConfig:
    """The field names are keys of the checkpoint's config.json."""

    input_channels: int
    dim: int
    intermediate_dim: int
    num_layers: int
    n_fft: int
    hop_size: int


class IstftWindow(MetaInitModule):
    """Holds the synthesis window, which is stored in the checkpoint."""

    def __init__(self, n_fft: int) -> None:
        super().__init__()
        self.window = create_meta_parameter(n_fft)


class IstftHead(nn.Module):
    """Holds the projection to log magnitudes and phases. It stays float32, because 16 bits are too few for a phase."""

    def __init__(self, config: VocosConfig) -> None:
        super().__init__()
        self.out = Linear(config.dim, config.n_fft + 2, uses_model_dtype=False)
        self.istft = IstftWindow(config.n_fft)


class Vocos(Network):
    """A ConvNeXt backbone that predicts an STFT, followed by the inverse STFT."""

    def __init__(self, config: VocosConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = ConvNextBackbone(
            config.input_channels, config.dim, config.intermediate_dim, config.num_layers, uses_model_dtype=True
        )
        self.head = IstftHead(config)

    def predict_spectra(self, mels: Sequence[Tensor]) -> list[Tensor]:
        """Map each mel, [frames, mel_dim], to log magnitudes and phases, [frames, n_fft + 2], in one forward pass."""
        padding = mels[0].new_zeros(KERNEL_SIZE // 2, mels[0].shape[1])
        segments = [mels[0]]  # alternating mels and padding
        for mel in mels[1:]:
            segments += [padding, mel]
        lengths = [len(segment) for segment in segments]
        padding_indices = None
        if len(mels) > 1:
            frame_indices = torch.arange(sum(lengths), device=padding.device)
            padding_indices = torch.cat(frame_indices.split_with_sizes(lengths)[1::2])
        spectra: Tensor = self.head.out(self.backbone(torch.cat(segments)[None], padding_indices))[0]
        return list(spectra.split_with_sizes(lengths)[::2])

    def to_complex_stft(self, spectra: Tensor) -> Tensor:
        """Convert log magnitudes and phases to a complex STFT, [frames, n_fft / 2 + 1]."""
        log_magnitude, phase = spectra.chunk(2, dim=1)
        return torch.polar(log_magnitude.exp().clamp(max=MAX_MAGNITUDE), phase)

    def synthesize_waveform(self, stft: Tensor) -> Tensor:
        """Invert a complex STFT to frames * hop_size samples."""
        return InverseStft(self.head.istft.window, self.config.hop_size, len(stft))(stft)

    def forward(self, mel: Tensor) -> Tensor:
        return self.synthesize_waveform(self.to_complex_stft(self.predict_spectra([mel])[0]))
