"""Whisper as a service: loaded on first use, and independent of any speech model."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor

from timbrel.audio import Samples
from timbrel.layers.quantized_linear import QuantizedMatmul
from timbrel.library.hub import fetch_whisper, fetch_whisper_tokenizer
from timbrel.loader.device import DeviceConfig
from timbrel.loader.weight_loader import LoadConfig
from timbrel.models.asr.decoding import WhisperDecodingSession
from timbrel.models.asr.files import WhisperFiles
from timbrel.models.asr.model import WhisperModel
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

PARAMETER_COUNT_BY_HIDDEN_SIZE = {384: 38e6, 512: 73e6, 768: 242e6, 1024: 764e6}


class AsrService:
    """Provides the Whisper in `files` or, without them, the published Whisper whose width is `hidden_size`."""

    def __init__(
        self, hidden_size: int, files: WhisperFiles | None, device_config: DeviceConfig, language: str | None = None
    ) -> None:
        self.language = language  # None lets Whisper detect it
        self.matmul_backend = QuantizedMatmul()  # for a quantized Whisper
        self._hidden_size = hidden_size
        self._files = files
        self._load_config = LoadConfig(device_config.device, device_config.dtype, offloaded=device_config.offloads_asr)
        self._whisper: WhisperModel | None = None

    def get_whisper(self, monitor: ProgressMonitor = NULL_MONITOR) -> WhisperModel:
        """Return the Whisper model, downloading its files on first use if they are not cached."""
        if self._whisper is None:
            files = self._files or WhisperFiles.from_directory(fetch_whisper(self._hidden_size, monitor))
            if files.tokenizer_path is None:
                files = replace(files, tokenizer_path=fetch_whisper_tokenizer(self._hidden_size, monitor))
            self._whisper = WhisperModel(files, self._load_config, self.matmul_backend)
        return self._whisper


class AudioClip:
    """Up to 30 s of mono audio. Transcription and speech encoders share one pass of the Whisper encoder over it."""

    def __init__(
        self, asr: AsrService, samples: Samples, sample_rate: int, monitor: ProgressMonitor = NULL_MONITOR
    ) -> None:
        self.samples = samples
        self.sample_rate = sample_rate
        self.monitor = monitor
        self._asr = asr

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    @cached_property
    def encoder_output(self) -> Tensor:
        """The Whisper encoder's output for the clip padded to 30 s, [1500, hidden_size]."""
        return self._asr.get_whisper(self.monitor).encode_audio(self.samples, self.sample_rate, self.monitor)

    def create_decoding_session(self, language: str | None = None) -> WhisperDecodingSession:
        """Return a session in `language`, which defaults to the service's."""
        return WhisperDecodingSession(
            self._asr.get_whisper(self.monitor), self.encoder_output, language or self._asr.language, self.monitor
        )
