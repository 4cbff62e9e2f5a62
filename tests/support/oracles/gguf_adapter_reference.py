"""A peft adapter in the file format of llama.cpp."""

import gguf
import torch
from common import AR_LAYER_COUNT, PROJECTIONS, save_expected_logits, write_gguf_file
from gguf import GGMLQuantizationType
from peft import set_peft_model_state_dict
from peft_reference import create_lora_model

LORA_ALPHA = 16


def write_adapters(output_directory):
    for type_name in ("F32", "F16", "BF16", "Q8_0", "Q4_0"):
        write_adapter(output_directory / f"gguf-{type_name}.gguf", GGMLQuantizationType[type_name], "qwen2")
    write_adapter(output_directory / "gguf-refused-another base model.gguf", GGMLQuantizationType.F32, "llama")


def write_adapter(path, quant_type, architecture):
    target_modules = [*PROJECTIONS, "embed_tokens", "lm_head"]
    model, tensors = create_lora_model(r=32, lora_alpha=LORA_ALPHA, target_modules=target_modules)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, AR_LAYER_COUNT)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, LORA_ALPHA)
    writer.add_tags(["speech", "voice"])
    dequantized_state = {}
    for key, tensor in tensors.items():
        module, _, factor = key.partition(".lora_")
        suffix = "lora_a" if "A" in factor else "lora_b"
        is_transposed = factor == "embedding_A"
        matrix = tensor.T if is_transposed else tensor
        quantized = gguf.quants.quantize(matrix.contiguous().numpy(), quant_type)
        writer.add_tensor(f"{name_map.get_name(module)}.weight.{suffix}", quantized, raw_dtype=quant_type)
        dequantized = torch.from_numpy(gguf.quants.dequantize(quantized, quant_type).copy())
        dequantized_state[f"base_model.model.{key}"] = dequantized.T if is_transposed else dequantized
    write_gguf_file(writer)
    set_peft_model_state_dict(model, dequantized_state)
    save_expected_logits(path, model)
