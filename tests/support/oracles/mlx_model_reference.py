"""Checkpoints that mlx-lm quantizes."""

import mlx.core as mx
import numpy as np
import torch
from checkpoints import save_expected_weights
from common import AR_DIRECTORY
from mlx_lm.utils import dequantize_model, load_model, quantize_model, save_config, save_model


def write_checkpoints(output_directory):
    write_checkpoint(output_directory / "mlx-4", group_size=64, bits=4)
    write_checkpoint(output_directory / "mlx-3", group_size=32, bits=3)
    write_checkpoint(output_directory / "mlx-6", group_size=64, bits=6)
    write_checkpoint(output_directory / "mlx-8", group_size=32, bits=8)
    write_checkpoint(output_directory / "mlx-mxfp4", group_size=32, bits=4, mode="mxfp4")
    write_checkpoint(output_directory / "mlx-mxfp8", group_size=32, bits=8, mode="mxfp8")
    write_checkpoint(output_directory / "mlx-nvfp4", group_size=16, bits=4, mode="nvfp4")


def write_checkpoint(directory, group_size, bits, mode="affine"):
    model, config = load_model(AR_DIRECTORY)
    model.set_dtype(mx.float32)
    model, config = quantize_model(model, config, group_size, bits, mode)
    save_model(directory, model)
    save_config(config, directory / "config.json")
    weights = {
        path: torch.from_numpy(np.array(layer.weight.astype(mx.float32)))
        for path, layer in dequantize_model(model).named_modules()
        if path.endswith(("_proj", "embed_tokens"))
    }
    save_expected_weights(directory, weights)
