"""The AR model as llama.cpp stores it, and the entire starter as audio.cpp does."""

import gguf
import numpy as np
import torch
from checkpoints import save_expected_weights
from common import (
    AR_DIRECTORY,
    AR_LAYER_COUNT,
    FLOW_WEIGHTS_PATH,
    STARTER_DIRECTORY,
    VOCODER_WEIGHTS_PATH,
    write_gguf_file,
)
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file

WRITABLE_TYPES = ("BF16", "Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "MXFP4")
# The types that the gguf package cannot quantize to, with the offsets of the high bytes of their float16 fields.
READ_ONLY_TYPES = {"Q2_K": (81, 83), "Q3_K": (109,), "Q4_K": (1, 3), "Q5_K": (1, 3), "Q6_K": (209,), "IQ4_NL": (1,)}
MAX_TENSOR_NAME_CHARS = 63


def write_checkpoints(output_directory):
    for type_name in WRITABLE_TYPES:
        write_ar_model(output_directory / f"gguf-{type_name}.gguf", GGMLQuantizationType[type_name])
    write_ar_model(output_directory / "refused-gguf-TQ2_0.gguf", GGMLQuantizationType.TQ2_0)
    write_random_blocks(output_directory / "blocks.gguf")
    write_audio_cpp_model(output_directory / "audiocpp.gguf")


def add_tensor(writer, name, tensor, quant_type):
    """Quantize `tensor` into `writer`, and return its dequantized values."""
    quantized = gguf.quants.quantize(tensor.float().numpy(), quant_type)
    writer.add_tensor(name, quantized, raw_dtype=quant_type)
    return torch.from_numpy(gguf.quants.dequantize(quantized, quant_type).copy())


def write_ar_model(path, quant_type):
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, AR_LAYER_COUNT)
    block_length, _ = gguf.GGML_QUANT_SIZES[quant_type]
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_rope_freq_base(10_000)
    weights = {}
    for name, tensor in load_file(AR_DIRECTORY / "model.safetensors").items():
        if tensor.ndim != 2 or tensor.shape[1] % block_length:
            tensor_type = GGMLQuantizationType.F32
        elif "embed" in name:
            tensor_type = GGMLQuantizationType.Q8_0
        else:
            tensor_type = quant_type
        gguf_name = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        dequantized = add_tensor(writer, gguf_name, tensor, tensor_type)
        if tensor.ndim == 2:
            weights[name.removesuffix(".weight")] = dequantized
    write_gguf_file(writer)
    save_expected_weights(path, weights)


def write_random_blocks(path):
    """Write a tensor of random bytes in each type that the gguf package can only dequantize."""
    writer = gguf.GGUFWriter(path, "qwen2")
    weights = {}
    for type_name, high_byte_offsets in READ_ONLY_TYPES.items():
        quant_type = GGMLQuantizationType[type_name]
        _, block_bytes = gguf.GGML_QUANT_SIZES[quant_type]
        blocks = np.random.default_rng(0).integers(0, 256, (5, 2, block_bytes), np.uint8)
        for offset in high_byte_offsets:
            blocks[:, :, offset] %= 60  # keeps the float16 finite
        rows = blocks.reshape(5, -1)
        writer.add_tensor(type_name, rows, raw_dtype=quant_type)
        weights[type_name] = torch.from_numpy(gguf.quants.dequantize(rows, quant_type))
    write_gguf_file(writer)
    save_file(weights, path.with_suffix(".expected"))


def load_namespaced_tensors():
    """Load all of the starter's tensors, under audio.cpp's `namespace/name` keys."""
    tokenizers_directory = STARTER_DIRECTORY / "tokenizer"
    state_dicts = {
        "ar_weights": load_file(AR_DIRECTORY / "model.safetensors"),
        "fm_weights": load_file(FLOW_WEIGHTS_PATH),
        "fm_whisper_stats": torch.load(FLOW_WEIGHTS_PATH.with_name("whisper_stats.pt")),
        "vocoder_weights_0": load_file(VOCODER_WEIGHTS_PATH),
        "content_style_tokenizer_weights": load_file(next(tokenizers_directory.glob("content*/model.safetensors"))),
        "prosody_tokenizer_weights": load_file(next(tokenizers_directory.glob("prosody*/model.safetensors"))),
    }
    tensors = {}
    for namespace, state_dict in state_dicts.items():
        tensors |= {f"{namespace}/{name}": tensor for name, tensor in state_dict.items()}
    return tensors


def write_audio_cpp_model(path):
    tensors = load_namespaced_tensors()
    writer = gguf.GGUFWriter(path, "audiocpp")
    ar_weights = {}
    for index, (name, tensor) in enumerate(tensors.items()):
        is_embedding = "embed" in name or "codebook" in name
        is_quantized = tensor.ndim == 2 and tensor.shape[1] % 32 == 0 and not is_embedding
        quant_type = GGMLQuantizationType.Q8_0 if is_quantized else GGMLQuantizationType.F32
        gguf_name = name if len(name) <= MAX_TENSOR_NAME_CHARS else f"_audiocpp.{index}"
        dequantized = add_tensor(writer, gguf_name, tensor, quant_type)
        if is_quantized and name.startswith("ar_weights/"):
            ar_weights[name.removeprefix("ar_weights/").removesuffix(".weight")] = dequantized
    embedded_files = {
        file.relative_to(STARTER_DIRECTORY).as_posix(): file.read_bytes() for file in STARTER_DIRECTORY.rglob("*.json")
    }
    arrays = {
        "tensor_names": list(tensors),
        "tensor_ranks": [tensor.ndim for tensor in tensors.values()],
        "tensor_shapes": [size for tensor in tensors.values() for size in tensor.shape],
        "embedded_files.names": list(embedded_files),
        "embedded_files.offsets": np.cumsum([0, *map(len, embedded_files.values())]).tolist(),
        "embedded_files.data": b"".join(embedded_files.values()),
    }
    writer.add_string("audiocpp.model_spec.family", "vevo2")
    for key, values in arrays.items():
        writer.add_array(f"audiocpp.{key}", values)
    write_gguf_file(writer)
    save_expected_weights(path, ar_weights)
