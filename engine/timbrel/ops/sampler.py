"""Token sampling. It uses only tensor operations, so that a CUDA graph can capture it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class SamplingParams:
    """The field names are keywords of transformers' `generate`, to which the benchmark's baseline passes them."""

    temperature: float = 1.0
    top_k: int = 25
    top_p: float = 0.8
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class TokenConstraints:
    """The token ids that may be sampled, and the subset of them that ends a request."""

    allowed_token_ids: Sequence[int]
    stop_token_ids: Sequence[int]


@dataclass(frozen=True, eq=False)
class DecodeRequest:
    """A request to sample tokens after `prompt_ids`, until a stop token is sampled or `uniforms` is exhausted."""

    prompt_ids: Sequence[int]
    uniforms: NDArray[np.float32]  # one random number in [0, 1) per token
    min_tokens: int = 0  # stop tokens are banned until this many tokens have been sampled
    prefix_length: int = 0  # the length of the prompt prefix that other requests share


def filter_top_k_top_p(
    logits: Tensor, seen_mask: Tensor, banned_mask: Tensor, sampling_params: SamplingParams
) -> tuple[Tensor, Tensor]:
    """Apply the repetition penalty, top-k, temperature and top-p.

    Returns the top-k indices in order of descending probability, and their weights, which are not renormalized.
    """
    if (penalty := sampling_params.repetition_penalty) != 1:
        penalized_logits = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(seen_mask, penalized_logits, logits)
    top_k = min(sampling_params.top_k, logits.shape[-1])
    top_logits, indices = logits.masked_fill(banned_mask, -torch.inf).topk(top_k)
    probs = (top_logits / sampling_params.temperature).softmax(-1)
    nucleus_mask = probs.cumsum(-1) - probs < sampling_params.top_p
    return indices, probs * nucleus_mask


def sample_index(indices: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
    """Select one of `indices` by inverse CDF sampling with `uniform` in [0, 1). The last dimension has size 1."""
    cumulative_weights = weights.cumsum(-1)
    rank = (cumulative_weights < uniform * cumulative_weights[..., -1:]).sum(-1, keepdim=True)
    return indices.gather(-1, rank)
