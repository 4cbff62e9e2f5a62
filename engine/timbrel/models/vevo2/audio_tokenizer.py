"""Vevo2's two audio tokenizers. They stay in float32, because rounding can change the nearest codebook entry."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from timbrel.layers.basic import (
    Conv1d,
    Embedding,
    Linear,
    MetaInitModule,
    Network,
    create_meta_parameter,
    get_upsample_stages,
)
from timbrel.layers.convnext import ConvNextBackbone


@dataclass(frozen=True)
class CocoConfig:
    """The sizes of a tokenizer, under the keys of Amphion's config."""

    downsample_rate: int
    codebook_size: int
    codebook_dim: int
    hidden_size: int
    whisper_dim: int
    chromagram_dim: int
    vocos_dim: int
    vocos_intermediate_dim: int
    vocos_num_layers: int


class WeightNormLinear(MetaInitModule):
    """A linear layer whose checkpoint is a 1x1 convolution with `weight_norm`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight_g = create_meta_parameter(out_features, 1, 1)
        self.weight_v = create_meta_parameter(out_features, in_features, 1)
        self.bias = create_meta_parameter(out_features)

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight_g * F.normalize(self.weight_v, dim=1)
        return F.linear(inputs, weight[..., 0], self.bias)


class Quantizer(nn.Module):
    """The input projection and codebook of a factorized vector quantizer."""

    def __init__(self, config: CocoConfig) -> None:
        super().__init__()
        self.in_project = WeightNormLinear(config.hidden_size, config.codebook_dim)
        self.codebook = Embedding(config.codebook_size, config.codebook_dim, uses_model_dtype=False)


class CocoTokenizer(Network):
    """A VQ-VAE encoder. The prosody tokenizer uses only chroma; the content-style one also uses Whisper features."""

    unused_prefixes = (
        "decoder.",
        "upsample_layers.",
        "whisper_output_layer.",
        "chromagram_output_layer.",
        "quantizer.quantizers.0.out_project.",
    )

    def __init__(self, config: CocoConfig, uses_whisper_features: bool) -> None:
        super().__init__()
        self.config = config
        hidden_size = config.hidden_size
        if uses_whisper_features:
            self.whisper_input_layer = Linear(config.whisper_dim, hidden_size, uses_model_dtype=False)
        self.chromagram_input_layer = Linear(config.chromagram_dim, hidden_size, uses_model_dtype=False)
        self.downsample_layers = nn.Sequential()
        for _ in get_upsample_stages(config.downsample_rate):
            self.downsample_layers.extend([Conv1d(hidden_size, hidden_size, kernel_size=3, stride=2), nn.GELU()])
        backbone = ConvNextBackbone(
            hidden_size,
            config.vocos_dim,
            config.vocos_intermediate_dim,
            config.vocos_num_layers,
            uses_model_dtype=False,
        )
        self.encoder = nn.Sequential(backbone, Linear(config.vocos_dim, hidden_size, uses_model_dtype=False))
        self._quantizers = [Quantizer(config)]
        self.quantizer = nn.ModuleDict({"quantizers": nn.ModuleList(self._quantizers)})

    @property
    def codebook(self) -> Tensor:
        return self._quantizers[0].codebook.weight

    def encode_latent(self, chroma: Tensor, whisper_features: Tensor | None = None) -> Tensor:
        """Encode inputs of [frames, channels] to unquantized latents, [codes, codebook_dim]."""
        hidden_states = self.chromagram_input_layer(chroma)
        if whisper_features is not None:
            hidden_states = hidden_states + self.whisper_input_layer(whisper_features)
        hidden_states = self.encoder(self.downsample_layers(hidden_states[None]))
        latent: Tensor = self._quantizers[0].in_project(hidden_states)
        return latent[0]

    def compute_similarities(self, latent: Tensor) -> Tensor:
        """Return the cosine similarity of each latent to each codebook entry, [codes, codebook_size]."""
        return F.normalize(latent, dim=1) @ F.normalize(self.codebook, dim=1).T

    def forward(self, chroma: Tensor, whisper_features: Tensor | None = None) -> Tensor:
        """Return the index of the nearest codebook entry for each latent."""
        return self.compute_similarities(self.encode_latent(chroma, whisper_features)).argmax(dim=1)
