"""The data that a released version stored still opens, with the same values."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import soundfile

from timbrel import History, Project
from timbrel.library.datasets import TrainingWorkspace
from timbrel.library.stacks import import_stack
from timbrel.library.voices import load_named_voice
from timbrel.types.stack import StackEntry
from timbrel.utils.progress import NULL_MONITOR
from timbrel_app.gui.state import WindowState, load_state, save_state

pytestmark = pytest.mark.usefixtures("released_files")

MODEL_FINGERPRINT = "717e92d894fff7f3"
DEEPER_STACK_DIGEST = "17ef3a3f19281993ab65b7849d26c3861cc9628b67392361aaf89ce8901ffc46"
BEDTIME_STACK_DIGEST = "36c8e6e311884713eccaeacff6e50d8b5ba35395fa171b2c59b4a45d172c5e5f"
SCRIPT_DIGEST = "ce3d0255395241f2dd157da9b554ddffeed4d74484397fe2ba5d1d2d8ea73fef"
DEEPER_ENTRIES = (StackEntry("built-in:deeper", 0.7, True),)
BEDTIME_ENTRIES = (StackEntry("library:anna", 0.8, True), StackEntry("built-in:storyteller", 0.5, True))
JOHN_TRANSCRIPT = "The old boat lay on the sand beside the wall."
ANNA_TRANSCRIPT = "there is invitation in the air and success in all his wide horizon."
GRUFF_TRANSCRIPT = "If a layman in giving baptism poor the water before saying the words is the child baptized."


def get_adapter_strengths(adapters):
    """Map the directory name of each adapter in a `--json` list to its strength."""
    return {Path(adapter["path"]).name: adapter["strength"] for adapter in adapters}


def test_history_lists_both_takes(run_json, data_directory):
    assert run_json("history", "list")["takes"] == [
        {
            "number": 2,
            "made": 1799564517.1028025,
            "file": str(data_directory / "history/takes/Good-night-e7710f77.wav"),
            "seconds": 1.04,
            "route": "say",
            "title": "Good night.",
            "voice": "anna",
            "stack": "anna 0.8, Storyteller 0.5",
            "seed": 8,
            "starred": False,
            "handed_out": False,
        },
        {
            "number": 1,
            "made": 1799564493.3787353,
            "file": str(data_directory / "history/takes/The-lamp-is-lit-a1c6caaa.wav"),
            "seconds": 1.64,
            "route": "say",
            "title": "The lamp is lit.",
            "voice": "john",
            "stack": "Deeper 0.7",
            "seed": 7,
            "starred": True,
            "handed_out": False,
        },
    ]


def test_history_search_and_star_filter_match_stored_takes():
    assert [take.number for take in History().takes("storyteller NIGHT")] == [2]
    assert [take.number for take in History().takes(starred=True)] == [1]


@pytest.mark.parametrize(
    ("number", "text", "seed", "transcript", "entries", "adapter_names", "stack_digest"),
    [
        (1, "The lamp is lit.", 7, JOHN_TRANSCRIPT, DEEPER_ENTRIES, ("Deeper",), DEEPER_STACK_DIGEST),
        (2, "Good night.", 8, ANNA_TRANSCRIPT, BEDTIME_ENTRIES, ("anna", "Storyteller"), BEDTIME_STACK_DIGEST),
    ],
    ids=["built-in adapter", "trained adapter"],
)
def test_history_recipe_has_request_and_stack(number, text, seed, transcript, entries, adapter_names, stack_digest):
    recipe = History().recipe(number)
    assert (recipe.request.text, recipe.request.seed, recipe.request.route) == (text, seed, "say")
    assert (recipe.request.speed, recipe.request.split_first_sentence) == (1.0, True)
    assert (recipe.request.voice.transcript, recipe.request.style.transcript) == (transcript, transcript)
    assert (recipe.adapters, recipe.adapter_names, recipe.stack_digest) == (entries, adapter_names, stack_digest)
    assert (recipe.model, recipe.model_fingerprint) == ("starter", MODEL_FINGERPRINT)
    assert (recipe.device, recipe.dtype) == ("CPU · float32", "auto")


@pytest.mark.network
@pytest.mark.parametrize(("number", "text"), [(1, "The lamp is lit."), (2, "Good night.")])
def test_take_with_adapters_regenerates(engine, tmp_path, number, text):
    take = engine.again(number)  # raises `Refused` if the model's fingerprint or the stack's digest differs
    stored_samples, stored_rate = soundfile.read(History().take(number).file, dtype="float32")
    assert take.rate == stored_rate
    if engine.placement.description == History().recipe(number).device:
        # Phase reconstruction amplifies the rounding differences between CPUs, so compare the level envelopes.
        assert len(take.samples) == len(stored_samples)
        frame_size = take.rate // 25
        levels = take.samples.reshape(-1, frame_size).std(axis=1)
        stored_levels = stored_samples.reshape(-1, frame_size).std(axis=1)
        np.testing.assert_allclose(levels, stored_levels, atol=0.05 * stored_levels.max())
    take.save(tmp_path / "take.wav")
    assert engine.transcribe(tmp_path / "take.wav").lower().strip(".!") == text.lower().strip(".")


def test_project_has_lines_and_selected_takes(run_json, data_directory):
    (project_directory,) = (data_directory / "projects").iterdir()
    lines = run_json("script", project_directory, "--list")["lines"]
    assert [(line["number"], line["speaker"], line["text"], line["chapter"], line["state"]) for line in lines] == [
        (1, "Narrator", "One", "One", "done"),
        (2, "Anna", "Did you shut the gate, Siobhan?", None, "done"),
        (3, "Bob", "I thought you did.", None, "done"),
        (4, "Anna", "Then look.", None, "done"),
    ]
    assert [line["takes"] for line in lines] == [1, 2, 1, 1]
    assert [line["take"] for line in lines] == [
        {"file": str(project_directory / "takes/12f5f988238ca1c6.flac"), "seconds": 0.52, "seed": 825690114},
        {"file": str(project_directory / "takes/1c657068d15bd05f.flac"), "seconds": 2.56, "seed": 330150897},
        {"file": str(project_directory / "takes/727df3583ea2ce61.flac"), "seconds": 1.16, "seed": 60380909},
        {"file": str(project_directory / "takes/85cdb9925abbc82b.flac"), "seconds": 1.24, "seed": 778504017},
    ]


def test_project_keeps_unselected_take(run_json, released_files):
    line = run_json("script", released_files / "scene.txt", "--take", "2=1", "--list")["lines"][1]
    assert (line["state"], line["take"]["seconds"], line["take"]["seed"]) == ("done", 2.36, 72103366)


def test_project_has_cast_and_pronunciations(released_files):
    settings = Project.open(released_files / "scene.txt").settings
    assert (settings.title, settings.model, settings.seed) == ("scene", "starter", 1)
    assert settings.pronunciations == {"Siobhan": "shiv awn"}
    assert {speaker: (role.voice, role.stack, role.stack_name) for speaker, role in settings.speakers.items()} == {
        "Narrator": ("linda", (), ""),
        "Anna": ("cori", BEDTIME_ENTRIES, "Bedtime"),
        "Bob": ("Gruff", (), ""),
    }


def test_reopening_unchanged_script_does_not_import_it_again(released_files, data_directory):
    project = Project.open(released_files / "scene.txt")
    assert [line.state for line in project.lines] == ["done"] * 4
    (database_path,) = data_directory.glob("projects/*/project.db")
    with closing(sqlite3.connect(database_path)) as database:
        (settings_json,) = database.execute("SELECT content FROM settings").fetchone()
    assert json.loads(settings_json)["source_digest"] == SCRIPT_DIGEST


def test_reopening_edited_script_keeps_finished_lines(released_files):
    script_path = released_files / "scene.txt"
    script_path.write_text(script_path.read_text() + "Bob: It is shut.\n")
    assert [line.state for line in Project.open(script_path).lines] == ["done", "done", "done", "done", "waiting"]


def test_project_exports_stored_takes(released_files, tmp_path):
    Project.open(released_files / "scene.txt").export(tmp_path / "scene.wav")
    speech_seconds = 0.52 + 2.56 + 1.16 + 1.24
    pause_seconds = 0.9 + 0.35 + 0.35
    assert soundfile.info(tmp_path / "scene.wav").duration == pytest.approx(speech_seconds + pause_seconds, abs=0.4)


def test_saved_voice_is_listed(run_json):
    (voice,) = [voice for voice in run_json("voices", "list") if not voice["built_in"]]
    assert (voice["name"], voice["transcript"]) == ("Gruff", GRUFF_TRANSCRIPT)
    assert get_adapter_strengths(voice["adapters"]) == {"deeper": 0.7}


def test_saved_voice_has_stack_and_model_fingerprint():
    voice = load_named_voice("gruff")
    assert (voice.stack, voice.stack_model_fingerprint, voice.style) == (DEEPER_ENTRIES, MODEL_FINGERPRINT, None)


def test_saved_voice_speaks(engine):
    take = engine.say("Then look.", "Gruff", seed=1, steps=1)
    assert take.seconds > 0.3
    assert not take.warnings


def test_saved_stack_is_listed(run_json):
    (stack,) = run_json("stacks", "list")
    assert (stack["name"], stack["key"]) == ("Bedtime", 1)
    assert get_adapter_strengths(stack["adapters"]) == {"anna": 0.8, "storyteller": 0.5}


def test_exported_stack_imports_with_same_digest(engine, released_files, tmp_path, monkeypatch):
    monkeypatch.setenv("TIMBREL_HOME", str(tmp_path / "empty"))
    stack = import_stack(released_files / "bedtime.zip")
    engine.set_adapters(stack.adapters)
    assert (stack.name, engine.stack.digest) == ("Bedtime", BEDTIME_STACK_DIGEST)


def test_trained_adapter_is_listed(run_json, data_directory):
    assert run_json("adapters", "list", "anna") == [
        {
            "name": "anna",
            "description": "A voice trained on 0.9 minutes of speech.",
            "path": str(data_directory / "adapters/anna"),
        }
    ]


def test_trained_adapter_loads_with_its_voice(engine):
    adapter = engine.load_adapter("anna")
    assert (adapter.name, adapter.notes, adapter.voice.transcript) == ("anna", (), ANNA_TRANSCRIPT)


def test_training_record_has_consent(released_files):
    assert TrainingWorkspace(released_files / "recordings").has_consent


@pytest.mark.network
def test_training_record_caches_transcriptions(engine, released_files, data_directory):
    (cache_path,) = data_directory.glob("training/*/heard-11f88cb5210eae88.json")
    stored_cache = json.loads(cache_path.read_bytes())
    *_, dataset = engine.iter_preprocessing(released_files / "recordings", NULL_MONITOR)
    assert dataset.clips[0].text == "You'll never dig it out of the astor library."
    assert sorted(path.name for path in cache_path.parent.iterdir()) == ["consent.json", cache_path.name, "sample.wav"]
    # The keys are hashes of decoded samples, so another build of the Opus decoder may add entries.
    assert json.loads(cache_path.read_bytes()).items() >= stored_cache.items()


def test_window_state_has_stored_values():
    state = load_state(WindowState())
    assert (state.voice, state.seed, state.model, state.page, state.theme) == ("john", 41, "starter", "say", "system")
    assert state.geometry.startswith("AdnQywADAAAA")
    assert state.stack == [
        StackEntry("library:anna", 0.6, True),
        StackEntry("built-in:announcer", 1.0, False),
        StackEntry("built-in:brighter", 1.0, False),
        StackEntry("built-in:deeper", 1.0, False),
        StackEntry("built-in:storyteller", 1.0, False),
    ]


def test_window_state_preserves_every_released_key(data_directory):
    """Each value differs from its default, because a key that is dropped would come back as the default."""
    state_path = data_directory / "window.json"
    stored_state = json.loads(state_path.read_bytes()) | {
        "text": "Hello.",
        "lyrics": "La la.",
        "model": "vevo2",
        "page": "sing",
        "project": "scene-2976c244",
        "serving": True,
        "quality": "draft",
        "other_racks": {"starter": [{"path": "built-in:deeper", "strength": -0.5, "enabled": False}]},
        "speak_on_change": True,
        "library_shown": True,
        "setup_seen": "cuda",
        "theme": "dark",
    }
    state_path.write_text(json.dumps(stored_state))
    state = load_state(WindowState())
    state_path.unlink()
    save_state(state)
    saved_state = json.loads(state_path.read_bytes())
    assert {key: saved_state[key] for key in stored_state} == stored_state
