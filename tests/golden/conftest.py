"""The golden set's model and inputs. `TIMBREL_GOLDEN` selects another set with the layout of `data/`."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from timbrel.audio.pitch import PITCH_SAMPLE_RATE, track_pitch
from timbrel.audio.reader import read_audio
from timbrel.loader.device import DeviceConfig
from timbrel.models.asr.service import AudioClip
from timbrel.models.vevo2.manifest import Vevo2Manifest
from timbrel.models.vevo2.model import Vevo2Model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
CLIP_NAMES = ("source", "reference")


@pytest.fixture(scope="session")
def golden_directory():
    return Path(os.environ.get("TIMBREL_GOLDEN") or Path(__file__).parent / "data")


@pytest.fixture(scope="session")
def cases(golden_directory):
    return json.loads((golden_directory / "cases.json").read_bytes())


@pytest.fixture(scope="session", params=DEVICES)
def model(request, golden_directory, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("golden") / "model"
    # The set may be read-only, so the copy must not keep its permissions.
    shutil.copytree(golden_directory / "model", model_directory, copy_function=shutil.copyfile)
    model_directory.chmod(0o755)
    shutil.copytree(golden_directory / "whisper", model_directory / "whisper", copy_function=shutil.copyfile)
    torch.backends.cudnn.allow_tf32 = False
    return Vevo2Model(Vevo2Manifest(model_directory), DeviceConfig(torch.device(request.param), torch.float32))


@pytest.fixture(scope="session")
def read_golden_audio(golden_directory):
    return lambda name, sample_rate: read_audio(golden_directory / "audio" / f"{name}.wav", sample_rate, max_seconds=30)


@pytest.fixture(scope="session")
def clips(model, read_golden_audio):
    sample_rate = model.config.sample_rate
    return {name: AudioClip(model.asr, read_golden_audio(name, sample_rate), sample_rate) for name in CLIP_NAMES}


@pytest.fixture(scope="session")
def f0_tracks(read_golden_audio):
    return {name: track_pitch(read_golden_audio(name, PITCH_SAMPLE_RATE)) for name in CLIP_NAMES}
