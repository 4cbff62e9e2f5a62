"""LoRA adapters with seeded random matrices, in PEFT's format."""

import json

import torch
from safetensors.torch import save_file

from timbrel.loader.weight_mapper import get_linear_weights

PEFT_KEY_PREFIX = "base_model.model."
# Values for `target_modules`: a module path prefix, and the accepted suffixes.
AR_ATTENTION = ("model.layers.", ("q_proj", "v_proj"))
FLOW_BLOCKS = ("diff_estimator.layers.", ("_proj",))
ALL_LINEAR_LAYERS = ("", ("",))


def create_lora_tensors(model, target_modules=AR_ATTENTION, rank=4, seed=0, lora_b_std=0.05, prefix=PEFT_KEY_PREFIX):
    """Return a PEFT state dict for the linear layers of the trainable components that match `target_modules`."""
    path_prefix, path_suffixes = target_modules
    rng = torch.Generator().manual_seed(seed)
    weights = {}
    for component in model.components.values():
        if component.is_trainable:
            weights |= get_linear_weights(component.module)
    tensors = {}
    for path, weight in weights.items():
        if path.startswith(path_prefix) and path.endswith(path_suffixes):
            out_features, in_features = weight.shape
            tensors[f"{prefix}{path}.lora_A.weight"] = torch.randn(rank, in_features, generator=rng) / in_features**0.5
            tensors[f"{prefix}{path}.lora_B.weight"] = torch.randn(out_features, rank, generator=rng) * lora_b_std
    return tensors


def save_adapter(directory, tensors, **config_overrides):
    """Save `tensors` as a PEFT adapter with a scale of 2, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / "adapter_model.safetensors")
    rank = next((len(tensor) for name, tensor in tensors.items() if "lora_A" in name), 4)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank} | config_overrides
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return directory
