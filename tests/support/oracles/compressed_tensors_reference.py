"""Checkpoints that compressed-tensors writes, and two of them under DeepSeek's and gpt-oss's tensor names."""

import torch
from checkpoints import copy_config, get_linear_layers, save_expected_weights
from common import load_ar_model
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import CompressedTensorsConfig, Qwen2ForCausalLM

PRESETS = "FP8 FP8_DYNAMIC FP8_BLOCK MXFP4A16 MXFP8A16 NVFP4A16 NVFP4 W8A8 W8A16 W4A16 W4A16_ASYM W3A16".split()
MIXED_PRESETS = {"q_proj": "FP8_DYNAMIC", "k_proj": "W4A16_ASYM", "gate_proj": "MXFP4A16", "up_proj": "W8A16"}
ACTIVATION_SCALES = {"input_scale": 0.05, "input_global_scale": 100.0}


def write_checkpoints(output_directory):
    for preset in PRESETS:
        write_checkpoint(output_directory / f"ct-{preset}", {"all": create_scheme(preset, "Linear")})
    mixed_schemes = {name: create_scheme(preset, f"re:.*{name}") for name, preset in MIXED_PRESETS.items()}
    write_checkpoint(output_directory / "ct-mixed", mixed_schemes)
    write_checkpoint(output_directory / "refused-mxfp6", {"all": create_scheme("MXFP6A16", "Linear")})
    convert_checkpoint(output_directory / "ct-FP8_BLOCK", output_directory / "deepseek-fp8", "fp8", convert_to_deepseek)
    convert_checkpoint(
        output_directory / "ct-MXFP4A16", output_directory / "gpt-oss-mxfp4", "mxfp4", convert_to_gpt_oss
    )


def dequantize_timbrel_model(model_directory):
    """Save the weights that transformers reads from a model that Timbrel quantized."""
    model = Qwen2ForCausalLM.from_pretrained(
        next(model_directory.glob("contentstyle_modeling/*")),
        dtype=torch.float32,
        quantization_config=CompressedTensorsConfig(run_compressed=False),
    )
    save_expected_weights(model_directory, {path: layer.weight for path, layer in get_linear_layers(model).items()})


def create_scheme(preset, target):
    scheme = preset_name_to_scheme(preset, [target])
    if scheme.weights.group_size == 128:  # which does not divide the starter's hidden size
        scheme.weights.group_size = 64
    return scheme


def calibrate_layer(layer):
    """Set the layer's scales and zero points from the range of each group of its weights."""
    quantization_args = layer.quantization_scheme.weights
    weight = layer.weight
    if quantization_args.block_structure:
        height, width = quantization_args.block_structure
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
        groups = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2).flatten(2)
    else:
        scale_shape = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else [1]
        groups = weight.view(*scale_shape, -1)
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = generate_gparam(weight.min(), weight.max())
        layer.weight_global_scale.copy_(global_scale)
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), quantization_args, global_scale)
    layer.weight_scale.copy_(scale)
    layer.weight_zero_point.copy_(zero_point)
    for name, value in ACTIVATION_SCALES.items():
        if hasattr(layer, name):
            getattr(layer, name).fill_(value)


def write_checkpoint(directory, schemes):
    model = load_ar_model()
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    layers = {path: layer for path, layer in get_linear_layers(model).items() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        calibrate_layer(layer)
    if directory.name == "ct-NVFP4":
        save_quantized_activations(directory.with_suffix(".inputs"), layers["model.layers.0.mlp.down_proj"])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory, max_shard_size="2MB" if "mixed" in directory.name else "1GB")
    compressor.update_config(directory)
    compressor.decompress_model(model)
    save_expected_weights(directory, {path: layer.weight for path, layer in get_linear_layers(model).items()})


def save_quantized_activations(path, layer):
    inputs = torch.randn(5, 512) * torch.rand(512) * 4
    rounded = forward_quantize(layer, inputs, "input", layer.quantization_scheme.input_activations)
    save_file({"inputs": inputs, "rounded": rounded}, path)


def convert_checkpoint(source_directory, output_directory, quant_method, convert_tensor):
    """Save the same values under another convention. `convert_tensor` maps a name and a tensor to a new pair."""
    output_directory.mkdir()
    source_tensors = load_file(source_directory / "model.safetensors")
    tensors = dict(convert_tensor(name, tensor) for name, tensor in source_tensors.items())
    save_file(tensors, output_directory / "model.safetensors")
    copy_config(source_directory, output_directory, {"quant_method": quant_method})
    save_expected_weights(output_directory, load_file(source_directory.with_suffix(".expected")))


def convert_to_deepseek(name, tensor):
    return name.replace("_scale", "_scale_inv"), tensor


def convert_to_gpt_oss(name, tensor):
    if name.endswith(".weight_packed"):
        return name.replace(".weight_packed", "_blocks"), tensor.unflatten(1, (-1, 16))
    return name.replace(".weight_scale", "_scales"), tensor
