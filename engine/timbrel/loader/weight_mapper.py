"""Mapping a checkpoint's tensors, in any storage format, to a network's parameters."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from timbrel.errors import Refused
from timbrel.layers.basic import Linear, Network, create_meta_parameter
from timbrel.layers.quantized_tensor import QuantizedTensor, to_dense
from timbrel.loader.checkpoint import DENSE_DTYPES
from timbrel.loader.quantization.formats import SCALED_8BIT_DTYPES, QuantFormat, detect_format
from timbrel.loader.quantization.ggml import BLOCK_TYPES
from timbrel.loader.quantization.stored_layer import StoredLayer
from timbrel.loader.sharded_checkpoint import ShardedCheckpoint

# Scales for 8-bit activations and KV caches, which Timbrel keeps in higher precision, and recomputed RoPE tables.
IGNORED_TENSOR_PATTERN = re.compile(
    r"\.(?:input|output|[qkv]|kv)_(?:scale|zero_point)$|\.[kv]_bias$|\.rotary_emb\.inv_freq$"
)
UNSUPPORTED_METHODS_BY_SUFFIX = {
    "pre_quant_scale": "ModelOpt's AWQ, SmoothQuant or SVDQuant",
    "SCB": "bitsandbytes in 8 bits",
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "codebooks": "AQLM",
}


def get_named_weights(network: Network) -> dict[str, Tensor]:
    """Return each parameter, or each shard of a fused one, by its checkpoint name.

    The tensors share storage with the parameters. The weight of a quantized layer is a meta tensor.
    """
    return {name: weight for name, weight, _ in _iter_weights(network)}


def get_linear_weights(network: Network) -> dict[str, Tensor]:
    """Return the weights of the linear layers, by their module paths in the checkpoint."""
    return {path: weight for path, weight, _ in _iter_linear_weights(network)}


def get_linear_paths(network: Network) -> dict[Linear, list[str]]:
    """Return each linear layer with the checkpoint module paths of its shards."""
    paths_by_layer: dict[Linear, list[str]] = {}
    for path, _, layer in _iter_linear_weights(network):
        paths_by_layer.setdefault(layer, []).append(path)
    return paths_by_layer


def raise_on_mismatch(model_path: object, mismatches: list[str]) -> None:
    """Raise one `Refused` that lists all `mismatches`, if there are any."""
    if mismatches:
        raise Refused("\n  ".join([f"The model in {model_path} cannot be loaded.", *mismatches]))


class WeightMapper:
    """Records how `checkpoint` stores each tensor of `network`, and reads the tensors in the network's layout.

    A linear layer that has a nonzero bias in the checkpoint is given a bias parameter.
    """

    def __init__(self, network: Network, checkpoint: ShardedCheckpoint) -> None:
        self.checkpoint = checkpoint
        self._unused_prefixes = network.unused_prefixes
        self._optional_names: set[str] = set()
        for layer, shard_paths in get_linear_paths(network).items():
            if layer.bias is None:
                bias_names = [f"{path}.bias" for path in shard_paths]
                self._optional_names.update(bias_names)
                if any(map(self._has_nonzero_bias, bias_names)):
                    layer.bias = create_meta_parameter(len(layer.weight))

        self.shapes = {name: tuple(weight.shape) for name, weight in get_named_weights(network).items()}
        self._quantized_layers: dict[str, tuple[QuantFormat, StoredLayer]] = {}
        for name, shape in self.shapes.items():
            if len(shape) == 2:
                stored_layer = StoredLayer(checkpoint, name.removesuffix(".weight"), shape)
                if quant_format := detect_format(stored_layer):
                    self._quantized_layers[name] = (quant_format, stored_layer)
        self._is_transposed = self._detect_transposition([f"{path}.weight" for path in get_linear_weights(network)])

    @property
    def has_rescaled_channels(self) -> bool:
        """Whether AWQ or SmoothQuant rescaled the weights, so that adapters for the original no longer apply."""
        if self.checkpoint.quantization_config.rescales_channels:
            return True
        return any(quant_format.rescales_channels for quant_format, _ in self._quantized_layers.values())

    def is_quantized(self, name: str) -> bool:
        return name in self._quantized_layers or self.checkpoint.dtypes.get(name) in BLOCK_TYPES

    def has_original_layout(self, name: str) -> bool:
        """Return whether the checkpoint stores the tensor dense and not transposed."""
        return name in self.checkpoint.shapes and not (self.is_quantized(name) or self._is_transposed.get(name))

    def get_stored_bytes(self, name: str) -> int:
        """Return the tensor's size in the checkpoint, including any quantization parameters."""
        return sum(self.checkpoint.byte_sizes.get(stored_name, 0) for stored_name in self._get_stored_names(name))

    def find_mismatches(self) -> list[str]:
        """Return one message that lists every missing, unexpected or invalid tensor, or [] if there is none."""
        unexpected_names = self._find_unexpected_names()
        for name in unexpected_names:
            if method := UNSUPPORTED_METHODS_BY_SUFFIX.get(name.rpartition(".")[2]):
                return [f"{self.checkpoint.path}: {name} belongs to {method}, which is not supported."]
        errors = []
        for name in self.shapes:
            if reason := self._describe_mismatch(name):
                errors.append(f"{name} {reason}")
        errors += [f"{name} is unexpected" for name in unexpected_names]
        return ["\n    ".join([f"{self.checkpoint.path}:", *errors])] if errors else []

    def iter_tensors(self, names: list[str]) -> Iterator[tuple[str, Tensor | QuantizedTensor]]:
        """Yield `(name, tensor)` in any order. Tensors may be memory-mapped. A missing optional bias is zero."""
        direct_names = [name for name in names if name in self.checkpoint.shapes and name not in self._quantized_layers]
        for name, tensor in self.checkpoint.iter_tensors(direct_names):
            yield name, tensor.T if isinstance(tensor, Tensor) and self._is_transposed.get(name) else tensor
        for name in set(names).difference(direct_names):
            if name in self._quantized_layers:
                quant_format, stored_layer = self._quantized_layers[name]
                yield name, quant_format.read(stored_layer)
            else:
                yield name, torch.zeros(self.shapes[name])

    def iter_dense_tensors(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the pairs of `iter_tensors`, with quantized tensors dequantized."""
        return ((name, to_dense(tensor)) for name, tensor in self.iter_tensors(names))

    def _get_stored_names(self, name: str) -> list[str]:
        """Return the checkpoint names that may make up the network's tensor `name`."""
        if name not in self._quantized_layers:
            return [name]
        quant_format, stored_layer = self._quantized_layers[name]
        return [stored_layer.path + suffix for suffix in quant_format.suffixes]

    def _has_nonzero_bias(self, name: str) -> bool:
        """Return whether the checkpoint needs the bias `name`. Some quantizers give every layer a bias of zeros."""
        if name not in self.checkpoint.shapes:
            return False
        if self.checkpoint.dtypes[name] not in DENSE_DTYPES:
            return True
        return bool(torch.as_tensor(self.checkpoint.read_tensor(name)).any())

    def _find_unexpected_names(self) -> list[str]:
        expected_names = set(self._optional_names)
        for name in self.shapes:
            expected_names.update(self._get_stored_names(name))
        return [
            name
            for name in self.checkpoint.shapes
            if not (
                name in expected_names or name.startswith(self._unused_prefixes) or IGNORED_TENSOR_PATTERN.search(name)
            )
        ]

    def _describe_mismatch(self, name: str) -> str | None:
        if name in self._quantized_layers:  # these are validated as they are read
            return None
        if name not in self.checkpoint.shapes:
            return None if name in self._optional_names else "is missing"
        dtype = self.checkpoint.dtypes[name]
        if dtype in SCALED_8BIT_DTYPES:
            return f"is stored as {dtype}, which is not supported without its scales"
        if dtype not in DENSE_DTYPES and dtype not in BLOCK_TYPES:
            return f"is stored as {dtype}, which is not supported"
        is_transposed = self._is_transposed.get(name, False)
        if is_transposed is None:
            return "is square, and the neighboring layers do not show whether it is transposed"
        stored_shape = self.checkpoint.shapes[name]
        expected_shape = self.shapes[name][::-1] if is_transposed else self.shapes[name]
        return None if stored_shape == expected_shape else f"has shape {list(stored_shape)}, not {list(expected_shape)}"

    def _detect_transposition(self, weight_names: list[str]) -> dict[str, bool | None]:
        """Return whether each dense weight is stored transposed, or None where that is ambiguous. Absent means False.

        A square weight follows the non-square weights of its parent module or, if there are none, of the network.
        """
        dense_names = [name for name in weight_names if name in self.checkpoint.shapes and not self.is_quantized(name)]
        square_names = [name for name in dense_names if self.shapes[name] == self.shapes[name][::-1]]
        non_square = {
            name: self.checkpoint.shapes[name] == self.shapes[name][::-1]
            for name in dense_names
            if name not in square_names
        }
        is_transposed: dict[str, bool | None] = dict(non_square)
        if not any(non_square.values()):
            return is_transposed
        for name in square_names:
            parent_prefix = name.rsplit(".", 2)[0] + "."
            sibling_flags = {flag for sibling, flag in non_square.items() if sibling.startswith(parent_prefix)}
            flags = sibling_flags or set(non_square.values())
            is_transposed[name] = flags.pop() if len(flags) == 1 else None
        return is_transposed


def _iter_weights(network: Network) -> Iterator[tuple[str, Tensor, nn.Module]]:
    """Yield `(checkpoint name, tensor, owning module)`, with fused linear layers split into their shards."""
    for module_path, module in network.named_modules():
        path = module_path if module_path == "lm_head" else network.checkpoint_prefix + module_path
        for parameter_name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, Linear) and module.shard_sizes:
                parent_path = path.rpartition(".")[0]
                shards = parameter.detach().split_with_sizes(list(module.shard_sizes.values()))
                for shard_name, shard in zip(module.shard_sizes, shards, strict=True):
                    yield f"{parent_path}.{shard_name}.{parameter_name}", shard, module
            else:
                yield f"{path}.{parameter_name}", parameter.detach(), module


def _iter_linear_weights(network: Network) -> Iterator[tuple[str, Tensor, Linear]]:
    """Yield `(checkpoint module path, weight, layer)` for each shard of each linear layer."""
    for name, weight, module in _iter_weights(network):
        if isinstance(module, Linear) and weight.ndim == 2:
            yield name.removesuffix(".weight"), weight, module
