"""Speech metrics: word error rate by Whisper small, speaker similarity by Resemblyzer, and quality by DNSMOS."""

import os
import subprocess
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import torch
from whisper_normalizer.english import EnglishTextNormalizer

from timbrel.audio.loudness import REFERENCE_RMS, compute_rms
from timbrel.audio.reader import downmix_to_mono, read_audio, resample
from timbrel.audio.writer import write_audio
from timbrel.library.hub import fetch_whisper
from timbrel.loader.device import resolve_device_config
from timbrel.loader.weight_loader import LoadConfig
from timbrel.models.asr.decoding import WhisperDecodingSession
from timbrel.models.asr.files import WhisperFiles
from timbrel.models.asr.model import WhisperModel
from timbrel.take import Take
from timbrel.utils.progress import NULL_MONITOR

TEST_SENTENCES_PATH = Path(__file__).with_name("sentences.txt")
TEST_SENTENCES = TEST_SENTENCES_PATH.read_text("utf-8").splitlines()
WHISPER_SMALL_HIDDEN_SIZE = 768
EVALUATION_SAMPLE_RATE = 16_000
PAUSE_SAMPLES = 3_200
MAX_ASR_GROUP_SECONDS = 24.0
MAX_REFERENCE_SECONDS = 60


class AsrEvaluator:
    """Measures intelligibility with Whisper small, which is downloaded on first use."""

    def __init__(self) -> None:
        device_config = resolve_device_config("auto", "auto")
        files = WhisperFiles.from_directory(fetch_whisper(WHISPER_SMALL_HIDDEN_SIZE, NULL_MONITOR))
        self._whisper = WhisperModel(files, LoadConfig(device_config.device, device_config.dtype))
        self.normalize_text = EnglishTextNormalizer()

    @torch.inference_mode()
    def transcribe(self, take: Take) -> str:
        encoder_output = self._whisper.encode_audio(downmix_to_mono(take.samples), take.rate)
        return WhisperDecodingSession(self._whisper, encoder_output, "en").transcribe()

    def compute_wer(self, references: list[str], hypotheses: list[str]) -> float:
        """Return the word error rate over all pairs, after Whisper's English text normalization."""
        return jiwer.wer(list(map(self.normalize_text, references)), list(map(self.normalize_text, hypotheses)))

    def compute_batched_wer(self, texts: list[str], takes: list[Take]) -> float:
        """Return the word error rate of `takes`. Concatenating them to fill Whisper's window is three times as fast."""
        text_groups: list[list[str]] = []
        take_groups: list[list[Take]] = []
        group_seconds = 0.0
        for text, take in zip(texts, takes, strict=True):
            if not take_groups or group_seconds + take.seconds > MAX_ASR_GROUP_SECONDS:
                text_groups.append([])
                take_groups.append([])
                group_seconds = 0.0
            text_groups[-1].append(text)
            take_groups[-1].append(take)
            group_seconds += take.seconds
        references = [" ".join(group) for group in text_groups]
        hypotheses = [self.transcribe(_concatenate_takes(group)) for group in take_groups]
        return self.compute_wer(references, hypotheses)


def compute_speaker_similarity(reference_paths: list[Path], takes: list[Take]) -> float:
    """Return the mean cosine similarity of `takes` to the mean speaker embedding of `reference_paths`."""
    sample_rate = takes[0].rate
    with tempfile.TemporaryDirectory() as reference_directory, tempfile.TemporaryDirectory() as take_directory:
        for index, path in enumerate(reference_paths):
            samples = read_audio(path, sample_rate, MAX_REFERENCE_SECONDS)
            write_audio(Path(reference_directory, f"{index}.wav"), [samples], sample_rate)
        for index, take in enumerate(takes):
            take.save(Path(take_directory, f"{index}.wav"))
        (similarity,) = _run_metric_script("speaker_similarity.py", reference_directory, take_directory)
    return similarity


def compute_dnsmos(takes: list[Take]) -> tuple[float, float]:
    """Return the DNSMOS overall and P.808 scores. The takes are concatenated, because its window is 9 s long."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "takes.wav")
        _concatenate_takes(takes).save(path)
        overall_score, p808_score = _run_metric_script("dnsmos.py", str(path))
    return overall_score, p808_score


def _concatenate_takes(takes: list[Take]) -> Take:
    """Concatenate `takes` at `EVALUATION_SAMPLE_RATE`, each at the same RMS and followed by a pause."""
    waveforms = []
    for take in takes:
        gain = REFERENCE_RMS / compute_rms(take.samples)
        waveform = resample(take.samples * gain, take.rate, EVALUATION_SAMPLE_RATE)
        waveforms.append(np.pad(waveform, (0, PAUSE_SAMPLES)))
    return Take(np.concatenate(waveforms), EVALUATION_SAMPLE_RATE, 0)


def _run_metric_script(script_name: str, *arguments: str) -> list[float]:
    """Run a sibling script in its own uv environment, and return the numbers that it prints."""
    script_path = Path(__file__).with_name(script_name)
    command = [os.environ.get("UV", "uv"), "run", "--quiet", "--script", str(script_path), *arguments]
    result = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return [float(value) for value in result.stdout.split()]
