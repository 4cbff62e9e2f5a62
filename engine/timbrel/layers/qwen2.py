"""The Qwen2 causal language model, which generates audio tokens from a prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timbrel.layers.attention import causal_attention, compute_rope, merge_heads
from timbrel.layers.basic import Embedding, MetaInitModule, Network, create_meta_parameter
from timbrel.layers.transformer import (
    REFERENCE_OPS,
    AttentionFunction,
    BlockOps,
    GatedMlp,
    SelfAttention,
    TransformerBlock,
    rms_norm,
)


@dataclass(frozen=True)
class Qwen2Config:
    """The field names are keys of the checkpoint's config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    rope_theta: float
    rms_norm_eps: float

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


class RMSNorm(MetaInitModule):
    """Holds a norm's weight. `BlockOps` applies it, usually fused with the next matmul."""

    uses_model_dtype = True

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = create_meta_parameter(hidden_size)


class Qwen2(Network):
    """Qwen2 without a KV cache of its own: the caller supplies each layer's attention function."""

    checkpoint_prefix = "model."
    unused_prefixes = ("lm_head.",)  # with tied word embeddings

    def __init__(self, config: Qwen2Config, tie_word_embeddings: bool = True) -> None:
        super().__init__()
        self.config = config
        hidden_size = config.hidden_size
        self.embed_tokens = Embedding(config.vocab_size, hidden_size)
        self.blocks = [
            TransformerBlock(
                SelfAttention(hidden_size, config.num_attention_heads, config.num_key_value_heads, bias=True),
                GatedMlp(hidden_size, config.intermediate_size),
                (RMSNorm(hidden_size), RMSNorm(hidden_size)),
                config.rms_norm_eps,
            )
            for _ in range(config.num_hidden_layers)
        ]
        self.layers = nn.ModuleList(self.blocks)  # registers them; `blocks` keeps their type
        self.norm = RMSNorm(hidden_size)
        self.lm_head = None if tie_word_embeddings else Embedding(config.vocab_size, hidden_size)
        self._untied_lm_head: Tensor | None
        self.register_buffer("_untied_lm_head", None, persistent=False)

    @property
    def lm_head_weight(self) -> Tensor:
        if self._untied_lm_head is not None:
            return self._untied_lm_head
        return (self.lm_head or self.embed_tokens).weight

    def untie_lm_head(self) -> Tensor:
        """Give a tied LM head its own copy of the embedding matrix, and return the LM head's weight."""
        if self.lm_head_weight is self.embed_tokens.weight:
            self._untied_lm_head = self.embed_tokens.weight.clone()
        return self.lm_head_weight

    def compute_cos_sin(self, length: int) -> Tensor:
        """Return the RoPE table of the first `length` positions, [length, 2, head_dim]."""
        embeddings = self.embed_tokens.weight
        positions = torch.arange(length, device=embeddings.device)
        return compute_rope(positions, self.config.head_dim, self.config.rope_theta, embeddings.dtype)

    def forward(
        self,
        input_ids: Tensor,
        cos_sin: Tensor,
        attention_functions: Sequence[AttentionFunction],
        on_layer_input: Callable[[int, Tensor], None] | None = None,
        ops: BlockOps = REFERENCE_OPS,
    ) -> Tensor:
        """Map `input_ids`, [batch, time], to the last block's output, before the final norm.

        `attention_functions` has one entry per layer. `on_layer_input` receives each layer's index and input.
        """
        x: Tensor = self.embed_tokens(input_ids)
        for index, (block, attend) in enumerate(zip(self.blocks, attention_functions, strict=True)):
            if on_layer_input is not None:
                on_layer_input(index, x)
            x = block(x, block.input_layernorm.weight, block.post_attention_layernorm.weight, cos_sin, attend, ops)
        return x

    def compute_logits(self, hidden_states: Tensor, lm_head_weight: Tensor) -> Tensor:
        """Apply the final norm and return float32 logits. `lm_head_weight` may be a subset of the LM head's rows."""
        return F.linear(rms_norm(hidden_states, self.norm.weight, self.config.rms_norm_eps), lm_head_weight).float()

    def split_qkv(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return self.blocks[0].self_attn.split_qkv(qkv)

    def compute_hidden_states(self, input_ids: Tensor) -> Tensor:
        """Return the last block's output at every position, without a KV cache."""

        def attend(qkv: Tensor) -> Tensor:
            query, key, value = self.split_qkv(qkv)
            return merge_heads(causal_attention(query, key, value))

        hidden_states: Tensor = self(input_ids, self.compute_cos_sin(input_ids.shape[1]), [attend] * len(self.blocks))
        return hidden_states

    def compute_sequence_logits(self, input_ids: Tensor) -> Tensor:
        """Return the logits of the whole vocabulary at every position, without a KV cache."""
        return self.compute_logits(self.compute_hidden_states(input_ids), self.lm_head_weight)
