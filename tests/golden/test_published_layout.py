"""The loader against the names, shapes and configs of the published Vevo2, which is too large to test with."""

import json
from pathlib import Path

import pytest

from timbrel.library.catalog.vevo2 import (
    AR_DIRECTORY,
    CONTENT_TOKENIZER_DIRECTORY,
    FLOW_DIRECTORY,
    PROSODY_TOKENIZER_DIRECTORY,
    VEVO2,
    VOCODER_DIRECTORY,
)
from timbrel.library.hub import MODEL_WEIGHTS_FILE_NAME, WHISPER_BY_HIDDEN_SIZE
from timbrel.loader.weight_mapper import get_named_weights
from timbrel.models.asr.whisper import WhisperConfig, WhisperDecoder, WhisperEncoder
from timbrel.models.vevo2.config import read_model_config, read_section
from timbrel.models.vevo2.files import ModelFiles
from timbrel.models.vevo2.manifest import create_meta_networks
from timbrel.models.vevo2.published_config import VEVO2_CONFIGS

VEVO2_REPOSITORY = "RMSnow/Vevo2"
WHISPER_REPOSITORY = "openai/whisper-medium"
REPOSITORIES = json.loads(Path(__file__).with_name("published-layout.json").read_bytes())["repos"]
VEVO2_FILES = REPOSITORIES[VEVO2_REPOSITORY]["files"]
WHISPER_FILES = {f"whisper/{name}": file for name, file in REPOSITORIES[WHISPER_REPOSITORY]["files"].items()}
PUBLISHED_FILES = VEVO2_FILES | WHISPER_FILES
COMPONENT_DIRECTORIES = [
    AR_DIRECTORY,
    FLOW_DIRECTORY,
    VOCODER_DIRECTORY,
    CONTENT_TOKENIZER_DIRECTORY,
    PROSODY_TOKENIZER_DIRECTORY,
    "whisper",
]


def parse_configs(directory, configs_by_path):
    """Write the config files to `directory`, and return the model config and the Whisper config read from there."""
    for relative_path, config in configs_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(config))
    files = ModelFiles(directory)
    whisper_config = read_section(files, "whisper/config.json").parse_numeric_fields(WhisperConfig)
    return read_model_config(files), whisper_config


def get_weight_shapes(network):
    return {name: list(weight.shape) for name, weight in get_named_weights(network).items()}


@pytest.fixture
def published_configs(tmp_path):
    configs_by_path = {path: file["content"] for path, file in PUBLISHED_FILES.items() if "content" in file}
    return parse_configs(tmp_path / "published", configs_by_path)


@pytest.mark.parametrize("component_directory", COMPONENT_DIRECTORIES)
def test_weight_names_and_shapes_match_published_checkpoint(published_configs, component_directory):
    model_config, whisper_config = published_configs
    networks = create_meta_networks(model_config) | {"whisper": WhisperEncoder(whisper_config)}
    network = networks[component_directory]
    checkpoint = PUBLISHED_FILES[f"{component_directory}/{MODEL_WEIGHTS_FILE_NAME}"]
    published_shapes = checkpoint["tensors"]
    unused_names = {name for name in published_shapes if name.startswith(tuple(checkpoint["unused_prefixes"]))}
    expected_shapes = {name: shape for name, shape in published_shapes.items() if name not in unused_names}
    assert get_weight_shapes(network) == expected_shapes
    assert {name for name in published_shapes if name.startswith(network.unused_prefixes)} == unused_names


def test_whisper_encoder_and_decoder_cover_checkpoint(published_configs):
    _, whisper_config = published_configs
    shapes = get_weight_shapes(WhisperEncoder(whisper_config)) | get_weight_shapes(WhisperDecoder(whisper_config))
    assert shapes == WHISPER_FILES[f"whisper/{MODEL_WEIGHTS_FILE_NAME}"]["tensors"]


@pytest.mark.parametrize(
    ("repository", "name"),
    [(VEVO2, VEVO2_REPOSITORY), (WHISPER_BY_HIDDEN_SIZE[1024], WHISPER_REPOSITORY)],
    ids=["vevo2", "whisper"],
)
def test_download_is_pinned_to_published_revision(repository, name):
    assert (repository.name, repository.revision) == (name, REPOSITORIES[name]["revision"])


def test_download_includes_every_checkpoint():
    assert {path for path in VEVO2_FILES if path.endswith(MODEL_WEIGHTS_FILE_NAME)} <= set(VEVO2.files)


def test_benchmark_model_uses_published_configs(published_configs, tmp_path):
    assert parse_configs(tmp_path / "bench", VEVO2_CONFIGS) == published_configs
