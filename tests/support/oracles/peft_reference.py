"""Adapters that peft writes, and the outputs that it computes with them."""

import json

import torch
from common import (
    FLOW_WEIGHTS_PATH,
    INPUT_IDS,
    PROJECTIONS,
    VOCODER_WEIGHTS_PATH,
    compute_logits,
    load_ar_model,
    perturb_trainable_parameters,
    save_expected_logits,
)
from peft import (
    IA3Config,
    LoHaConfig,
    LoKrConfig,
    LoraConfig,
    PeftModel,
    TrainableTokensConfig,
    get_peft_model,
    get_peft_model_state_dict,
)
from safetensors.torch import load_file, save_file

STACK_OPTIONS = {
    "plain": {"r": 16, "lora_alpha": 32},
    "rslora": {"r": 5, "lora_alpha": 3, "use_rslora": True},
    "patterns": {
        "r": 1,
        "lora_alpha": 2,
        "rank_pattern": {"proj": 9, r"layers\.1\..*": 3, "v_proj": 64},
        "alpha_pattern": {"^q_proj": 99, "up_proj": 7},
    },
}
STACK_STRENGTHS = {"plain": 0.7, "rslora": -0.4, "patterns": 2.0}
QKV_MODULES = ["q_proj", "k_proj", "v_proj"]
EMBEDDING_MODULES = ["embed_tokens", "q_proj"]
LORA_OPTIONS = {
    "dora": {"use_dora": True},
    "dora-rslora": {"use_dora": True, "use_rslora": True},
    "lora-bias": {"lora_bias": True, "target_modules": QKV_MODULES},
    "bias-lora-only": {"bias": "lora_only"},
    "bias-all": {"bias": "all", "target_modules": ["q_proj"]},
    "fan-in-fan-out": {"fan_in_fan_out": True},
    "embedding": {"target_modules": EMBEDDING_MODULES},
    "embedding-tied": {"target_modules": EMBEDDING_MODULES, "ensure_weight_tying": True},
    "embedding-dora": {"target_modules": EMBEDDING_MODULES, "use_dora": True},
    "head": {"target_modules": ["lm_head"]},
    "saved-modules": {"modules_to_save": ["norm", "layers.2.mlp"], "target_modules": QKV_MODULES},
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": INPUT_IDS[0, [7, 2, 30]].tolist()},
    "tokens-by-layer": {"trainable_token_indices": {"embed_tokens": INPUT_IDS[0, :2].tolist()}},
    "pissa": {"init_lora_weights": "pissa", "rank_pattern": {"up_proj": 3}},
    "pissa-dora": {"init_lora_weights": "pissa", "use_dora": True},
    "olora": {"init_lora_weights": "olora"},
    "gaussian": {"init_lora_weights": "gaussian"},
    "refused-pissa_niter_2": {"init_lora_weights": "pissa_niter_2"},
    "refused-alora_invocation_tokens": {"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"},
    "refused-layer_replication": {"layer_replication": [[0, 4], [2, 7]]},
    "refused-adds a bias": {"lora_bias": True},
}
DEFAULT_OPTIONS = {"target_modules": PROJECTIONS, "r": 4}
NON_LORA_CONFIGS = {
    "loha": LoHaConfig(**DEFAULT_OPTIONS, alpha=6, alpha_pattern={"v_proj": 2}),
    "lokr": LoKrConfig(**DEFAULT_OPTIONS, alpha=6),
    "lokr-both": LoKrConfig(**DEFAULT_OPTIONS, alpha=6, decompose_both=True),
    "lokr-whole": LoKrConfig(**DEFAULT_OPTIONS | {"r": 64}, alpha=32),
    "tokens-alone": TrainableTokensConfig(token_indices=INPUT_IDS[0, :3].tolist()),
    "refused-IA3": IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


def write_adapters(output_directory):
    lora_configs = {
        name: LoraConfig(**DEFAULT_OPTIONS | {"lora_alpha": 6} | options) for name, options in LORA_OPTIONS.items()
    }
    for name, config in (lora_configs | NON_LORA_CONFIGS).items():
        model = get_peft_model(load_ar_model(), config)
        perturb_trainable_parameters(model, std=0.1 if name.startswith(("loha", "lokr")) else 0.01)
        model.save_pretrained(output_directory / f"peft-{name}")
        save_expected_logits(output_directory / f"peft-{name}", model)
        if name in ("dora", "saved-modules"):
            write_raw_state_dict(output_directory / f"peft-raw-{name}", model)
    write_vocoder_adapter(output_directory / "peft-vocoder", use_dora=False)
    write_vocoder_adapter(output_directory / "peft-vocoder-dora", use_dora=True)
    write_stack(output_directory / "stack")


def evaluate_timbrel_adapter(directory):
    """Save the AR logits and the merged flow weights that peft computes from an adapter that Timbrel wrote."""
    ar_model = PeftModel.from_pretrained(load_ar_model(), directory / "ar")
    flow_model = PeftModel.from_pretrained(build_module_tree(FLOW_WEIGHTS_PATH), directory / "flow").merge_and_unload()
    save_file({"logits": compute_logits(ar_model)} | flow_model.state_dict(), directory.with_suffix(".expected"))


def create_lora_model(**options):
    """Return the AR model with a random LoRA, and the LoRA's tensors without peft's key prefix."""
    config = LoraConfig(**{"target_modules": PROJECTIONS} | options)
    model = perturb_trainable_parameters(get_peft_model(load_ar_model(), config))
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    return model, {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}


def build_module_tree(weights_path):
    """Build a module of a checkpoint's linear layers and input convolution, which is all that peft merges into."""
    root = torch.nn.Module()
    for name, weight in load_file(weights_path).items():
        is_linear = weight.ndim == 2 and name != "cond_emb.weight"
        if not is_linear and name != "backbone.embed.weight":
            continue
        *parent_names, layer_name, _ = name.split(".")
        parent = root
        for parent_name in parent_names:
            if not hasattr(parent, parent_name):
                parent.add_module(parent_name, torch.nn.Module())
            parent = getattr(parent, parent_name)
        out_features, in_features = weight.shape[:2]
        if is_linear:
            layer = torch.nn.Linear(in_features, out_features, bias=False)
        else:
            layer = torch.nn.Conv1d(in_features, out_features, kernel_size=weight.shape[2], bias=False)
        layer.weight.data = weight.float()
        parent.add_module(layer_name, layer)
    return root


def write_raw_state_dict(directory, model):
    model.peft_config["default"].save_pretrained(directory)
    torch.save(model.state_dict(), directory / "adapter_model.bin")
    save_expected_logits(directory, model)


def write_vocoder_adapter(directory, use_dora):
    config = LoraConfig(target_modules=["embed", "pwconv1"], use_dora=use_dora)
    model = perturb_trainable_parameters(get_peft_model(build_module_tree(VOCODER_WEIGHTS_PATH), config))
    model.save_pretrained(directory)
    save_file(model.merge_and_unload().state_dict(), directory.with_suffix(".expected"))


def write_stack(directory):
    """Write a stack of AR and flow adapters, with its AR logits and its merged flow weights."""
    ar_model = write_component_stack(directory / "ar", load_ar_model(), PROJECTIONS)
    flow_pattern = r"diff_estimator\..*(proj|weight|mlp\.\d)"
    flow_model = write_component_stack(directory / "flow", build_module_tree(FLOW_WEIGHTS_PATH), flow_pattern)
    flow_weights = flow_model.merge_and_unload(adapter_names=list(STACK_OPTIONS)).state_dict()
    save_file({"logits": compute_logits(ar_model)} | flow_weights, directory.with_suffix(".expected"))
    (directory / "strengths.json").write_text(json.dumps(STACK_STRENGTHS))


def write_component_stack(directory, base_model, target_modules):
    """Save the adapters of `STACK_OPTIONS`, and return the model with all of them active at `STACK_STRENGTHS`."""
    model = None
    for name, options in STACK_OPTIONS.items():
        config = LoraConfig(target_modules=target_modules, **options)
        if model is None:
            model = get_peft_model(base_model, config, name)
        else:
            model.add_adapter(name, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.01)
    model.save_pretrained(directory)
    model.base_model.set_adapter(list(STACK_OPTIONS))
    for module in model.modules():
        if hasattr(module, "set_scale"):
            for name, strength in STACK_STRENGTHS.items():
                module.set_scale(name, strength)
    return model
