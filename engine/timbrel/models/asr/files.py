"""The files of a Whisper checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from timbrel.loader.config import ConfigSection
from timbrel.loader.sharded_checkpoint import ShardedCheckpoint, open_checkpoint
from timbrel.models.asr.whisper import WhisperConfig
from timbrel.utils.files import JsonObject, read_json


@dataclass(frozen=True)
class WhisperFiles:
    """A Whisper model's config, weights and tokenizer, before they are validated."""

    config: JsonObject
    config_path: Path
    checkpoint: ShardedCheckpoint
    tokenizer_path: Path | None  # None if the tokenizer is to be downloaded from the hub

    @classmethod
    def from_directory(cls, directory: Path) -> "WhisperFiles":
        config_path = directory / "config.json"
        config = read_json(config_path)
        checkpoint = open_checkpoint(directory, config.get("quantization_config"))
        return cls(config, config_path, checkpoint, directory / "tokenizer.json")

    def read_config(self) -> WhisperConfig:
        return ConfigSection(self.config_path, self.config).parse_numeric_fields(WhisperConfig)
