"""Loading a network's weights onto a device: dense, quantized, or offloaded to host memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from timbrel.layers.basic import Linear, MetaInitModule, Network, OffloadedLinear
from timbrel.layers.quantized_linear import QuantizedLinear
from timbrel.layers.quantized_tensor import QuantizedTensor, quantize_int16
from timbrel.loader.quantization.rtn import quantize, should_quantize
from timbrel.loader.weight_mapper import WeightMapper, get_linear_paths, get_named_weights

KERNEL_GROUP_ALIGNMENT = 8  # the quantized kernels need a group size that is a multiple of this


@dataclass(frozen=True)
class LoadConfig:
    """Where and how one network's weights are stored."""

    device: torch.device
    dtype: torch.dtype
    quantization: str | None = None  # the type that dense linear layers are quantized to
    offloaded: bool = False  # whether dense linear weights stay in host memory


@torch.no_grad()
def load_weights[NetworkType: Network](
    network: NetworkType, mapper: WeightMapper, config: LoadConfig, check_cancelled: Callable[[], None]
) -> NetworkType:
    """Materialize a network that is on the meta device, in place, and return it.

    `mapper` must have no mismatches. `check_cancelled` is called before each tensor, and may raise.
    """
    _replace_linear_layers(network, mapper, config, check_cancelled)
    for module in network.modules():
        _allocate_parameters(module, config)
    weights = {name: weight for name, weight in get_named_weights(network).items() if not weight.is_meta}
    for name, tensor in mapper.iter_dense_tensors(list(weights)):
        check_cancelled()
        # A non-blocking copy also makes the GPU do the dtype conversion.
        weights[name].copy_(tensor, non_blocking=config.device.type == "cuda")
    return network


def _replace_linear_layers(
    network: Network, mapper: WeightMapper, config: LoadConfig, check_cancelled: Callable[[], None]
) -> None:
    """Substitute the quantized layers, with their weights loaded, and the offloaded layers."""
    module_paths = {module: path for path, module in network.named_modules()}
    for layer, shard_paths in get_linear_paths(network).items():
        check_cancelled()
        weight_names = [f"{path}.weight" for path in shard_paths]
        if shard_weights := _load_quantized_shards(layer, weight_names, mapper, config):
            network.set_submodule(module_paths[layer], QuantizedLinear(layer, shard_weights, config.dtype))
        elif config.offloaded:
            out_features, in_features = layer.weight.shape
            offloaded_layer = OffloadedLinear(in_features, out_features, bias=layer.bias is not None)
            network.set_submodule(module_paths[layer], offloaded_layer)


def _allocate_parameters(module: nn.Module, config: LoadConfig) -> None:
    """Replace the module's own meta parameters with uninitialized ones."""
    uses_model_dtype = isinstance(module, MetaInitModule) and module.uses_model_dtype
    dtype = config.dtype if uses_model_dtype else torch.float32
    for name, meta_parameter in list(module.named_parameters(recurse=False)):
        if name == "weight" and isinstance(module, QuantizedLinear):
            continue
        if name == "weight" and isinstance(module, OffloadedLinear):
            storage = torch.empty(meta_parameter.shape, dtype=dtype, pin_memory=config.device.type == "cuda")
        else:
            storage = torch.empty(meta_parameter.shape, dtype=dtype, device=config.device)
        module.register_parameter(name, nn.Parameter(storage, requires_grad=False))


def _load_quantized_shards(
    layer: Linear, weight_names: list[str], mapper: WeightMapper, config: LoadConfig
) -> list[QuantizedTensor]:
    """Return the layer's quantized weights, or [] if it is to be dense.

    A layer that must stay in float32, or that no kernel supports, is dense even if the checkpoint quantizes it.
    """
    if not layer.uses_model_dtype or config.device.type == "mps":
        return []
    first_name = weight_names[0]
    quant_type = config.quantization if should_quantize(first_name, mapper.shapes[first_name]) else None
    if not quant_type and not any(map(mapper.is_quantized, weight_names)):
        return []

    def load_shard(weight: Tensor | QuantizedTensor) -> QuantizedTensor:
        if isinstance(weight, QuantizedTensor):
            return weight.to(config.device)
        if quant_type:
            return quantize(weight.to(config.device), quant_type)
        return quantize_int16(weight).to(config.device)  # a dense shard that is fused with quantized ones

    shards = {name: load_shard(weight) for name, weight in mapper.iter_tensors(weight_names)}
    if any(shard.group_size % KERNEL_GROUP_ALIGNMENT for shard in shards.values()):
        return []
    return [shards[name] for name in weight_names]
