"""Checkpoints that NVIDIA's ModelOpt quantizes."""

import torch
from checkpoints import get_linear_layers, save_expected_weights
from common import INPUT_IDS, load_ar_model
from safetensors.torch import load_file

PRESETS = ("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8_DEFAULT", "W4A16_NVFP4", "NVFP4_DEFAULT")


def write_checkpoints(output_directory):
    torch.jit.script = lambda function: function  # ModelOpt calls it on import, and torch no longer has it
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    for preset in PRESETS:
        directory = output_directory / f"modelopt-{preset}"
        model = mtq.quantize(load_ar_model(), getattr(mtq, f"{preset}_CFG"), lambda model: model(INPUT_IDS))
        shapes = {path: layer.weight.shape for path, layer in get_linear_layers(model).items()}
        export_hf_checkpoint(model, export_dir=directory)
        tensors = load_file(directory / "model.safetensors")
        weights = {path: dequantize_weight(tensors, path, shape, preset) for path, shape in shapes.items()}
        save_expected_weights(directory, weights)


def dequantize_weight(tensors, path, shape, preset):
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    codes = tensors[f"{path}.weight"]
    scale = tensors[f"{path}.weight_scale"]
    if "NVFP4" in preset:
        weight = NVFP4QTensor(shape, torch.float32, codes)
        return weight.dequantize(scale=scale, double_scale=tensors[f"{path}.weight_scale_2"], block_sizes={-1: 16})
    if "MXFP8" in preset:
        return MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    return codes.float() * scale.view(-1, 1)
