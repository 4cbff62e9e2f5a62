"""The tensors of a model that an adapter may change."""

import hashlib
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from timbrel.adapters.deltas import Delta
from timbrel.adapters.stack import Adapter
from timbrel.layers.basic import Embedding
from timbrel.layers.quantized_linear import QuantizedLinear
from timbrel.layers.qwen2 import Qwen2
from timbrel.library.adapter_metadata import AdapterCard
from timbrel.loader.component import Component
from timbrel.loader.weight_mapper import get_linear_paths, get_named_weights
from timbrel.types.capabilities import ModelCapabilities

EMBEDDING_PATH = "model.embed_tokens"
LM_HEAD_PATH = "lm_head"
FINGERPRINT_HEX_DIGITS = 16


class AdaptableModel(Protocol):
    """The model interface that adapters are validated against and merged into."""

    path: Path
    device: torch.device
    capabilities: ModelCapabilities

    @property
    def components(self) -> Mapping[str, Component]:
        """Every network of the model, by name."""

    @property
    def language_model(self) -> Qwen2:
        """The autoregressive component, whose head may be tied to its embedding."""


class TargetModules:
    """The adaptable tensors of a model, by path: a tensor's checkpoint name without ".weight".

    `active_weights` holds a 2-D view of each tensor. For a quantized layer that is a meta tensor, with only a shape.
    """

    def __init__(self, model: AdaptableModel) -> None:
        self.model = model
        self.device = model.device
        self.components = [component for component in model.components.values() if component.is_adaptable]
        self.checkpoint_locations: dict[str, tuple[Component, str]] = {}  # the component, and the checkpoint name
        self.shapes: dict[str, torch.Size] = {}
        self.active_weights: dict[str, Tensor] = {}
        self.quantized_layers: dict[QuantizedLinear, list[str]] = {}  # with the path of each shard
        self.embedding_paths: set[str] = set()
        for component in self.components:
            self._register_component(component)
        if LM_HEAD_PATH not in self.checkpoint_locations:  # it is tied to the embedding
            self.checkpoint_locations[LM_HEAD_PATH] = self.checkpoint_locations[EMBEDDING_PATH]
            self.shapes[LM_HEAD_PATH] = self.shapes[EMBEDDING_PATH]
            self.active_weights[LM_HEAD_PATH] = self.active_weights[EMBEDDING_PATH]
        self.fingerprint = self._compute_fingerprint()

    @cached_property
    def signature(self) -> int:
        """A hash that is equal for any two instances that can share loaded adapters."""
        return hash((self.fingerprint, self.device, *self.shapes.items()))

    def create_adapter(
        self, name: str, deltas: Mapping[str, Delta], notes: tuple[str, ...] = (), card: AdapterCard | None = None
    ) -> Adapter:
        """Create an adapter from `deltas`, whose paths and shapes must match this model."""
        changed_components = {self.get_component(path) for path in deltas}
        component_names = tuple(component.name for component in self.components if component in changed_components)
        return Adapter(name, deltas, self.signature, notes, card, component_names=component_names)

    def get_component(self, path: str) -> Component:
        component, _ = self.checkpoint_locations[path]
        return component

    def read_base_weight(self, path: str) -> Tensor:
        """Read a weight from the checkpoint as a float32 matrix, without adapters or rounding to the model's dtype."""
        component, name = self.checkpoint_locations[path]
        [(_, tensor)] = component.mapper.iter_dense_tensors([name])
        return tensor.to(self.device, torch.float32, copy=True).reshape(len(tensor), -1)

    def get_float32_weight(self, path: str) -> Tensor:
        """Return the loaded weight as a float32 matrix, including any stack that is merged into it."""
        weight = self.active_weights[path]
        if not weight.is_meta:
            return weight.float()
        for layer, shard_paths in self.quantized_layers.items():
            if path in shard_paths:
                return layer.shard_weights[shard_paths.index(path)].dequantize()
        raise KeyError(path)

    def untie_lm_head_if_targeted(self, paths: Collection[str]) -> None:
        """Give the LM head a tensor of its own if `paths` includes the head or the embedding."""
        if EMBEDDING_PATH in paths or LM_HEAD_PATH in paths:
            self.active_weights[LM_HEAD_PATH] = self.model.language_model.untie_lm_head()

    def _register_component(self, component: Component) -> None:
        network = component.module
        for name, module in network.named_modules():
            if isinstance(module, Embedding) and name != LM_HEAD_PATH:
                self.embedding_paths.add(network.checkpoint_prefix + name)
        for layer, shard_paths in get_linear_paths(network).items():
            if isinstance(layer, QuantizedLinear):
                self.quantized_layers[layer] = shard_paths
        for name, weight in get_named_weights(network).items():
            path = name.removesuffix(".weight")
            self.checkpoint_locations[path] = (component, name)
            self.shapes[path] = weight.shape
            self.active_weights[path] = weight.view(len(weight), -1)

    def _compute_fingerprint(self) -> str:
        """Hash the norm weights and biases, which any full training changes but quantization and LoRA baking do not."""
        hasher = hashlib.sha256()
        for component in self.components:
            if not component.is_trainable:
                continue
            vector_names = [
                name
                for path, (owner, name) in self.checkpoint_locations.items()
                if owner is component and len(self.shapes[path]) == 1
            ]
            vectors = dict(component.mapper.iter_dense_tensors(vector_names))
            for name in sorted(vectors):
                hasher.update(vectors[name].bfloat16().view(torch.int16).numpy().tobytes())
        return hasher.hexdigest()[:FINGERPRINT_HEX_DIGITS]


def get_module_path(path: str) -> str:
    """Return the path of the module that owns the tensor at `path`."""
    return path.removesuffix(".bias").removesuffix(".gamma")
