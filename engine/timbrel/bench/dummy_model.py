"""A model with random weights in Vevo2's published layout. It has the same compute cost, and generates noise."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from timbrel.bench.pipeline import TEXT, TRANSCRIPT
from timbrel.library.catalog.vevo2 import AR_DIRECTORY, FLOW_DIRECTORY
from timbrel.library.hub import MODEL_WEIGHTS_FILE_NAME
from timbrel.loader.weight_mapper import get_named_weights
from timbrel.models.asr.whisper import WhisperConfig, WhisperEncoder
from timbrel.models.vevo2.config import Vevo2Config, read_model_config, read_section
from timbrel.models.vevo2.files import ModelFiles
from timbrel.models.vevo2.manifest import create_meta_networks
from timbrel.models.vevo2.tokenizer import SPECIAL_TOKEN_NAMES, TEXT_INSTRUCTION
from timbrel.utils.files import JsonObject

LAYER_SCALE_INIT = 0.05


def write_dummy_model(directory: Path, config_files: dict[str, JsonObject], device: str = "cpu") -> None:
    """Write `config_files`, keyed by relative path, with matching random weights that are generated on `device`."""
    for relative_path, content in config_files.items():
        config_path = directory / relative_path
        config_path.parent.mkdir(parents=True, exist_ok=True)
        config_path.write_text(json.dumps(content), encoding="utf-8")
    config = read_model_config(ModelFiles(directory))
    whisper_config = read_section(ModelFiles(directory), "whisper/config.json").parse_numeric_fields(WhisperConfig)

    generator = torch.Generator(device).manual_seed(0)
    networks = create_meta_networks(config) | {"whisper": WhisperEncoder(whisper_config)}
    for component, network in networks.items():
        dtype = torch.bfloat16 if component == AR_DIRECTORY else torch.float32
        tensors = {
            name: create_random_tensor(name, weight.shape, generator).to(dtype).cpu()
            for name, weight in get_named_weights(network).items()
        }
        (directory / component).mkdir(parents=True, exist_ok=True)
        save_file(tensors, directory / component / MODEL_WEIGHTS_FILE_NAME, {"format": "pt"})

    whisper_dim = config.content.whisper_dim
    whisper_statistics = {"mean": torch.zeros(whisper_dim), "std": torch.ones(whisper_dim)}
    torch.save(whisper_statistics, directory / FLOW_DIRECTORY / "whisper_stats.pt")
    (directory / AR_DIRECTORY / "tokenizer.json").write_text(json.dumps(_build_tokenizer(config)), encoding="utf-8")


def create_random_tensor(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Return an initial value for the checkpoint tensor `name`, which keeps the activations in a normal range."""
    if name.endswith("window"):
        return torch.hann_window(shape[0])
    if name.endswith("gamma"):
        return torch.full(shape, LAYER_SCALE_INIT)
    if name.endswith("to_weight.bias"):  # the weight of an adaptive norm
        return torch.ones(shape)
    if name.endswith("bias"):
        return torch.zeros(shape)
    if len(shape) == 1 or name.endswith("weight_g"):
        return torch.ones(shape)
    fan_in = shape[1:].numel()
    return torch.empty(shape, device=generator.device).normal_(std=fan_in**-0.5, generator=generator)


def _build_tokenizer(config: Vevo2Config) -> JsonObject:
    """Build a byte-level tokenizer with a token per word of the workload, so that prompts are as long as Qwen's."""
    # GPT-2's alphabet: printable bytes map to themselves, and the others to code points from 256.
    printable_bytes = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code_point) for code_point in (*printable_bytes, *range(256, 512 - len(printable_bytes)))]
    words = [word.strip(".,") for word in f"system user assistant {TEXT_INSTRUCTION} {TRANSCRIPT} {TEXT}".split()]
    space_prefixed_words = [f"Ġ{word}" for word in words]
    tokens = dict.fromkeys([*alphabet, *words, *space_prefixed_words])
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    added_tokens = [
        *(f"<|{name}|>" for name in SPECIAL_TOKEN_NAMES),
        *(f"<|prosody_{code}|>" for code in range(config.prosody.codebook_size)),
        *(f"<|content_style_{code}|>" for code in range(config.content.codebook_size)),
    ]
    first_added_id = config.ar.vocab_size - len(added_tokens)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": token} for token_id, token in enumerate(added_tokens, first_added_id)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "ignore_merges": True},
    }
