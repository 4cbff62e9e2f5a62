"""The three on-disk layouts of a Vevo2 model: a directory, an audio.cpp GGUF file, and an AR checkpoint alone."""

import json
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from timbrel.errors import Refused
from timbrel.layers.quantized_tensor import to_dense
from timbrel.library.catalog.vevo2 import (
    AR_DIRECTORY,
    CONTENT_TOKENIZER_DIRECTORY,
    FLOW_DIRECTORY,
    PROSODY_TOKENIZER_DIRECTORY,
    VOCODER_DIRECTORY,
)
from timbrel.library.models import MODEL_DESCRIPTIONS, is_model_available, resolve_model_path
from timbrel.loader.checkpoint import read_pickled_tensors
from timbrel.loader.gguf import GgufFile, convert_llama_cpp_name
from timbrel.loader.sharded_checkpoint import ShardedCheckpoint, open_checkpoint
from timbrel.models.asr.files import WhisperFiles
from timbrel.utils.files import JsonObject, parse_json, read_json

AR_CONFIG_NAME = f"{AR_DIRECTORY}/config.json"
WHISPER_STATISTICS_NAME = f"{FLOW_DIRECTORY}/whisper_stats.pt"
AUDIO_CPP_WHISPER_CONFIG_NAME = "whisper-medium/config.json"
AUDIO_CPP_NAMESPACES = {
    AR_DIRECTORY: "ar_weights",
    FLOW_DIRECTORY: "fm_weights",
    VOCODER_DIRECTORY: "vocoder_weights_0",
    CONTENT_TOKENIZER_DIRECTORY: "content_style_tokenizer_weights",
    PROSODY_TOKENIZER_DIRECTORY: "prosody_tokenizer_weights",
}
# From OpenAI's Whisper module names to those of transformers.
WHISPER_MODULE_NAMES = {
    "blocks": "layers",
    "attn": "self_attn",
    "attn_ln": "self_attn_layer_norm",
    "cross_attn": "encoder_attn",
    "cross_attn_ln": "encoder_attn_layer_norm",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "out_proj",
    "mlp.0": "fc1",
    "mlp.2": "fc2",
    "mlp_ln": "final_layer_norm",
    "ln_post": "layer_norm",
    "ln": "layer_norm",
    "token_embedding": "embed_tokens",
    "positional_embedding": "embed_positions.weight",
}
# For each section of audio.cpp's Whisper config: from the keys of transformers to OpenAI's.
WHISPER_CONFIG_KEYS = {
    "audio_encoder": {
        "d_model": "n_audio_state",
        "num_mel_bins": "n_mels",
        "max_source_positions": "n_audio_ctx",
        "encoder_layers": "n_audio_layer",
        "encoder_attention_heads": "n_audio_head",
    },
    "text_decoder": {
        "vocab_size": "n_vocab",
        "max_target_positions": "n_text_ctx",
        "decoder_layers": "n_text_layer",
        "decoder_attention_heads": "n_text_head",
    },
}
# From the config keys of transformers to llama.cpp's metadata keys.
LLAMA_CPP_CONFIG_KEYS = {
    "num_attention_heads": "qwen2.attention.head_count",
    "rms_norm_eps": "qwen2.attention.layer_norm_rms_epsilon",
    "rope_theta": "qwen2.rope.freq_base",
}


class ModelFiles:
    """A model directory in the published layout. In all layouts, a file's `name` is its relative path in that one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def get_path(self, name: str) -> Path:
        return self.path / name

    def has_file(self, name: str) -> bool:
        return self.get_path(name).exists()

    def read_config(self, name: str, parse: Callable[[str], Any] = json.loads) -> JsonObject:
        return read_json(self.get_path(name), parse)

    def open_component_checkpoint(self, directory: str, quantization_section: object) -> ShardedCheckpoint:
        return open_checkpoint(self.get_path(directory), quantization_section)

    def read_whisper_statistics(self) -> dict[str, Tensor]:
        """Read the mean and standard deviation with which Whisper features are normalized."""
        return read_pickled_tensors(self.get_path(WHISPER_STATISTICS_NAME))

    def find_whisper_files(self) -> WhisperFiles | None:
        """Return the Whisper model that is bundled with this one, if any."""
        directory = self.get_path("whisper")
        return WhisperFiles.from_directory(directory) if directory.is_dir() else None


class AudioCppModelFiles(ModelFiles):
    """audio.cpp's single GGUF file. A config that it does not embed is read from the same directory."""

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file.path)
        self._file = file
        family = str(file.metadata.get("audiocpp.model_spec.family", "vevo2"))
        if family != "vevo2":
            raise Refused(f"{file.path} is audio.cpp's “{family}”, not a Vevo2 model.")
        try:
            self._embedded_files = _parse_embedded_files(file.metadata)
        except (ValueError, TypeError, AttributeError) as error:
            raise Refused(f"{file.path} is damaged: its list of embedded files cannot be read.") from error

    def get_path(self, name: str) -> Path:
        return (self.path if name in self._embedded_files else self.path.parent) / name

    def has_file(self, name: str) -> bool:
        return name in self._embedded_files or super().has_file(name)

    def read_config(self, name: str, parse: Callable[[str], Any] = json.loads) -> JsonObject:
        if name in self._embedded_files:
            return parse_json(self._embedded_files[name], self.get_path(name), parse)
        return super().read_config(name, parse)

    def open_component_checkpoint(self, directory: str, quantization_section: object) -> ShardedCheckpoint:
        return self._open_namespace(AUDIO_CPP_NAMESPACES[directory])

    def read_whisper_statistics(self) -> dict[str, Tensor]:
        checkpoint = self._open_namespace("fm_whisper_stats")
        return {name: to_dense(tensor) for name, tensor in checkpoint.iter_tensors(list(checkpoint.shapes))}

    def find_whisper_files(self) -> WhisperFiles | None:
        checkpoint = self._open_namespace("whisper_weights", _convert_whisper_name)
        if not checkpoint.shapes:
            return None
        config = self.read_config(AUDIO_CPP_WHISPER_CONFIG_NAME)
        for section_name, openai_keys in WHISPER_CONFIG_KEYS.items():
            section = config.get(section_name)
            if isinstance(section, dict):
                config |= {key: section.get(openai_key) for key, openai_key in openai_keys.items()}
        for network_name in ("encoder", "decoder"):
            fc1_bias_shape = checkpoint.shapes.get(f"model.{network_name}.layers.0.fc1.bias", (1,))
            config[f"{network_name}_ffn_dim"] = fc1_bias_shape[0]
        return WhisperFiles(config, self.get_path(AUDIO_CPP_WHISPER_CONFIG_NAME), checkpoint, tokenizer_path=None)

    def _open_namespace(self, namespace: str, convert_name: Callable[[str], str] = str) -> ShardedCheckpoint:
        """Open the tensors that are named `namespace/...`."""
        prefix = f"{namespace}/"

        def convert_namespaced_name(name: str) -> str | None:
            return convert_name(name.removeprefix(prefix)) if name.startswith(prefix) else None

        return ShardedCheckpoint(self.path / namespace, [self._file], convert_namespaced_name)


class ArOnlyModelFiles(ModelFiles):
    """An AR checkpoint and its config. All other files come from the installed model with the same vocabulary size."""

    def __init__(self, path: Path, checkpoint: ShardedCheckpoint, config_overrides: JsonObject) -> None:
        super().__init__(path)
        self._checkpoint = checkpoint
        self._config_overrides = config_overrides
        self._base_directory = _find_base_model(path, checkpoint)

    def get_path(self, name: str) -> Path:
        if name == AR_CONFIG_NAME and self.path.is_dir():
            return self.path / "config.json"
        return self._base_directory / name

    def read_config(self, name: str, parse: Callable[[str], Any] = json.loads) -> JsonObject:
        config = super().read_config(name, parse)
        return config | self._config_overrides if name == AR_CONFIG_NAME else config

    def open_component_checkpoint(self, directory: str, quantization_section: object) -> ShardedCheckpoint:
        if directory == AR_DIRECTORY:
            return self._checkpoint
        return super().open_component_checkpoint(directory, quantization_section)


def open_model_files(path: Path) -> ModelFiles:
    """Detect the layout of the model at `path`, which is a directory or a GGUF file."""
    if not path.is_dir():
        return _open_gguf_model(path)
    if not (path / AR_DIRECTORY).exists() and (path / "config.json").is_file():
        quantization_section = read_json(path / "config.json").get("quantization_config")
        return ArOnlyModelFiles(path, open_checkpoint(path, quantization_section), config_overrides={})
    gguf_paths = list(path.glob("[!.]*.gguf"))
    if len(gguf_paths) == 1 and not any((path / FLOW_DIRECTORY).glob("*.safetensors")):
        return _open_gguf_model(gguf_paths[0])
    return ModelFiles(path)


def _open_gguf_model(path: Path) -> ModelFiles:
    file = GgufFile(path)
    architecture = str(file.metadata.get("general.architecture"))
    if architecture == "audiocpp":
        return AudioCppModelFiles(file)
    if architecture != "qwen2" or str(file.metadata.get("general.type")) == "adapter":
        raise Refused(
            f"{path} is neither audio.cpp's Vevo2 nor an AR model. It is an adapter, or a “{architecture}” model."
        )
    checkpoint = ShardedCheckpoint(path, [file], convert_llama_cpp_name)
    config_overrides = {
        key: file.metadata[gguf_key] for key, gguf_key in LLAMA_CPP_CONFIG_KEYS.items() if gguf_key in file.metadata
    }
    config_overrides["tie_word_embeddings"] = "lm_head.weight" not in checkpoint.shapes
    return ArOnlyModelFiles(path, checkpoint, config_overrides)


def _parse_embedded_files(metadata: JsonObject) -> dict[str, bytes]:
    """Return audio.cpp's embedded files, which it stores either as strings or as one byte array with offsets."""
    contents = [text.encode() for text in metadata.get("audiocpp.embedded_files.contents", ())]
    if not contents:
        data = metadata.get("audiocpp.embedded_files.data", ())
        offsets = metadata.get("audiocpp.embedded_files.offsets", ())
        contents = [data[start:end].tobytes() for start, end in pairwise(offsets)]
    return dict(zip(metadata.get("audiocpp.embedded_files.names", ()), contents, strict=True))


def _find_base_model(path: Path, checkpoint: ShardedCheckpoint) -> Path:
    """Return the directory of the installed model whose vocabulary size is that of the AR `checkpoint`."""
    embedding_shape = checkpoint.shapes.get("model.embed_tokens.weight", ())
    for name in filter(is_model_available, MODEL_DESCRIPTIONS):
        directory = resolve_model_path(name)
        vocab_size = read_json(directory / AR_CONFIG_NAME).get("vocab_size")
        if embedding_shape[:1] == (vocab_size,):
            return directory
    raise Refused(
        f"{path} is not a whole model, nor the AR model of one that is installed. If it is Vevo2's, get the rest "
        f"with: timbrel models get vevo2. For another model, put its files in that model's {AR_DIRECTORY} directory."
    )


def _convert_whisper_name(name: str) -> str:
    """Convert an OpenAI tensor name to that of transformers. A name in that convention is returned unchanged."""
    if name.startswith(("model.", "proj_out.")):
        return name
    return "model." + re.sub(r"mlp\.\d|\w+", lambda match: WHISPER_MODULE_NAMES.get(match[0], match[0]), name)
