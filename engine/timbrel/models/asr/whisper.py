"""The Whisper networks. The encoder's features also condition audio tokenizers; the decoder transcribes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timbrel.layers.attention import bidirectional_attention, causal_attention
from timbrel.layers.basic import Conv1d, Embedding, LayerNorm, Linear, Network

LAYER_NORM_EPS = 1e-5

type KeyValuePair = tuple[Tensor, Tensor]  # each [batch, num_heads, length, head_dim]


@dataclass(frozen=True)
class WhisperConfig:
    """The sizes in a Whisper config.json, under the keys of transformers."""

    d_model: int
    num_mel_bins: int
    max_source_positions: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    vocab_size: int
    max_target_positions: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int


@dataclass
class EncoderDecoderCache:
    """The decoder's keys and values for each layer: of the encoded audio, and of the `length` tokens so far."""

    cross_attention: list[KeyValuePair]
    self_attention: dict[int, KeyValuePair] = field(default_factory=dict)
    length: int = 0


class Attention(nn.Module):
    """Multi-head attention. Keys and values are projected in a separate step, so that callers can cache them."""

    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.q_proj = Linear(hidden_size, hidden_size)
        self.k_proj = Linear(hidden_size, hidden_size, bias=False)
        self.v_proj = Linear(hidden_size, hidden_size)
        self.out_proj = Linear(hidden_size, hidden_size)

    def project_kv(self, hidden_states: Tensor) -> KeyValuePair:
        return self._split_heads(self.k_proj(hidden_states)), self._split_heads(self.v_proj(hidden_states))

    def forward(self, hidden_states: Tensor, key_values: KeyValuePair, causal: bool = False) -> Tensor:
        attention_function = causal_attention if causal else bidirectional_attention
        queries = self._split_heads(self.q_proj(hidden_states))
        keys, values = key_values
        attn_output = attention_function(queries, keys, values)
        output: Tensor = self.out_proj(attn_output.transpose(1, 2).flatten(2))
        return output

    def compute_scores(self, hidden_states: Tensor, keys: Tensor) -> Tensor:
        """Return the attention scores before the softmax, [batch, num_heads, queries, keys]."""
        return self._split_heads(self.q_proj(hidden_states)) @ keys.mT * float(keys.shape[-1] ** -0.5)

    def _split_heads(self, states: Tensor) -> Tensor:
        return torch.unflatten(states, -1, (self.num_heads, -1)).transpose(1, 2).contiguous()


class EncoderLayer(nn.Module):
    """A pre-norm transformer layer with bidirectional self-attention."""

    def __init__(self, hidden_size: int, num_heads: int, intermediate_size: int) -> None:
        super().__init__()
        self.self_attn = Attention(hidden_size, num_heads)
        self.self_attn_layer_norm = LayerNorm(hidden_size, LAYER_NORM_EPS)
        self.fc1 = Linear(hidden_size, intermediate_size)
        self.fc2 = Linear(intermediate_size, hidden_size)
        self.final_layer_norm = LayerNorm(hidden_size, LAYER_NORM_EPS)

    def forward(self, hidden_states: Tensor) -> Tensor:
        normed = self.self_attn_layer_norm(hidden_states)
        return self.feed_forward(hidden_states + self.self_attn(normed, self.self_attn.project_kv(normed)))

    def feed_forward(self, hidden_states: Tensor) -> Tensor:
        """Apply the MLP sublayer, including its norm and residual connection."""
        output: Tensor = hidden_states + self.fc2(F.gelu(self.fc1(self.final_layer_norm(hidden_states))))
        return output


class DecoderLayer(EncoderLayer):
    """The modules of a decoder layer, which adds cross-attention. `WhisperDecoder` runs them with its cache."""

    def __init__(self, hidden_size: int, num_heads: int, intermediate_size: int) -> None:
        super().__init__(hidden_size, num_heads, intermediate_size)
        self.encoder_attn = Attention(hidden_size, num_heads)
        self.encoder_attn_layer_norm = LayerNorm(hidden_size, LAYER_NORM_EPS)


class WhisperEncoder(Network):
    """The audio encoder, for one 30-second window."""

    checkpoint_prefix = "model.encoder."
    unused_prefixes = ("model.decoder.", "proj_out.")

    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.config = config
        self.conv1 = Conv1d(config.num_mel_bins, config.d_model, kernel_size=3)
        self.conv2 = Conv1d(config.d_model, config.d_model, kernel_size=3, stride=2)
        self.embed_positions = Embedding(config.max_source_positions, config.d_model, uses_model_dtype=False)
        self.layers = nn.ModuleList(
            EncoderLayer(config.d_model, config.encoder_attention_heads, config.encoder_ffn_dim)
            for _ in range(config.encoder_layers)
        )
        self.layer_norm = LayerNorm(config.d_model, LAYER_NORM_EPS)

    def forward(self, log_mel: Tensor, check_cancelled: Callable[[], None] = lambda: None) -> Tensor:
        """Encode `log_mel` [num_mel_bins, 3000] to [1500, d_model]. `check_cancelled` is called before each layer."""
        hidden_states = F.gelu(self.conv1(log_mel.T[None].contiguous()))
        hidden_states = F.gelu(self.conv2(hidden_states)) + self.embed_positions.weight
        for layer in self.layers:
            check_cancelled()
            hidden_states = layer(hidden_states)
        output: Tensor = self.layer_norm(hidden_states[0])
        return output


class WhisperDecoder(Network):
    """The text decoder, for one sequence. Its output projection is tied to its token embedding."""

    checkpoint_prefix = "model.decoder."
    unused_prefixes = ("model.encoder.", "proj_out.")

    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Embedding(config.vocab_size, config.d_model)
        self.embed_positions = Embedding(config.max_target_positions, config.d_model, uses_model_dtype=False)
        self.blocks = [
            DecoderLayer(config.d_model, config.decoder_attention_heads, config.decoder_ffn_dim)
            for _ in range(config.decoder_layers)
        ]
        self.layers = nn.ModuleList(self.blocks)
        self.layer_norm = LayerNorm(config.d_model, LAYER_NORM_EPS)

    def create_cache(self, encoder_output: Tensor) -> EncoderDecoderCache:
        """Create the cache for decoding `encoder_output` [frames, d_model]."""
        return EncoderDecoderCache([block.encoder_attn.project_kv(encoder_output[None]) for block in self.blocks])

    def forward(self, token_ids: list[int], cache: EncoderDecoderCache) -> Tensor:
        """Append `token_ids` to `cache`, and return the logits of the next token."""
        return self.compute_logits(self.compute_hidden_states(token_ids, cache)[-1])

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        embedding_weight = self.embed_tokens.weight
        return F.linear(self.layer_norm(hidden_states).to(embedding_weight.dtype), embedding_weight).float()

    def compute_hidden_states(
        self,
        token_ids: list[int],
        cache: EncoderDecoderCache,
        on_attention_scores: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Append `token_ids` to `cache`, and return their hidden states, [tokens, d_model].

        `on_attention_scores` receives each layer's cross-attention scores, [num_heads, tokens, frames].
        """
        past_length = cache.length
        position_embeddings = self.embed_positions.weight[past_length : past_length + len(token_ids)]
        hidden_states = self.embed_tokens.weight[token_ids][None] + position_embeddings
        for index, block in enumerate(self.blocks):
            normed = block.self_attn_layer_norm(hidden_states)
            keys, values = block.self_attn.project_kv(normed)
            if past_length:
                past_keys, past_values = cache.self_attention[index]
                keys = torch.cat([past_keys, keys], dim=2)
                values = torch.cat([past_values, values], dim=2)
            cache.self_attention[index] = (keys, values)
            hidden_states = hidden_states + block.self_attn(normed, (keys, values), causal=True)

            normed = block.encoder_attn_layer_norm(hidden_states)
            audio_key_values = cache.cross_attention[index]
            if on_attention_scores is not None:
                audio_keys, _ = audio_key_values
                on_attention_scores(block.encoder_attn.compute_scores(normed, audio_keys)[0])
            hidden_states = block.feed_forward(hidden_states + block.encoder_attn(normed, audio_key_values))
        cache.length += len(token_ids)
        return hidden_states[0]
