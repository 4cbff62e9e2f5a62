"""A guided attention loss for the AR model, which otherwise jumps between similar-sounding parts of a text."""

import torch
from torch import Tensor, nn

from timbrel.layers.qwen2 import Qwen2

GUIDED_LAYER_INDEX = -2  # the layer that learns to attend to the text even without guidance
WINDOW_CHARS_BEFORE = 3
WINDOW_CHARS_AFTER = 4
NO_POSITION = -1
MASKED_SCORE = -1e4


class GuidedAttentionLoss:
    """Captures one layer's queries and keys in each forward pass, and scores where they attend."""

    def __init__(self, network: Qwen2) -> None:
        self._attention = network.blocks[GUIDED_LAYER_INDEX].self_attn
        self._attention.qkv.register_forward_hook(self._capture_qkv)

    def _capture_qkv(self, _module: nn.Module, _inputs: object, qkv: Tensor) -> None:
        self._qkv = qkv  # the block then applies RoPE to it in place

    def compute_loss(self, target_positions: Tensor, text_mask: Tensor) -> Tensor:
        """Return the negative log of the fraction of attention to the text that falls near the target character.

        `target_positions` [batch, tokens] is the position of the next token's character, or `NO_POSITION` to ignore
        the token. `text_mask` [batch, prefix] selects the keys up to the end of the text.
        """
        batch_size, token_count = target_positions.shape
        prefix_length = text_mask.shape[1]
        head_dim = self._attention.head_dim
        queries, keys, _ = self._attention.split_qkv(self._qkv.view(batch_size, token_count, -1, head_dim))
        grouped_queries = torch.unflatten(queries, 1, (keys.shape[1], -1)) * head_dim**-0.5
        scores = (grouped_queries @ keys[:, :, None, :prefix_length].mT).flatten(1, 2).float()

        offsets = torch.arange(prefix_length, device=target_positions.device) - target_positions[:, None, :, None]
        window_mask = (offsets >= -WINDOW_CHARS_BEFORE) & (offsets <= WINDOW_CHARS_AFTER)
        window_log_mass = scores.where(window_mask, MASKED_SCORE).logsumexp(3)
        text_log_mass = scores.where(text_mask[:, None, None], MASKED_SCORE).logsumexp(3)
        has_target = target_positions != NO_POSITION
        loss: Tensor = ((text_log_mass - window_log_mass).mean(1) * has_target).sum() / has_target.sum()
        return loss
