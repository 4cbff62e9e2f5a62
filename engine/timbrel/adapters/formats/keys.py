"""Parsing the keys of an adapter's state dict, in any tool's convention, into a module name and a tensor role."""

import re
from collections.abc import Mapping

from torch import Tensor

from timbrel.errors import Refused, format_truncated_list
from timbrel.loader.gguf import convert_llama_cpp_name

type LayerTensors = dict[str, Tensor]  # one module's tensors, by role: a key of ROLE_PATTERNS

MAX_KEY_CHARS = 500
FULL_TENSOR_ROLES = ("weight", "bias", "gamma")
LYCORIS_ROLES = (
    "hada_w1_a hada_w1_b hada_w2_a hada_w2_b lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b lokr_w1 lokr_w2".split()
)
OPTIONAL_ADAPTER_NAME = r"(?:\.[^.]+)?"  # a raw state_dict() includes it
PEFT_FACTOR_TEMPLATE = r"\.lora_{factor}(?:" + OPTIONAL_ADAPTER_NAME + r"\.weight)?"
KOHYA_FACTOR_TEMPLATE = r"\.lora_{factor}\.weight|[._]lora\.{factor}\.weight|\.lora_linear_layer\.{factor}\.weight"
# The key suffixes that give a tensor each role.
ROLE_PATTERNS = {
    "peft_a": PEFT_FACTOR_TEMPLATE.format(factor="A"),
    "peft_b": PEFT_FACTOR_TEMPLATE.format(factor="B"),
    "kohya_a": KOHYA_FACTOR_TEMPLATE.format(factor="down"),
    "kohya_b": KOHYA_FACTOR_TEMPLATE.format(factor="up"),
    "mlx_a": r"\.lora_a",
    "mlx_b": r"\.lora_b",
    "embedding_a": rf"\.lora_embedding_A{OPTIONAL_ADAPTER_NAME}",
    "embedding_b": rf"\.lora_embedding_B{OPTIONAL_ADAPTER_NAME}",
    "lora_bias": rf"\.lora_B{OPTIONAL_ADAPTER_NAME}\.bias",
    "peft_magnitude": rf"\.lora_magnitude_vector{OPTIONAL_ADAPTER_NAME}(?:\.weight)?",
    "mlx_magnitude": r"\.m",
    "dora_scale": r"\.dora_scale",
    "alpha": r"\.alpha",
    "diff": r"\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm",
    "trainable_tokens": rf"(?:\.token_adapter)?\.trainable_tokens_delta{OPTIONAL_ADAPTER_NAME}",
    **{role: rf"\.{role}{OPTIONAL_ADAPTER_NAME}" for role in LYCORIS_ROLES},
    **{role: rf"(?:\.token_adapter)?(?:\.base_layer)?\.{role}" for role in FULL_TENSOR_ROLES},
}
ROLE_ALTERNATIVES = "|".join(f"(?P<{role}>{pattern})" for role, pattern in ROLE_PATTERNS.items())
KEY_PATTERN = re.compile(f"(?P<module>.+?)(?:{ROLE_ALTERNATIVES})")
WRAPPER_PATTERN = re.compile(r"^(?:module\.)?(?:base_model\.model\.)?|\.modules_to_save\.[^.]+(?=\.)")
UNSUPPORTED_METHODS_BY_PATTERN = {
    r"lora_mid|hada_t[12]|lokr_t2": "Tucker convolutions",
    r"oft_|boft_": "OFT",
    r"ia3_|\.on_input": "IA3",
    r"vera_": "VeRA",
    r"lora_E\b": "AdaLoRA",
    r"\.[ab][12]\.weight": "GLoRA",
    r"prompt_embeddings": "prompt tuning",
}


def group_by_module(tensors: Mapping[str, Tensor]) -> dict[str, LayerTensors]:
    """Group a state dict by module name, without the wrapper prefixes that PEFT and torch.compile add.

    Raises `Refused` if any key is not recognized.
    """
    _reject_unsupported_methods(tensors)
    layers: dict[str, LayerTensors] = {}
    unknown_keys = []
    for key, tensor in tensors.items():
        match = _match_key(key)
        if match is None:
            unknown_keys.append(key[:MAX_KEY_CHARS])
        elif ".original_module" not in match["module"]:
            layer = layers.setdefault(match["module"], {})
            role = str(match.lastgroup)
            if layer.setdefault(role, tensor) is not tensor:
                raise Refused(f"it contains more than one adapter for {match['module']}.")
    unknown_list = format_truncated_list(unknown_keys)
    if unknown_keys and has_adapter_tensors(layers):
        raise Refused(f"besides an adapter's matrices it contains {unknown_list}, which Timbrel cannot apply.")
    if unknown_keys or not layers:
        raise Refused(f"it contains no LoRA matrices ({unknown_list or 'it is empty'}).")
    return layers


def has_adapter_tensors(layers: Mapping[str, LayerTensors]) -> bool:
    """Return whether any layer has a tensor that an ordinary model checkpoint would not have."""
    return any(layer.keys() - FULL_TENSOR_ROLES for layer in layers.values())


def convert_gguf_tensor(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    """Convert the name and layout of a llama.cpp adapter tensor to PEFT's."""
    name = convert_llama_cpp_name(name)
    module, _, factor = name.rpartition(".weight.lora_")
    if not module:
        return name, tensor
    if module == "model.embed_tokens":
        return f"{module}.lora_embedding_{factor.upper()}", tensor.transpose(0, -1) if factor == "a" else tensor
    return f"{module}.lora_{factor.upper()}.weight", tensor


def _reject_unsupported_methods(tensors: Mapping[str, Tensor]) -> None:
    for pattern, method in UNSUPPORTED_METHODS_BY_PATTERN.items():
        if matching_keys := [key for key in tensors if re.search(pattern, key)]:
            examples = format_truncated_list(matching_keys, max_items=2)
            raise Refused(f"it uses {method}, which Timbrel does not support ({examples}).")


def _match_key(key: str) -> re.Match[str] | None:
    if len(key) > MAX_KEY_CHARS:
        return None
    unwrapped_key = WRAPPER_PATTERN.sub("", key.replace("_orig_mod.", ""))
    return KEY_PATTERN.fullmatch(unwrapped_key)
