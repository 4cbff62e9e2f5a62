"""Encodes audio into Vevo2's content-style codes, prosody codes and mel."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

from timbrel.audio import Samples
from timbrel.audio.chroma import compute_chroma, stretch_chroma
from timbrel.audio.pitch_shift import shift_pitch
from timbrel.audio.stft import compute_mel
from timbrel.models.asr.service import AudioClip
from timbrel.models.vevo2.audio_tokenizer import CocoTokenizer
from timbrel.models.vevo2.config import Vevo2Config
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor


class Vevo2Encoder:
    """Implements `SpeechEncoder`. Content-style codes come from Whisper features and chroma; prosody from chroma."""

    def __init__(
        self,
        config: Vevo2Config,
        content_tokenizer: CocoTokenizer,
        load_prosody_tokenizer: Callable[[ProgressMonitor], CocoTokenizer],
        whisper_statistics: tuple[Tensor, Tensor],
    ) -> None:
        self.content_tokenizer = content_tokenizer
        codebook = content_tokenizer.codebook
        self.fingerprint = hashlib.sha256(codebook.cpu().numpy().tobytes()).hexdigest()[:16]
        self.whisper_mean, self.whisper_std = (statistic.to(codebook.device) for statistic in whisper_statistics)
        self._config = config
        self._device = codebook.device
        self._load_prosody_tokenizer = load_prosody_tokenizer
        self._prosody_tokenizer: CocoTokenizer | None = None

    def get_prosody_tokenizer(self, monitor: ProgressMonitor = NULL_MONITOR) -> CocoTokenizer:
        """Return the prosody tokenizer, loading it on first use."""
        if self._prosody_tokenizer is None:
            self._prosody_tokenizer = self._load_prosody_tokenizer(monitor)
        return self._prosody_tokenizer

    def encode_speech(self, clip: AudioClip, semitones: int | None = None) -> list[int]:
        # Whisper is launched first, so that the GPU runs it while the CPU computes the chromagram.
        features = self.compute_whisper_features(clip)
        chromagram = self.compute_chroma(clip.samples, self.content_tokenizer.config.chromagram_dim, semitones)
        codes: list[int] = self.content_tokenizer(chromagram, features).tolist()
        return codes

    def encode_melody(self, clip: AudioClip, semitones: int | None = None, seconds: float | None = None) -> list[int]:
        tokenizer = self.get_prosody_tokenizer(clip.monitor)
        chromagram = self.compute_chroma(clip.samples, tokenizer.config.chromagram_dim, semitones, seconds)
        codes: list[int] = tokenizer(chromagram).tolist()
        return codes

    def extract_features(self, samples: Samples) -> Tensor:
        """Return the normalized log-mel, [frames, mel_dim]."""
        return compute_mel(torch.from_numpy(samples), self._config.mel).to(self._device)

    def compute_whisper_features(self, clip: AudioClip) -> Tensor:
        """Return the normalized Whisper encoder output that covers `clip`, [frames, whisper_dim]."""
        frame_count = len(clip.samples) // self._config.chroma.hop_size
        return (clip.encoder_output[:frame_count] - self.whisper_mean) / self.whisper_std

    def compute_chroma(
        self, samples: Samples, bin_count: int, semitones: int | None = None, seconds: float | None = None
    ) -> Tensor:
        """Return the [frames, bin_count] chromagram, shifted by `semitones` and stretched to `seconds`."""
        sample_rate = self._config.sample_rate
        shifted = samples if semitones is None else shift_pitch(samples, sample_rate, semitones)
        chromagram = compute_chroma(torch.from_numpy(shifted), self._config.chroma, bin_count)
        if seconds is not None:
            chromagram = stretch_chroma(chromagram, seconds / (len(samples) / sample_rate))
        return chromagram.to(self._device)
