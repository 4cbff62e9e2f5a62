# /// script
# requires-python = ">=3.15"
# dependencies = [
#     "peft==0.22.0", "transformers==5.27.1", "torch==2.16.0", "lycoris-lora==4.1.3", "diffusers==0.44.0",
#     "gguf==0.19.0", "mlx[cpu]==0.32.5", "mlx-lm",
# ]
# ///
"""Write adapters for the starter with each library, and save the logits that the library computes with them.

Usage: write_adapters.py OUTPUT_DIRECTORY [TIMBREL_ADAPTER ...]

Each TIMBREL_ADAPTER is evaluated with peft. The script runs in its own environment, because transformers would
constrain the versions of Timbrel's dependencies.
"""

import sys
from pathlib import Path

import diffusers_reference
import gguf_adapter_reference
import lycoris_reference
import mlx_adapter_reference
import peft_reference
import torch
from common import INPUT_IDS
from safetensors.torch import save_file

REFERENCES = (peft_reference, lycoris_reference, diffusers_reference, gguf_adapter_reference, mlx_adapter_reference)

output_directory, *timbrel_adapters = map(Path, sys.argv[1:])
save_file({"ids": INPUT_IDS}, output_directory / "ids")
with torch.no_grad():
    for reference in REFERENCES:
        torch.manual_seed(0)
        reference.write_adapters(output_directory)
    for adapter_directory in timbrel_adapters:
        peft_reference.evaluate_timbrel_adapter(adapter_directory)
