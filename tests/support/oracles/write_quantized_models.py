# /// script
# requires-python = ">=3.15"
# dependencies = [
#     "transformers==5.27.1", "torch==2.16.0", "gguf==0.19.0", "mlx[cpu]==0.32.5", "mlx-lm", "accelerate",
#     "compressed-tensors==0.21.0", "bitsandbytes==0.51.0", "auto-round==0.17.0", "nvidia-modelopt==0.49.0",
# ]
# ///
"""Quantize the starter's AR model with each library, and save the weights that the library dequantizes.

Usage: write_quantized_models.py OUTPUT_DIRECTORY [TIMBREL_MODEL ...]

Each TIMBREL_MODEL is dequantized with compressed-tensors.
"""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # on some processors bitsandbytes would download a kernel

import auto_round_reference
import bitsandbytes_reference
import compressed_tensors_reference
import gguf_model_reference
import mlx_model_reference
import modelopt_reference
import torch

REFERENCES = (
    compressed_tensors_reference,
    gguf_model_reference,
    mlx_model_reference,
    bitsandbytes_reference,
    auto_round_reference,
    modelopt_reference,
)

output_directory, *timbrel_models = map(Path, sys.argv[1:])
with torch.no_grad():
    for reference in REFERENCES:
        torch.manual_seed(0)
        reference.write_checkpoints(output_directory)
    for model_directory in timbrel_models:
        compressed_tensors_reference.dequantize_timbrel_model(model_directory)
