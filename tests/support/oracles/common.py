"""The starter's files and the test input, which all oracles share."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen2ForCausalLM, logging

STARTER_DIRECTORY = Path(__file__).parents[3] / "assets/starter/model"
AR_DIRECTORY = STARTER_DIRECTORY / "contentstyle_modeling/posttrained"
FLOW_WEIGHTS_PATH = next(STARTER_DIRECTORY.glob("acoustic_modeling/*/model.safetensors"))
VOCODER_WEIGHTS_PATH = STARTER_DIRECTORY / "vocoder/model.safetensors"
AR_LAYER_COUNT = 7
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
INPUT_IDS = torch.randperm(1800, generator=torch.Generator().manual_seed(0))[None, :40]

logging.disable_progress_bar()


def load_ar_model():
    return Qwen2ForCausalLM.from_pretrained(AR_DIRECTORY, dtype=torch.float32)


def perturb_trainable_parameters(model, std=0.01):
    """Add Gaussian noise to the trainable parameters, as a substitute for training. Returns `model`."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=std)
    return model


def compute_logits(model):
    return model.eval()(input_ids=INPUT_IDS).logits


def save_expected_logits(adapter_path, model):
    """Save the model's logits next to `adapter_path`, unless Timbrel must reject that adapter."""
    if "refused" not in adapter_path.name:
        save_file({"logits": compute_logits(model)}, adapter_path.with_suffix(".expected"))


def write_gguf_file(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
