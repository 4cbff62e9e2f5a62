"""AWQ and GPTQ checkpoints, packed by auto-round's layers."""

import json

import torch
from auto_round.export.formats.awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from checkpoints import get_linear_layers, save_checkpoint, save_expected_weights
from common import load_ar_model

GPTQ_LAYER_CLASSES = {"gptq": qlinear_torch_zp.QuantLinear, "gptq_v2": qlinear_torch.QuantLinear}
OUTPUTS_PER_CHUNK = 32


def write_checkpoints(output_directory):
    write_awq(output_directory / "awq", bits=4, group_size=64)
    write_gptq(output_directory / "gptq-4", bits=4, group_size=128)
    write_gptq(output_directory / "gptq-3", bits=3, group_size=32)
    write_gptq(output_directory / "gptq-8", bits=8, group_size=-1)
    write_gptq(output_directory / "gptq-order", bits=4, group_size=64, act_order=True)
    write_gptq(output_directory / "gptq-v2", bits=4, group_size=64, checkpoint_format="gptq_v2")


def compute_qparams(weight, bits, group_size):
    """Return scales and zero points, [out_features, groups]. A negative `group_size` means one group per row."""
    groups = weight.split(weight.shape[1] if group_size < 0 else group_size, dim=1)
    minimums = torch.stack([group.amin(1) for group in groups], 1)
    maximums = torch.stack([group.amax(1) for group in groups], 1)
    max_code = 2**bits - 1
    scales = ((maximums - minimums) / max_code).half().float()
    return scales, (-minimums / scales).round().clamp(1, max_code)


def write_awq(directory, bits, group_size):
    model = load_ar_model()
    layers = {}
    for path, dense in get_linear_layers(model).items():
        scales, zero_points = compute_qparams(dense.weight, bits, group_size)
        layers[path] = WQLinear_GEMM.from_linear(dense, bits, group_size, scales=scales.T, zeros=zero_points.T)
    config = {"quant_method": "awq", "bits": bits, "group_size": group_size, "version": "GEMM"}
    save_checkpoint(directory, model, layers, config)
    weights = {
        path: dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), bits, group_size).T
        for path, layer in layers.items()
    }
    save_expected_weights(directory, weights)


def write_gptq(directory, bits, group_size, act_order=False, checkpoint_format="gptq"):
    model = load_ar_model()
    layer_class = GPTQ_LAYER_CLASSES[checkpoint_format]
    layers = {
        path: pack_gptq_layer(layer_class, dense, bits, group_size, act_order)
        for path, dense in get_linear_layers(model).items()
    }
    save_checkpoint(directory, model, layers, None, f"gptq_model-{bits}bit.safetensors")
    config = {"bits": bits, "group_size": group_size, "checkpoint_format": checkpoint_format}
    (directory / "quantize_config.json").write_text(json.dumps(config))
    save_expected_weights(directory, {path: dequantize_gptq_layer(layer) for path, layer in layers.items()})


def pack_gptq_layer(layer_class, dense, bits, group_size, act_order):
    layer = layer_class(bits, group_size, dense.in_features, dense.out_features, bias=True)  # as in AutoGPTQ
    layer.device = "cpu"
    if act_order:
        permutation = torch.randperm(dense.in_features)
        dense.weight.data = dense.weight[:, permutation]
    scales, zero_points = compute_qparams(dense.weight, bits, group_size)
    layer.pack(dense, scales, zero_points)
    if act_order:  # the library packs only consecutive groups, so the 4-bit codes are permuted back here
        inverse_permutation = permutation.argsort()
        shifts = torch.arange(0, 32, 4, dtype=torch.int32)[:, None]
        codes = (layer.qweight[:, None] >> shifts & 15).flatten(0, 1)[inverse_permutation]
        layer.qweight = (codes.unflatten(0, (-1, 8)) << shifts).sum(1).int()
        layer.register_buffer("g_idx", (inverse_permutation // group_size).int())
    elif group_size == 128:  # the last group is incomplete
        layer.register_buffer("g_idx", (torch.arange(dense.in_features) // group_size).int())
    return layer


def dequantize_gptq_layer(layer):
    """Dequantize `layer` in chunks, because with `g_idx` the library reads no more outputs than there are inputs."""
    layer.bias = None
    layer.outfeatures = OUTPUTS_PER_CHUNK
    chunks = zip(
        layer.qweight.split(OUTPUTS_PER_CHUNK, 1),
        layer.qzeros.split(layer.bits, 1),
        layer.scales.split(OUTPUTS_PER_CHUNK, 1),
        strict=True,
    )
    weight_chunks = []
    for chunk in chunks:
        layer.qweight, layer.qzeros, layer.scales = chunk
        weight_chunks.append(layer(torch.eye(layer.infeatures)).T)
    return torch.cat(weight_chunks)
