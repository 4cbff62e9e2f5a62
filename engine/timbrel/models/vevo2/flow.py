"""The flow-matching model, which generates a mel spectrogram from audio codes and a reference mel."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from timbrel.layers.attention import bidirectional_attention, compute_rope, merge_heads
from timbrel.layers.basic import Embedding, Linear, Network, UpsampleConvTranspose1d, get_upsample_stages
from timbrel.layers.transformer import (
    REFERENCE_OPS,
    AttentionFunction,
    BlockOps,
    GatedMlp,
    SelfAttention,
    TransformerBlock,
)

RMS_NORM_EPS = 1e-6
ROPE_THETA = 10_000.0
TIMESTEP_MAX_PERIOD = 10_000.0
MLP_RATIO = 4


@dataclass(frozen=True)
class FlowConfig:
    """The flow model's hyperparameters, under the keys of Amphion's config."""

    mel_dim: int
    hidden_size: int
    num_layers: int
    num_heads: int
    cond_codebook_size: int
    cond_scale_factor: int
    sigma: float
    cfg_scale: float  # the fraction of training batches that have no prompt and no condition


class AdaptiveRMSNorm(nn.Module):
    """The projection from a timestep embedding to the weight of an RMS norm."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.to_weight = Linear(hidden_size, hidden_size)


class VelocityEstimator(nn.Module):
    """A bidirectional transformer that predicts the flow's velocity for each mel frame."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.hidden_size = hidden_size
        self.head_dim = hidden_size // config.num_heads
        self.mel_dim = config.mel_dim
        self.diff_step_mlp = _create_mlp(hidden_size, hidden_size, hidden_size)
        self.cond_mlp = _create_mlp(hidden_size, hidden_size, hidden_size)
        self.mel_mlp = _create_mlp(config.mel_dim, hidden_size, hidden_size)
        self.mel_out_mlp = _create_mlp(hidden_size, hidden_size, config.mel_dim)
        self.blocks = [
            TransformerBlock(
                SelfAttention(hidden_size, config.num_heads, config.num_heads, bias=False),
                GatedMlp(hidden_size, MLP_RATIO * hidden_size),
                (AdaptiveRMSNorm(hidden_size), AdaptiveRMSNorm(hidden_size)),
                RMS_NORM_EPS,
            )
            for _ in range(config.num_layers)
        ]
        self.layers = nn.ModuleList(self.blocks)
        self.norm = AdaptiveRMSNorm(hidden_size)

    def compute_norm_weights(self, timesteps: Tensor) -> Tensor:
        """Return the weight of every norm, [timesteps, 2 * num_layers + 1, hidden_size]. No other input affects it."""
        half_size = self.hidden_size // 2
        exponents = -torch.arange(half_size, device=timesteps.device) / (half_size - 1)
        angles = timesteps[:, None] * TIMESTEP_MAX_PERIOD**exponents
        embeddings = self.diff_step_mlp(torch.cat([angles.sin(), angles.cos()], dim=1))
        norms = [norm for block in self.blocks for norm in (block.input_layernorm, block.post_attention_layernorm)]
        return torch.stack([norm.to_weight(embeddings) for norm in (*norms, self.norm)], dim=1).float()

    def compute_cos_sin(self, positions: Tensor) -> Tensor:
        """Return the RoPE table for `positions`, in the model's dtype."""
        return compute_rope(positions, self.head_dim, ROPE_THETA, self.norm.to_weight.weight.dtype)

    def predict_velocity(
        self,
        hidden_states: Tensor,
        norm_weights: Tensor,
        cos_sin: Tensor,
        attention_function: AttentionFunction,
        ops: BlockOps = REFERENCE_OPS,
        output_indices: Tensor | None = None,
    ) -> Tensor:
        """Return the velocities of the embedded frames `hidden_states`, or only of those at `output_indices`.

        The first axis of `norm_weights` has one entry for each norm. The residual stream stays in float32.
        """
        weights = norm_weights.unbind()
        last_block = self.blocks[-1]
        for block, attention_norm_weight, mlp_norm_weight in zip(
            self.blocks, weights[:-1:2], weights[1::2], strict=True
        ):
            block_output_indices = output_indices if block is last_block else None
            hidden_states = block(
                hidden_states,
                attention_norm_weight,
                mlp_norm_weight,
                cos_sin,
                attention_function,
                ops,
                block_output_indices,
            )
        velocity: Tensor = self.mel_out_mlp(ops.rms_norm(hidden_states, weights[-1], RMS_NORM_EPS))
        return velocity.float()

    def forward(self, mel: Tensor, timesteps: Tensor, condition: Tensor, frame_mask: Tensor | None = None) -> Tensor:
        """Return the velocity of `mel` [batch, frames, mel_dim] at `timesteps` [batch].

        `frame_mask` [batch, frames] is False on padding.
        """
        hidden_states = self.mel_mlp(mel).float() + self.cond_mlp(condition)
        attention_mask = None if frame_mask is None else frame_mask[:, None, None]

        def compute_attention(qkv: Tensor) -> Tensor:
            queries, keys, values = self.blocks[0].self_attn.split_qkv(qkv)
            return merge_heads(bidirectional_attention(queries, keys, values, attention_mask))

        cos_sin = self.compute_cos_sin(torch.arange(mel.shape[1], device=mel.device))
        norm_weights = self.compute_norm_weights(timesteps).transpose(0, 1)[:, :, None]
        return self.predict_velocity(hidden_states, norm_weights, cos_sin, compute_attention)


class FlowMatchingModel(Network):
    """The velocity estimator, with the embedding and upsampling of the codes that condition it."""

    unused_prefixes = ("repa_mlp_layer.",)

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config = config
        self.cond_emb = Embedding(config.cond_codebook_size, config.hidden_size)
        self.resampling_layers = nn.Sequential()
        for _ in get_upsample_stages(config.cond_scale_factor):
            self.resampling_layers.extend([UpsampleConvTranspose1d(config.hidden_size), nn.GELU()])
        self.diff_estimator = VelocityEstimator(config)

    def embed_condition(self, codes: Tensor) -> Tensor:
        """Embed `codes` [batch, codes] and upsample them to the mel's frame rate, [batch, frames, hidden_size]."""
        condition: Tensor = self.resampling_layers(self.cond_emb(codes))
        return condition


def _create_mlp(in_features: int, hidden_size: int, out_features: int) -> nn.Sequential:
    intermediate_size = MLP_RATIO * hidden_size
    return nn.Sequential(Linear(in_features, intermediate_size), nn.SiLU(), Linear(intermediate_size, out_features))
