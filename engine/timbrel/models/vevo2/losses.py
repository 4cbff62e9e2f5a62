"""The training losses of the AR model and the flow model, computed with the inference networks."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from timbrel.layers.qwen2 import Qwen2
from timbrel.models.vevo2.flow import FlowMatchingModel

IGNORE_INDEX = -100


def compute_ar_loss(model: Qwen2, input_ids: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next-token cross-entropy and the [labeled tokens, vocab_size] logits.

    `labels` is the [batch, time] `input_ids` with `IGNORE_INDEX` at each position that has no loss.
    """
    target_ids = labels[:, 1:]
    is_labeled = target_ids != IGNORE_INDEX
    hidden_states = model.compute_hidden_states(input_ids[:, :-1])[is_labeled]  # before the large LM head
    logits = model.compute_logits(hidden_states, model.lm_head_weight)
    return F.cross_entropy(logits, target_ids[is_labeled]), logits


def compute_kl_divergence(logits: Tensor, base_logits: Tensor) -> Tensor:
    """Return KL(adapted ‖ base), which grows as the adapted model favors tokens that the base model rules out."""
    return F.kl_div(base_logits.log_softmax(-1), logits.log_softmax(-1), reduction="batchmean", log_target=True)


def sample_timesteps(count: int, rng: np.random.Generator) -> Tensor:
    """Return `count` timesteps on the cosine schedule. Stratified sampling lowers the variance of the loss."""
    uniforms = ((rng.permutation(count) + rng.random(count)) / count).clip(min=1e-5)
    return torch.from_numpy(1 - np.cos(np.pi / 2 * uniforms)).float()


def compute_flow_loss(
    model: FlowMatchingModel,
    mel: Tensor,
    frame_mask: Tensor | None,
    codes: Tensor,
    timesteps: Tensor,
    noise: Tensor,
    prompt_lengths: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the L1 flow-matching loss and the predicted velocity.

    `mel`, `noise` and the velocity are [batch, frames, mel_dim], and `frame_mask` is False on padding. An item whose
    prompt length is 0 also loses its condition, which trains the unconditional pass of classifier-free guidance.
    """
    frame_indices = torch.arange(mel.shape[1], device=mel.device)
    condition = model.embed_condition(codes)
    has_prompt = (prompt_lengths > 0)[:, None, None]
    condition = condition[:, frame_indices.clamp(max=condition.shape[1] - 1)] * has_prompt
    is_prompt_frame = frame_indices < prompt_lengths[:, None]

    t = timesteps[:, None, None]
    noise_decay = 1 - model.config.sigma
    noisy_mel = torch.where(is_prompt_frame[..., None], mel, (1 - noise_decay * t) * noise + t * mel)
    velocity = model.diff_estimator(noisy_mel, timesteps, condition, frame_mask)
    target_velocity = mel - noise_decay * noise

    loss_mask = ~is_prompt_frame if frame_mask is None else frame_mask & ~is_prompt_frame
    frame_losses = (velocity - target_velocity).abs().mean(2)
    return (frame_losses * loss_mask).sum() / loss_mask.sum(), velocity
