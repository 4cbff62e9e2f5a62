"""Validating a Vevo2 model from its configs and tensor headers, before any weight is loaded."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import json5
import torch
from torch import Tensor

from timbrel.errors import Refused
from timbrel.layers.basic import Network
from timbrel.layers.qwen2 import Qwen2
from timbrel.layers.vocos import Vocos
from timbrel.library.catalog.vevo2 import (
    AR_DIRECTORY,
    CONTENT_TOKENIZER_DIRECTORY,
    FLOW_DIRECTORY,
    PROSODY_TOKENIZER_DIRECTORY,
    TOKENIZER_NAME,
    VOCODER_DIRECTORY,
)
from timbrel.loader.component import Component
from timbrel.loader.weight_mapper import WeightMapper, raise_on_mismatch
from timbrel.models.asr.files import WhisperFiles
from timbrel.models.asr.service import PARAMETER_COUNT_BY_HIDDEN_SIZE
from timbrel.models.asr.whisper import WhisperEncoder
from timbrel.models.vevo2.audio_tokenizer import CocoTokenizer
from timbrel.models.vevo2.config import Vevo2Config, read_model_config
from timbrel.models.vevo2.files import WHISPER_STATISTICS_NAME, ModelFiles, open_model_files
from timbrel.models.vevo2.flow import FlowMatchingModel
from timbrel.models.vevo2.tokenizer import Vevo2Tokenizer
from timbrel.types.capabilities import TextSpec
from timbrel.utils.files import JsonObject

ACTIVATION_BYTES_PER_VALUE = 120  # for each row of a flow batch and each unit of the flow model's hidden size
AR_QUANTIZATION = {"int8": "int8", "int4": "int4", "fp8": "fp8"}
# Only the AR model is faster in int4. The other components would just lose quality.
ACOUSTIC_QUANTIZATION = AR_QUANTIZATION | {"int4": "int8"}


def create_meta_networks(config: Vevo2Config) -> dict[str, Network]:
    """Create each component's network on the meta device, keyed by its directory."""
    return {
        AR_DIRECTORY: Qwen2(config.ar, config.tie_word_embeddings),
        FLOW_DIRECTORY: FlowMatchingModel(config.flow),
        VOCODER_DIRECTORY: Vocos(config.vocoder),
        CONTENT_TOKENIZER_DIRECTORY: CocoTokenizer(config.content, uses_whisper_features=True),
        PROSODY_TOKENIZER_DIRECTORY: CocoTokenizer(config.prosody, uses_whisper_features=False),
    }


class Vevo2Manifest:
    """A validated model on disk. Its networks are on the meta device, and only one model may load them.

    The constructor raises one `Refused` that lists every mismatch.
    """

    def __init__(self, path: Path) -> None:
        self.files = open_model_files(path)
        self.path = self.files.path
        self.config = read_model_config(self.files)
        self.whisper_files: WhisperFiles | None = None
        self._networks = create_meta_networks(self.config)
        self._mappers: dict[str, WeightMapper] = {}

        # Each step sets attributes, and returns its error messages or raises one.
        steps: list[Callable[[], list[str]]] = [partial(self._map_weights, directory) for directory in self._networks]
        steps += [self._load_tokenizer, self._load_whisper_statistics, self._find_bundled_whisper]
        mismatches: list[str] = []
        for step in steps:
            try:
                mismatches += step()
            except Refused as error:
                mismatches.append(str(error))
        raise_on_mismatch(path, mismatches)
        self.components = {component.name: component for component in self._describe_components()}

    @property
    def is_repackaged(self) -> bool:
        return type(self.files) is not ModelFiles

    @property
    def text_spec(self) -> TextSpec:
        return TextSpec(self.config.generation.languages, self.vocabulary.encode)

    @property
    def asr_parameter_count(self) -> float:
        return PARAMETER_COUNT_BY_HIDDEN_SIZE.get(self.config.content.whisper_dim, 0)

    @property
    def activation_bytes_per_row(self) -> int:
        return self.config.flow.hidden_size * ACTIVATION_BYTES_PER_VALUE

    def read_component_config(self, component: Component) -> JsonObject:
        return self.files.read_config(f"{component.directory}/config.json", json5.loads)

    def _describe_components(self) -> list[Component]:
        def create_component(name: str, directory: str, **options: Any) -> Component:
            return Component(name, directory, self._networks[directory], self._mappers[directory], **options)

        return [
            create_component(
                "AR",
                AR_DIRECTORY,
                layer_count=self.config.ar.num_hidden_layers,
                is_adaptable=True,
                is_trainable=True,
                adapter_root="model.",
                quantization=AR_QUANTIZATION,
            ),
            create_component(
                "flow",
                FLOW_DIRECTORY,
                layer_count=self.config.flow.num_layers,
                is_adaptable=True,
                is_trainable=True,
                adapter_root="diff_estimator.",
                quantization=ACOUSTIC_QUANTIZATION,
            ),
            create_component(
                "vocoder",
                VOCODER_DIRECTORY,
                layer_count=self.config.vocoder.num_layers,
                is_adaptable=True,
                quantization=ACOUSTIC_QUANTIZATION,
            ),
            create_component("content", CONTENT_TOKENIZER_DIRECTORY),
            create_component("prosody", PROSODY_TOKENIZER_DIRECTORY),
        ]

    def _map_weights(self, directory: str) -> list[str]:
        checkpoint = self.files.open_component_checkpoint(directory, self.config.quantization_configs.get(directory))
        self._mappers[directory] = WeightMapper(self._networks[directory], checkpoint)
        return self._mappers[directory].find_mismatches()

    def _load_tokenizer(self) -> list[str]:
        self.vocabulary = Vevo2Tokenizer(
            self.files.read_config(TOKENIZER_NAME),
            self.files.get_path(TOKENIZER_NAME),
            self.config.ar.vocab_size,
            self.config.content.codebook_size,
            self.config.prosody.codebook_size,
        )
        return []

    def _load_whisper_statistics(self) -> list[str]:
        whisper_dim = self.config.content.whisper_dim
        statistics: dict[str, Tensor] = {"mean": torch.zeros(whisper_dim), "std": torch.ones(whisper_dim)}
        if self.config.use_normed_whisper:
            statistics = self.files.read_whisper_statistics()
        if any(name not in statistics or statistics[name].shape != (whisper_dim,) for name in ("mean", "std")):
            path = self.files.get_path(WHISPER_STATISTICS_NAME)
            return [f"{path} must contain “mean” and “std”, each of shape [{whisper_dim}]."]
        self.whisper_statistics = (statistics["mean"].float(), statistics["std"].float())
        return []

    def _find_bundled_whisper(self) -> list[str]:
        self.whisper_files = self.files.find_whisper_files()
        if self.whisper_files is None:
            return []
        config = self.whisper_files.read_config()
        whisper_dim = self.config.content.whisper_dim
        if config.d_model != whisper_dim:
            return [
                f"{self.whisper_files.config_path}: “d_model” is {config.d_model}, but “whisper_dim” is {whisper_dim}."
            ]
        return WeightMapper(WhisperEncoder(config), self.whisper_files.checkpoint).find_mismatches()
