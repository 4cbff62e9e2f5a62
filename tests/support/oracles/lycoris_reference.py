"""Single-file adapters in kohya's layout, as LyCORIS writes them."""

import torch
from common import load_ar_model, perturb_trainable_parameters, save_expected_logits
from lycoris import LycorisNetwork, create_lycoris

VARIANTS = {
    "lora": {"algo": "lora"},
    "rslora": {"algo": "lora", "rs_lora": True},
    "loha": {"algo": "loha"},
    "lokr": {"algo": "lokr"},
    "lokr-both": {"algo": "lokr", "decompose_both": True},
    "lokr-whole": {"algo": "lokr", "full_matrix": True},
    "dora-rows": {"algo": "lora", "dora_wd": True, "wd_on_output": True},
    "dora-columns": {"algo": "lora", "dora_wd": True, "wd_on_output": False},
    "loha-dora": {"algo": "loha", "dora_wd": True},
    "difference": {"algo": "full"},
    "refused-OFT": {"algo": "diag-oft"},
    "refused-GLoRA": {"algo": "glora"},
}


def write_adapters(output_directory):
    LycorisNetwork.apply_preset({"target_module": ["Qwen2Attention", "Qwen2MLP"]})
    for name, options in VARIANTS.items():
        model = load_ar_model()
        network = create_lycoris(model, 1.0, linear_dim=4, linear_alpha=6, **options)
        network.apply_to()
        perturb_trainable_parameters(network, std=0.05 if options["algo"] in ("lokr", "loha") else 0.005)
        network.eval()
        path = output_directory / f"lycoris-{name}.safetensors"
        save_expected_logits(path, model)
        network.save_weights(str(path), torch.float32, None)
