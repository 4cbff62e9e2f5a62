"""The language model's KV cache, in a buffer whose address never changes, and attention over it."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from timbrel.errors import Refused
from timbrel.layers.qwen2 import Qwen2


@dataclass(frozen=True, eq=False)
class KVCacheSnapshot:
    """A copy of the cache entries of one sequence."""

    token_ids: tuple[int, ...]
    entries: Tensor  # [layers, tokens, 2 * num_kv_heads, head_dim]
    weights_id: str


class KVCache:
    """Holds one sequence of up to `capacity` tokens or, for a batch, `total_capacity` entries split into equal slots.

    `token_ids` and the single-sequence methods refer to slot 0. An entry is one token's key heads followed by its
    value heads. `weights_id` identifies the model and adapter stack that computed the entries.
    """

    def __init__(self, model: Qwen2, capacity: int, weights_id: str, total_capacity: int = 0) -> None:
        self._model = model
        self.capacity = capacity
        self.total_capacity = max(total_capacity, capacity)
        self.weights_id = weights_id
        self.token_ids: list[int] = []
        config = model.config
        shape = config.num_hidden_layers, self.total_capacity, 2 * config.num_key_value_heads, config.head_dim
        self._entries = model.embed_tokens.weight.new_zeros(shape)
        self.layers = self._entries.unbind()

    def __len__(self) -> int:
        return len(self.token_ids)

    def get_slot_length(self, slot_count: int) -> int:
        return min(self.capacity, self.total_capacity // slot_count)

    @torch.inference_mode()
    def truncate(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        if not 0 <= length <= len(self):
            raise Refused(f"`length` must be in [0, {len(self)}], the number of tokens in the KV cache, got {length}.")
        # The attention mask hides stale entries, but would not hide a NaN.
        self._entries[:, length : self.capacity].zero_()
        del self.token_ids[length:]

    def reset(self, weights_id: str) -> None:
        """Empty the cache for use with other weights."""
        self.truncate(0)
        self.weights_id = weights_id

    def save(self) -> KVCacheSnapshot:
        return KVCacheSnapshot(tuple(self.token_ids), self._entries[:, : len(self)].clone(), self.weights_id)

    def load(self, snapshot: KVCacheSnapshot) -> None:
        """Restore `snapshot`. Raises `Refused` if it was saved under other weights."""
        self.load_slots([snapshot], 1)

    @torch.inference_mode()
    def load_slots(self, snapshots: list[KVCacheSnapshot], slot_count: int) -> None:
        """Split the cache into `slot_count` empty slots, and restore `snapshots` into the first ones."""
        if any(snapshot.weights_id != self.weights_id for snapshot in snapshots):
            raise Refused("This KV cache snapshot was saved under another model or adapter stack.")
        slot_length = self.get_slot_length(slot_count)
        self._entries[:, : slot_count * slot_length].zero_()
        for slot, snapshot in enumerate(snapshots):
            start = slot * slot_length
            self._entries[:, start : start + len(snapshot.token_ids)] = snapshot.entries
        self.token_ids = list(snapshots[0].token_ids)

    def copy(self) -> "KVCache":
        """Return an independent single-sequence cache with the same contents."""
        duplicate = KVCache(self._model, self.capacity, self.weights_id)
        duplicate.load(self.save())
        return duplicate


@dataclass(eq=False)
class AttentionMetadata:
    """Locates the tokens of one forward pass in the KV cache. All layers share it, and so its cached properties."""

    start_positions: Tensor  # [slots]: the position of each slot's first new token
    query_length: int  # new tokens per slot
    slot_length: int
    key_length: int  # greater than the position of every new token
    is_key_length_exact: bool  # whether the last new token of every slot is at position `key_length - 1`

    @cached_property
    def positions(self) -> Tensor:
        """The position of each new token within its slot, [slots * query_length]."""
        if self.query_length == 1:
            return self.start_positions
        offsets = torch.arange(self.query_length, device=self.start_positions.device)
        return (self.start_positions[:, None] + offsets).flatten()

    def attend(self, qkv: Tensor, layer_cache: Tensor) -> Tensor:
        """Write the keys and values of `qkv` to `layer_cache`, and attend causally within each slot.

        `qkv` is [1, slots * query_length, heads, head_dim], and the result is [1, slots * query_length, hidden_size].
        """
        slot_count = len(self.start_positions)
        _, entry_head_count, head_dim = layer_cache.shape
        num_kv_heads = entry_head_count // 2
        queries, new_entries = qkv[0].split_with_sizes([qkv.shape[2] - entry_head_count, entry_head_count], dim=1)
        layer_cache.index_copy_(0, self._slot_mapping, new_entries)
        keys, values = self.get_keys_and_values(layer_cache)
        mask = self._causal_mask
        # Query heads that share a KV head are folded into the time dimension, so that no key is copied.
        if self.query_length == 1:
            queries = queries.view(slot_count, num_kv_heads, -1, head_dim)
            return F.scaled_dot_product_attention(queries, keys, values, mask).reshape(1, slot_count, -1)
        queries = queries.view(slot_count, self.query_length, num_kv_heads, -1, head_dim).permute(0, 2, 3, 1, 4)
        if mask is not None:
            mask = mask.repeat(1, 1, queries.shape[2], 1)
        attn_output = F.scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask)
        attn_output = attn_output.reshape(slot_count, -1, self.query_length, head_dim).transpose(1, 2)
        return attn_output.reshape(1, slot_count * self.query_length, -1)

    def get_keys_and_values(self, layer_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the keys and of the values, each [slots, num_kv_heads, key_length, head_dim]."""
        _, entry_head_count, head_dim = layer_cache.shape
        entry_size = entry_head_count * head_dim
        shape = self.start_positions.shape[0], entry_head_count // 2, self.key_length, head_dim
        strides = self.slot_length * entry_size, head_dim, entry_size, 1
        key_offset = layer_cache.storage_offset()
        value_offset = key_offset + entry_size // 2
        return layer_cache.as_strided(shape, strides, key_offset), layer_cache.as_strided(shape, strides, value_offset)

    @cached_property
    def _slot_mapping(self) -> Tensor:
        """The index of each new token's entry in a layer of the cache."""
        slot_count = len(self.start_positions)
        if slot_count == 1:
            return self.positions
        slot_offsets = torch.arange(slot_count, device=self.start_positions.device)[:, None] * self.slot_length
        return (slot_offsets + self.positions.view(slot_count, -1)).flatten()

    @cached_property
    def _causal_mask(self) -> Tensor | None:
        """The mask, [slots, 1, query_length, key_length], or None if every key is visible."""
        if self.is_key_length_exact and self.query_length == 1:
            return None
        key_positions = torch.arange(self.key_length, device=self.start_positions.device)
        return key_positions <= self.positions.view(-1, 1, self.query_length, 1)
