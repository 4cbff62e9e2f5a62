"""Reading and validating the config files of a Vevo2 model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import json5
from pydantic import AfterValidator, Field, StrictBool

from timbrel.audio.stft import MelConfig, StftConfig
from timbrel.errors import Refused
from timbrel.layers.qwen2 import Qwen2Config
from timbrel.layers.vocos import VocosConfig
from timbrel.library.catalog.vevo2 import (
    AR_DIRECTORY,
    FLOW_DIRECTORY,
    LANGUAGES,
    TIMBREL_CONFIG_NAME,
    VOCODER_DIRECTORY,
)
from timbrel.loader.config import ConfigSection, FiniteNumber, PositiveInteger
from timbrel.models.vevo2.audio_tokenizer import CocoConfig
from timbrel.models.vevo2.files import ModelFiles
from timbrel.models.vevo2.flow import FlowConfig
from timbrel.types.capabilities import CodecSpec, ModelCapabilities
from timbrel.types.request import QUALITIES, ROUTES
from timbrel.utils.validation import parse_record

UPSTREAM_CFG_SCALE = 0.2
AR_GENERATION_CONFIG_NAME = f"{AR_DIRECTORY}/generation_config.json"
SUPPORTED_QWEN2_OPTIONS = {
    "model_type": "qwen2",
    "hidden_act": "silu",
    "rope_scaling": None,
    "use_sliding_window": False,
}


def _validate_quality(quality: str | None) -> str | None:
    if quality is not None and quality not in QUALITIES:
        raise ValueError(f"must be one of {', '.join(QUALITIES)}")
    return quality


@dataclass(frozen=True)
class GenerationConfig:
    """The schema of timbrel.json: a model's generation defaults and capabilities. The defaults are Vevo2's.

    A field's key in the file is its alias, if it has one, and otherwise its name.
    """

    temperature: Annotated[FiniteNumber, Field(gt=0)] = 1.0
    flow_steps: PositiveInteger = 32
    # The preset for a request that specifies neither `quality` nor `steps`.
    quality: Annotated[str | None, AfterValidator(_validate_quality)] = None
    phase_rounds: Annotated[int, Field(alias="phase_rounds", strict=True, ge=0)] = 0
    # The frequency above which random phases replace the vocoder's.
    noise_above_hz: Annotated[FiniteNumber | None, Field(gt=0)] = None
    # If codes represent phones: one letter for each equal-sized range of the codebook.
    code_letters: Annotated[str | None, Field(alias="code_letters", min_length=1)] = None
    longest_reference_seconds: Annotated[FiniteNumber, Field(alias="longest_reference_seconds", ge=1, le=30)] = 15
    languages: tuple[str, ...] = LANGUAGES
    repetition_penalty: Annotated[FiniteNumber, Field(gt=0)] = 1.0
    trained_on_singing: Annotated[StrictBool, Field(alias="sings")] = True
    allows_derivatives: StrictBool = False  # whether its license permits modified copies


@dataclass(frozen=True)
class Vevo2Config:
    """The configs of all components of a Vevo2 model."""

    ar: Qwen2Config
    flow: FlowConfig
    content: CocoConfig
    prosody: CocoConfig
    vocoder: VocosConfig
    mel: MelConfig
    chroma: StftConfig
    use_normed_whisper: bool
    generation: GenerationConfig
    tie_word_embeddings: bool
    quantization_configs: dict[str, object]  # by component directory: the "quantization_config" value, or None

    @property
    def sample_rate(self) -> int:
        return self.mel.sample_rate

    @property
    def samples_per_code(self) -> int:
        return self.chroma.hop_size * self.content.downsample_rate

    @property
    def codes_per_second(self) -> float:
        return self.sample_rate / self.samples_per_code

    @property
    def codec(self) -> CodecSpec:
        melody_frame_rate = self.codes_per_second * self.content.downsample_rate / self.prosody.downsample_rate
        return CodecSpec(
            self.sample_rate, self.samples_per_code, self.content.codebook_size, melody_frame_rate=melody_frame_rate
        )

    @property
    def capabilities(self) -> ModelCapabilities:
        return ModelCapabilities(
            tasks=frozenset(ROUTES),
            languages=self.generation.languages,
            max_reference_seconds=self.generation.longest_reference_seconds,
            default_quality=self.generation.quality,
            trained_on_singing=self.generation.trained_on_singing,
            allows_derivatives=self.generation.allows_derivatives,
        )


def read_model_config(files: ModelFiles) -> Vevo2Config:
    """Read all of a model's config files. Raises `Refused` if one is invalid, or if they are inconsistent."""
    flow = read_section(files, f"{FLOW_DIRECTORY}/config.json")
    vocoder = read_section(files, f"{VOCODER_DIRECTORY}/config.json")
    ar = read_section(files, f"{AR_DIRECTORY}/config.json")
    content = flow["model.coco"]
    prosody = read_section(files, f"{AR_DIRECTORY}/amphion_config.json")["model.coco_style"]
    estimator = flow["model.flow_matching_transformer"]
    vocos = vocoder["model.vocos"]
    vocos.require_supported("padding", "same")
    cfg_scale = estimator.values.get("cfg_scale", UPSTREAM_CFG_SCALE)
    config = Vevo2Config(
        ar=_parse_qwen2_config(ar),
        flow=estimator.parse_numeric_fields(FlowConfig, cfg_scale=cfg_scale),
        content=_parse_coco_config(content),
        prosody=_parse_coco_config(prosody),
        vocoder=vocos.parse_numeric_fields(VocosConfig),
        mel=vocoder["preprocess"].parse_numeric_fields(MelConfig),
        chroma=flow["preprocess"].parse_numeric_fields(StftConfig),
        use_normed_whisper=bool(content.values.get("use_normed_whisper", True)),
        generation=_read_generation_config(files),
        tie_word_embeddings=ar.values.get("tie_word_embeddings") is not False,
        quantization_configs={
            AR_DIRECTORY: ar.values.get("quantization_config"),
            FLOW_DIRECTORY: flow.values.get("quantization_config"),
            VOCODER_DIRECTORY: vocoder.values.get("quantization_config"),
        },
    )
    _validate_consistency(files.path, config)
    return config


def read_section(files: ModelFiles, name: str) -> ConfigSection:
    """Read the config file `name`, which may have comments and trailing commas, as Amphion's do."""
    return ConfigSection(files.get_path(name), files.read_config(name, json5.loads))


def _parse_coco_config(section: ConfigSection) -> CocoConfig:
    return section.parse_numeric_fields(CocoConfig, **section["encoder"].values)


def _parse_qwen2_config(section: ConfigSection) -> Qwen2Config:
    # transformers 5 saves the RoPE options in a section of their own.
    rope = section["rope_parameters"] if "rope_parameters" in section.values else section
    rope.require_supported("rope_type", "default")
    for key, supported_value in SUPPORTED_QWEN2_OPTIONS.items():
        section.require_supported(key, supported_value)
    return section.parse_numeric_fields(Qwen2Config, rope_theta=rope.values.get("rope_theta"))


def _read_generation_config(files: ModelFiles) -> GenerationConfig:
    # Upstream overrides every key of generation_config.json except the repetition penalty.
    upstream_values = {
        "repetition_penalty": files.read_config(AR_GENERATION_CONFIG_NAME).get("repetition_penalty", 1.0)
    }
    timbrel_values = files.read_config(TIMBREL_CONFIG_NAME) if files.has_file(TIMBREL_CONFIG_NAME) else {}
    if "repetition_penalty" not in timbrel_values:  # validated separately, so that an error names the right file
        parse_record(GenerationConfig, upstream_values, files.get_path(AR_GENERATION_CONFIG_NAME))
    return parse_record(GenerationConfig, upstream_values | timbrel_values, files.get_path(TIMBREL_CONFIG_NAME))


def _validate_consistency(model_path: Path, config: Vevo2Config) -> None:
    """Check the constraints between config values that no tensor's shape would reveal."""
    ar = config.ar
    flow = config.flow
    mel = config.mel
    constraints = {
        "the number of mel bands": mel.num_mels == flow.mel_dim == config.vocoder.input_channels,
        "the sample rate": mel.sample_rate == config.chroma.sample_rate,
        "the mel hop size": mel.hop_size == config.vocoder.hop_size,
        "the number of samples per code": config.samples_per_code == flow.cond_scale_factor * mel.hop_size,
        "the codebook size": config.content.codebook_size == flow.cond_codebook_size,
        "the AR model's attention heads": (
            ar.hidden_size % (2 * ar.num_attention_heads) == 0 and ar.num_attention_heads % ar.num_key_value_heads == 0
        ),
        "the flow model's attention heads": flow.hidden_size % (2 * flow.num_heads) == 0,
    }
    if violations := [subject for subject, is_satisfied in constraints.items() if not is_satisfied]:
        raise Refused(f"The configs in {model_path} disagree about {' and '.join(violations)}.")
