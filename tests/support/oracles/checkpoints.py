"""Helpers that save quantized checkpoints and their expected weights."""

import json

import torch
from common import AR_DIRECTORY
from safetensors.torch import save_file


def get_linear_layers(model):
    return {path: layer for path, layer in model.named_modules() if path.endswith("_proj")}


def save_expected_weights(checkpoint_path, weights):
    """Save dequantized `weights`, keyed by module path, next to `checkpoint_path`."""
    tensors = {path: weight.float().contiguous().clone() for path, weight in weights.items()}
    save_file(tensors, checkpoint_path.with_suffix(".expected"))


def save_checkpoint(directory, model, quantized_layers, quantization_config, file_name="model.safetensors"):
    """Save `model` with the tensors of `quantized_layers` replacing those of its linear layers."""
    excluded_paths = {*quantized_layers, "lm_head"}
    tensors = {
        name: tensor for name, tensor in model.state_dict().items() if name.rpartition(".")[0] not in excluded_paths
    }
    for path, layer in quantized_layers.items():
        tensors |= {f"{path}.{name}": tensor for name, tensor in layer.state_dict().items()}
    directory.mkdir()
    save_file(
        {name: torch.Tensor.contiguous(tensor).clone() for name, tensor in tensors.items()}, directory / file_name
    )
    copy_config(AR_DIRECTORY, directory, quantization_config)


def copy_config(source_directory, output_directory, quantization_config):
    config = json.loads((source_directory / "config.json").read_text())
    config["quantization_config"] = quantization_config
    (output_directory / "config.json").write_text(json.dumps(config))
