"""A trainable LoRA view of a network. It shares the model's weights and never writes to them."""

import copy
import re

import torch
from torch import Tensor, nn

from timbrel.adapters.deltas import LoraDelta
from timbrel.layers.basic import Linear, Network
from timbrel.layers.quantized_linear import find_quantized_layers
from timbrel.loader.weight_mapper import get_linear_paths

LORA_SCALE = 2.0  # alpha / rank


class LoraLinear(Linear):
    """A frozen linear layer plus LoRA. Each shard of a fused layer has its own factors, as in PEFT.

    The shards share two matmuls: their `lora_a` are stacked, and their `lora_b` form a block-diagonal matrix.
    """

    def __init__(self, base: Linear, paths: list[str], rank: int, generator: torch.Generator) -> None:
        nn.Module.__init__(self)
        self.weight = base.weight
        self.base = base
        self.paths = paths
        self.strength = 1.0
        out_features, in_features = base.weight.shape
        self._shard_row_counts = list(base.shard_sizes.values()) or [out_features]
        initial_lora_a = (2 * torch.rand(len(paths) * rank, in_features, generator=generator) - 1) / in_features**0.5
        self.lora_a = nn.Parameter(initial_lora_a.to(base.device))
        self.lora_b = nn.Parameter(torch.zeros(out_features, rank, device=base.device))
        shard_one_hot = torch.eye(len(paths)).repeat_interleave(torch.tensor(self._shard_row_counts), dim=0)
        self._scaled_shard_mask = LORA_SCALE * shard_one_hot[:, :, None].to(base.device)  # [out_features, shards, 1]

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.weight.dtype
        inputs = x.flatten(0, -2).to(dtype)
        block_diagonal_b = (self._scaled_shard_mask * self.lora_b[:, None]).flatten(1)
        outputs: Tensor = self.base(inputs)
        lora_hidden = inputs @ self.lora_a.to(dtype).T
        outputs.addmm_(lora_hidden, block_diagonal_b.to(dtype).T, alpha=self.strength)
        return outputs.view(*x.shape[:-1], -1)

    def build_deltas(self, lora_a: Tensor, lora_b: Tensor) -> dict[str, LoraDelta]:
        """Return one delta for each shard, from these values of the layer's two parameters."""
        shards_a = lora_a.chunk(len(self.paths))
        shards_b = lora_b.split_with_sizes(self._shard_row_counts)
        return {
            path: LoraDelta(shard_a.clone(), shard_b.clone(), LORA_SCALE)
            for path, shard_a, shard_b in zip(self.paths, shards_a, shards_b, strict=True)
        }


class LoraModel[Module: Network]:
    """Adds LoRA to each linear layer whose path matches `target_pattern`. A fused layer has its first shard's path."""

    def __init__(self, base: Module, target_pattern: str, rank: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self._layers = [
            LoraLinear(layer, paths, rank, generator)
            for layer, paths in get_linear_paths(base).items()
            if re.search(target_pattern, paths[0])
        ]
        self.factors: list[Tensor] = [factor for layer in self._layers for factor in (layer.lora_a, layer.lora_b)]
        # deepcopy's memo shares the weights with `base`, and substitutes the LoRA layers for their targets.
        shared_objects = [*base.parameters(), *base.buffers(), *find_quantized_layers(base)]
        memo: dict[int, object] = {id(shared): shared for shared in shared_objects}
        memo |= {id(layer.base): layer for layer in self._layers}
        self._module = copy.deepcopy(base, memo)

    def get_scaled_module(self, strength: float) -> Module:
        """Set the adapter strength and return the adapted network."""
        for layer in self._layers:
            layer.strength = strength
        return self._module

    def build_deltas(self, factors: list[Tensor]) -> dict[str, LoraDelta]:
        """Return the deltas by path, from values laid out as `self.factors`."""
        deltas = {}
        for layer, lora_a, lora_b in zip(self._layers, factors[::2], factors[1::2], strict=True):
            deltas.update(layer.build_deltas(lora_a, lora_b))
        return deltas
