"""A Whisper checkpoint, loaded onto a device."""

from functools import cached_property

import torch
from torch import Tensor

from timbrel.audio import Samples
from timbrel.audio.stft import compute_whisper_mel, resample_for_whisper
from timbrel.layers.basic import Network
from timbrel.layers.quantized_linear import QuantizedMatmul, find_quantized_layers
from timbrel.loader.weight_loader import LoadConfig, load_weights
from timbrel.loader.weight_mapper import WeightMapper, raise_on_mismatch
from timbrel.models.asr.files import WhisperFiles
from timbrel.models.asr.whisper import WhisperDecoder, WhisperEncoder
from timbrel.text.tokenizer import TextTokenizer
from timbrel.utils.files import read_json
from timbrel.utils.lru_cache import LruCache
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

MAX_CACHED_TRANSCRIPTS = 4096


class WhisperModel:
    """Loads the encoder and the decoder separately, each on first use."""

    def __init__(
        self, files: WhisperFiles, load_config: LoadConfig, matmul_backend: QuantizedMatmul | None = None
    ) -> None:
        self.config = files.read_config()
        self.device = load_config.device
        self.transcript_cache = LruCache[str](MAX_CACHED_TRANSCRIPTS)  # by the digest of a window's samples
        self._files = files
        self._load_config = load_config
        self._matmul_backend = matmul_backend or QuantizedMatmul()
        self._encoder: WhisperEncoder | None = None
        self._decoder: WhisperDecoder | None = None

    @property
    def can_transcribe(self) -> bool:
        """Whether the tokenizer is available. The encoder works without it."""
        return self._files.tokenizer_path is not None and self._files.tokenizer_path.is_file()

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        path = self._files.tokenizer_path or self._files.config_path.with_name("tokenizer.json")
        return TextTokenizer(read_json(path), path)

    def get_encoder(self, monitor: ProgressMonitor = NULL_MONITOR) -> WhisperEncoder:
        if self._encoder is None:
            self._encoder = self._load_network(WhisperEncoder(self.config), monitor)
        return self._encoder

    def get_decoder(self, monitor: ProgressMonitor = NULL_MONITOR) -> WhisperDecoder:
        if self._decoder is None:
            self._decoder = self._load_network(WhisperDecoder(self.config), monitor)
        return self._decoder

    @torch.inference_mode()
    def encode_audio(self, samples: Samples, sample_rate: int, monitor: ProgressMonitor = NULL_MONITOR) -> Tensor:
        """Return the encoder output for up to 30 s of mono audio, [1500, hidden_size]."""
        waveform = resample_for_whisper(torch.from_numpy(samples), sample_rate)
        log_mel = compute_whisper_mel(waveform, self.config.num_mel_bins).to(self.device)
        encoder_output: Tensor = self.get_encoder(monitor)(log_mel, monitor.raise_if_cancelled)
        return encoder_output

    def _load_network[Module: Network](self, network: Module, monitor: ProgressMonitor) -> Module:
        monitor.report_progress("Loading Whisper")
        mapper = WeightMapper(network, self._files.checkpoint)
        # A manifest validates only the encoder, and only of a Whisper that the model bundles.
        raise_on_mismatch(mapper.checkpoint.path, mapper.find_mismatches())
        load_weights(network, mapper, self._load_config, monitor.raise_if_cancelled)
        for layer in find_quantized_layers(network):
            layer.set_backend(self._matmul_backend)
        return network
