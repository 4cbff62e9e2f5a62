"""A linear layer whose weights stay quantized, and which applies the adapter stack's deltas without merging them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timbrel.layers.basic import Linear
from timbrel.layers.quantized_tensor import QuantizedTensor, fake_quantize_nvfp4

RANK_ALIGNMENT = 16  # the total LoRA rank of each shard is padded to a multiple of this


@dataclass(frozen=True)
class ShardLoraWeights:
    """The adapter weights of one shard of a layer."""

    lora_b: QuantizedTensor | None = None
    rank_offset: int = 0  # the row of `UnmergedLoraWeights.lora_a` that pairs with column 0 of `lora_b`
    dense_delta: QuantizedTensor | None = None  # the sum of the deltas that are not low-rank


@dataclass(frozen=True)
class UnmergedLoraWeights:
    """The adapter weights of a whole layer."""

    lora_a: QuantizedTensor | None  # of all shards, concatenated along the rank dimension
    shards: tuple[ShardLoraWeights, ...]


class QuantizedMatmul:
    """The reference backend of `QuantizedLinear`, in plain torch. Subclasses override its methods with kernels."""

    def prepare_layer(self, layer: "QuantizedLinear") -> None:
        """Rebuild any per-layer state. Called when `layer` selects this backend or its adapter weights change."""

    def dequantize(self, weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
        return weight.dequantize().to(dtype)

    def matmul(self, layer: "QuantizedLinear", x: Tensor) -> Tensor:
        """Map [tokens, in_features] to [tokens, out_features], including the adapters but not the bias."""
        lora = layer.unmerged_lora
        lora_hidden = F.linear(x, self.dequantize(lora.lora_a, x.dtype)) if lora.lora_a else None
        outputs = []
        for weight, shard_lora in zip(layer.shard_weights, lora.shards, strict=True):
            output = F.linear(x, self.dequantize(weight, x.dtype))
            if shard_lora.dense_delta:
                output.addmm_(x, self.dequantize(shard_lora.dense_delta, x.dtype).T)
            if shard_lora.lora_b and lora_hidden is not None:
                shard_hidden = lora_hidden.narrow(1, shard_lora.rank_offset, shard_lora.lora_b.shape[1])
                output.addmm_(shard_hidden, self.dequantize(shard_lora.lora_b, x.dtype).T)
            outputs.append(output)
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


class QuantizedLinear(Linear):
    """A replacement for `dense_layer` with one quantized weight per shard, each in its own format.

    `weight` stays on the meta device and provides only a shape and a dtype.
    """

    is_dense = False

    def __init__(self, dense_layer: Linear, shard_weights: list[QuantizedTensor], dtype: torch.dtype) -> None:
        out_features, in_features = dense_layer.weight.shape
        super().__init__(in_features, dense_layer.shard_sizes or out_features, bias=dense_layer.bias is not None)
        self.weight = nn.Parameter(self.weight.to(dtype), requires_grad=False)
        self.shard_weights = shard_weights
        self.backend = QuantizedMatmul()
        self.unmerged_lora = UnmergedLoraWeights(None, (ShardLoraWeights(),) * len(shard_weights))
        self.quantizes_inputs = any(weight.input_scale for weight in shard_weights)
        self._dtype = dtype

    @property
    def device(self) -> torch.device:
        return self.shard_weights[0].codes.device

    def set_backend(self, backend: QuantizedMatmul) -> None:
        self.backend = backend
        backend.prepare_layer(self)

    def set_unmerged_lora(self, unmerged_lora: UnmergedLoraWeights) -> None:
        self.unmerged_lora = unmerged_lora
        self.backend.prepare_layer(self)

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != self._dtype:
            x = x.to(self._dtype)
        tokens = x.reshape(-1, x.shape[-1])
        output = self._matmul_quantized_inputs(tokens) if self.quantizes_inputs else self.backend.matmul(self, tokens)
        if (bias := self.bias) is not None:
            output.add_(bias)
        return output.view(*x.shape[:-1], -1)

    def _matmul_quantized_inputs(self, x: Tensor) -> Tensor:
        """Run the whole layer once per distinct `input_scale`, and take each shard's columns from the matching run.

        The shards share their input, so calibration nearly always gives them the same scale.
        """
        input_scales = [weight.input_scale for weight in self.shard_weights]
        shard_sizes = [weight.shape[0] for weight in self.shard_weights]
        outputs_by_scale = {}
        for scale in set(input_scales):
            output = self.backend.matmul(self, fake_quantize_nvfp4(x, scale) if scale else x)
            outputs_by_scale[scale] = output.split_with_sizes(shard_sizes, dim=1)
        return torch.cat([outputs_by_scale[scale][shard] for shard, scale in enumerate(input_scales)], dim=1)


def find_quantized_layers(*networks: nn.Module) -> list[QuantizedLinear]:
    return [module for network in networks for module in network.modules() if isinstance(module, QuantizedLinear)]
