"""One network of a model, described so that loading, quantization and adapters work for any model family."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from timbrel.layers.basic import Network
from timbrel.loader.weight_mapper import WeightMapper


@dataclass(frozen=True, eq=False)
class Component:
    """A network with its checkpoint. `module` is on the meta device until its weights are loaded."""

    name: str  # shown to users; in lowercase, its subdirectory in an exported adapter
    directory: str  # of its checkpoint, relative to the model directory
    module: Network
    mapper: WeightMapper
    layer_count: int = 0
    is_adaptable: bool = False  # whether an adapter may change it
    is_trainable: bool = False  # whether training adapts it; these components identify the base model
    adapter_root: str = ""  # the module path prefix that is absent from adapters trained on the inner network alone
    quantization: Mapping[str, str] = field(default_factory=dict)  # requested type -> applied type; empty stays dense
