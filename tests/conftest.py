"""Fixtures that all tests share."""

import os
import shutil
from itertools import cycle
from pathlib import Path

# The xdist workers already use every core. This must precede the import of torch, and subprocesses inherit it.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import settings

from support.lora import AR_ATTENTION, FLOW_BLOCKS, create_lora_tensors, save_adapter
from support.recorder import ReplayGraphCapturer
from support.sound import SPEECH_TRANSCRIPT
from timbrel import Engine
from timbrel.audio.reader import resample
from timbrel.audio.writer import write_audio
from timbrel.library.models import STARTER_DIRECTORY
from timbrel.runtime.cuda_graphs import CudaGraphCapturer

REPOSITORY_ROOT = Path(__file__).parents[1]

pytest_plugins = ["support.desktop"]
collect_ignore = [] if "TIMBREL_INSTALLERS" in os.environ else ["installers"]  # packaging/try runs those
os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    """An isolated `TIMBREL_HOME`. The hub's cache stays shared, so that Whisper is downloaded only once."""
    from huggingface_hub.constants import HF_HUB_CACHE

    directory = tmp_path / "Zoë 山田"
    monkeypatch.setenv("TIMBREL_HOME", str(directory))
    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
    return directory


@pytest.fixture(scope="session")
def create_graph_capturer():
    """A function that creates a graph capturer for a device: CUDA graphs on a GPU, and their emulation elsewhere."""
    return lambda device: CudaGraphCapturer() if device.type == "cuda" else ReplayGraphCapturer()


@pytest.fixture(scope="session")
def shared_engine():
    return Engine("starter", "cpu")


@pytest.fixture
def engine(shared_engine):
    """The starter, on the CPU in its default dtype, with no adapters."""
    yield shared_engine
    assert not shared_engine.busy
    shared_engine.set_adapters([])


@pytest.fixture(scope="session")
def flow_adapter(shared_engine, tmp_path_factory):
    """An adapter on the flow model."""
    tensors = create_lora_tensors(shared_engine.model, FLOW_BLOCKS, rank=16, seed=1, lora_b_std=0.01)
    return save_adapter(tmp_path_factory.mktemp("adapters") / "warm", tensors)


@pytest.fixture(scope="session")
def ar_adapter(shared_engine, tmp_path_factory):
    """An adapter on the AR model."""
    tensors = create_lora_tensors(shared_engine.model, AR_ATTENTION, rank=8, seed=2, lora_b_std=0.02)
    return save_adapter(tmp_path_factory.mktemp("adapters") / "brisk", tensors)


@pytest.fixture
def starter_copy(tmp_path):
    """A copy of the starter's directory that the test may modify."""
    return shutil.copytree(STARTER_DIRECTORY, tmp_path / "model")


@pytest.fixture(scope="session")
def asr_evaluator():
    from metrics import AsrEvaluator

    return AsrEvaluator()


@pytest.fixture(scope="session")
def recordings_directory(shared_engine, tmp_path_factory):
    """A dataset of a new speaker (John, slowed down): ten clips of mixed formats and levels, with a metadata.csv."""
    directory = tmp_path_factory.mktemp("recordings") / "Zoë's voice"
    directory.mkdir()
    transcripts = (REPOSITORY_ROOT / "packaging/lines.txt").read_text().splitlines()[:10]
    file_formats = cycle([(".wav", 48_000), (".flac", 16_000), (".mp3", 44_100)])
    speed = 0.88
    metadata_rows = []
    for index, transcript in enumerate(transcripts):
        suffix, sample_rate = next(file_formats)
        take = shared_engine.say(transcript, "john", seed=index)
        samples = resample(take.samples, speed * take.rate, sample_rate)
        gain = 0.05 + 0.1 * index
        write_audio(directory / f"{index:02}{suffix}", [samples * gain], sample_rate)
        metadata_rows.append(f"{index:02}|{transcript}\n")
    (directory / "metadata.csv").write_text("".join(metadata_rows))
    return directory


@pytest.fixture(scope="session")
def speech_path(shared_engine, tmp_path_factory):
    """John saying `SPEECH_TRANSCRIPT` in 24-bit stereo at 44.1 kHz, with a second of background noise at each end."""
    sample_rate = 44_100
    take = shared_engine.say(SPEECH_TRANSCRIPT, "john", seed=2)
    samples = np.pad(resample(take.samples, take.rate, sample_rate), sample_rate)
    stereo_samples = samples[:, None] * [1, 0.5]
    noise = np.random.default_rng(0).normal(0, 1e-4, stereo_samples.shape)
    path = tmp_path_factory.mktemp("speech") / "Zoë's take.wav"
    soundfile.write(path, stereo_samples + noise, sample_rate, "PCM_24")
    return path


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    """A tiny random-weight model with Vevo2's settings and a bundled Whisper."""
    golden_directory = REPOSITORY_ROOT / "tests/golden/data"
    model_directory = tmp_path_factory.mktemp("tiny") / "model"
    shutil.copytree(golden_directory / "model", model_directory)
    shutil.copytree(golden_directory / "whisper", model_directory / "whisper")
    return model_directory
