"""Exports the trained model in Vevo2's directory layout, with a reference clip for each teacher."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save

from recipe.codes import PHONE_LETTERS
from recipe.data.teachers import TEACHERS, TeacherClient
from timbrel.audio.reader import resample
from timbrel.audio.vad import extract_leading_speech
from timbrel.audio.writer import write_audio
from timbrel.layers.basic import Network
from timbrel.library.catalog import vevo2
from timbrel.library.hub import MODEL_WEIGHTS_FILE_NAME
from timbrel.library.voices import list_built_in_voices
from timbrel.loader.weight_mapper import get_named_weights
from timbrel.models.vevo2.model import Vevo2Model
from timbrel.tasks.reference_audio import create_padded_clip
from timbrel.utils.files import read_json, write_atomically, write_json

MAX_REFERENCE_SECONDS = 8
NEW_VOICE_TRANSCRIPT = "The garden was quiet when we came home."


def save_component_weights(model: Vevo2Model, components: Sequence[str], weights_directory: Path) -> None:
    """Save each of `components` in float16, in its own subdirectory of `weights_directory`."""
    networks: dict[str, Network] = {
        vevo2.AR_DIRECTORY: model.ar,
        vevo2.FLOW_DIRECTORY: model.flow,
        vevo2.VOCODER_DIRECTORY: model.vocoder,
        vevo2.CONTENT_TOKENIZER_DIRECTORY: model.encoder.content_tokenizer,
        vevo2.PROSODY_TOKENIZER_DIRECTORY: model.encoder.get_prosody_tokenizer(),
    }
    for component in components:
        weights = get_named_weights(networks[component])
        state_dict = {name: weight.to("cpu", torch.float16, copy=True) for name, weight in weights.items()}
        with write_atomically(weights_directory / component / MODEL_WEIGHTS_FILE_NAME) as temporary_path:
            temporary_path.write_bytes(save(state_dict, {"format": "pt"}))


def export_model(
    base_model: Vevo2Model,
    weights_directory: Path,
    trained_components: Sequence[str],
    client: TeacherClient,
    output_directory: Path,
) -> None:
    """Write `model/` and `voices/` as in `assets/starter`. Components that were not trained come from `base_model`."""
    with write_atomically(output_directory) as temporary_directory:
        model_directory = temporary_directory / "model"
        shutil.copytree(base_model.path, model_directory, copy_function=shutil.copyfile)
        for component in trained_components:
            relative_path = Path(component, MODEL_WEIGHTS_FILE_NAME)
            shutil.copyfile(weights_directory / relative_path, model_directory / relative_path)
        if vevo2.AR_DIRECTORY in trained_components:
            ar_overrides = {"max_position_embeddings": base_model.config.ar.max_position_embeddings}
            _update_json(model_directory / vevo2.AR_DIRECTORY / "config.json", ar_overrides)
            timbrel_overrides = {"longest_reference_seconds": MAX_REFERENCE_SECONDS, "code_letters": PHONE_LETTERS}
            _update_json(model_directory / "timbrel.json", timbrel_overrides)
        _write_voices(base_model, client, temporary_directory / "voices")


def _update_json(path: Path, overrides: Mapping[str, object]) -> None:
    write_json(path, {**read_json(path), **overrides})


def _write_voices(model: Vevo2Model, client: TeacherClient, voices_directory: Path) -> None:
    """Write a clip and a transcript for each teacher. An existing built-in voice keeps its own."""
    voices_directory.mkdir()
    built_in_voices = {voice.name: voice for voice in list_built_in_voices()}
    for name in TEACHERS:
        if voice := built_in_voices.get(name):
            shutil.copyfile(voice.audio_path, voices_directory / voice.audio_path.name)
            transcript = voice.transcript
        else:
            _write_teacher_clip(model, client, name, voices_directory / f"{name}.flac")
            transcript = NEW_VOICE_TRANSCRIPT
        (voices_directory / f"{name}.txt").write_text(f"{transcript}\n", "utf-8")


def _write_teacher_clip(model: Vevo2Model, client: TeacherClient, teacher_name: str, path: Path) -> None:
    sample_rate = model.config.sample_rate
    output = client.synthesize_text(teacher_name, NEW_VOICE_TRANSCRIPT)
    samples = resample(output.samples, output.sample_rate, sample_rate)
    excerpt = extract_leading_speech(samples, sample_rate, MAX_REFERENCE_SECONDS)
    write_audio(path, [create_padded_clip(model, excerpt.samples).samples], sample_rate)
