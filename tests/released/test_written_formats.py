"""What Timbrel writes has the keys that the released version wrote. A round trip cannot detect a renamed key."""

import json
import sqlite3
import zipfile
from contextlib import closing

import pytest
import soundfile
from safetensors import safe_open

from timbrel import Project
from timbrel.library.datasets import TrainingClip, TrainingWorkspace

VOICE_CLIP_KEYS = {"transcript", "tokenizer", "codes"}
STACK_ENTRY = {"path": "built-in:deeper", "strength": 0.7, "enabled": True}
MODEL_FINGERPRINT = "717e92d894fff7f3"


def read_rows(database_path, table):
    with closing(sqlite3.connect(database_path)) as database:
        database.row_factory = sqlite3.Row
        assert database.execute("PRAGMA user_version").fetchone()[0] == 1
        return [dict(row) for row in database.execute(f"SELECT * FROM {table}")]


def read_json(path):
    return json.loads(path.read_bytes())


def test_history_row_keys(engine, data_directory):
    engine.set_adapters([("deeper", 0.7)])
    engine.say("Oh.", "john", seed=1, steps=1, keep=True)
    (row,) = read_rows(data_directory / "history/history.db", "takes")
    assert set(row) == set(
        "number made file seconds route title voice stack seed starred handed_out inputs words recipe".split()
    )
    recipe = json.loads(row["recipe"])
    assert set(recipe) == set(
        "request voice adapters adapter_names stack_digest model model_fingerprint device dtype source".split()
    )
    assert recipe["adapters"] == [STACK_ENTRY]
    assert set(recipe["request"]) == set(
        "text voice voice_text seed steps quality route source source_text style style_text with_style singing "
        "pitch speed duration within streamed language".split()
    )
    assert set(recipe["request"]["voice"]) == set(recipe["request"]["style"]) == VOICE_CLIP_KEYS | {"input"}


def test_project_row_keys(engine, data_directory):
    project = Project.of_text("[pronounce Oh = owe]\n\nOh.")
    project.cast("Narrator", voice="john", stack="deeper")
    project.configure(steps=1)
    engine.narrate(project)
    (database_path,) = data_directory.glob("projects/*/project.db")

    (settings_row,) = read_rows(database_path, "settings")
    settings = json.loads(settings_row["content"])
    assert set(settings) == set(
        "title source source_digest declared cast pronunciations model quality steps seed".split()
    )
    assert settings["declared"] == {"pronounce Oh": "owe"}
    assert settings["cast"]["Narrator"] == {
        "voice": "john",
        "stack": [STACK_ENTRY | {"strength": 1.0}],
        "stack_name": "deeper",
        "speed": 1.0,
    }

    (line,) = read_rows(database_path, "lines")
    assert set(line) == set(
        "id number written text speaker chapter pause speed start end within chosen chosen_for failure "
        "failed_for".split()
    )
    assert set(json.loads(line["written"])) == {"text", "speaker", "chapter", "pause", "speed", "start", "end"}

    (take,) = read_rows(database_path, "takes")
    assert set(take) == set("id line file seconds text voice stack seed recipe fault heard differs".split())


def test_saved_voice_keys(engine, data_directory):
    engine.save_voice("Gruff", "john", style="linda", adapters=[("deeper", 0.7)])
    with zipfile.ZipFile(data_directory / "voices/gruff-fca920db.zip") as archive:
        assert set(archive.namelist()) == {"timbrel-voice.json", "timbre.flac", "style.flac"}
        manifest = json.loads(archive.read("timbrel-voice.json"))
    assert set(manifest.pop("timbre")) == set(manifest.pop("style")) == VOICE_CLIP_KEYS
    assert manifest == {"format": 1, "name": "Gruff", "stack": [STACK_ENTRY], "stack_for": MODEL_FINGERPRINT}


def test_saved_stack_keys(run_json, data_directory):
    run_json("stacks", "save", "Low", "--adapter", "deeper:0.7")
    assert read_json(data_directory / "stacks/Low.json") == {
        "format": 1,
        "name": "Low",
        "entries": [STACK_ENTRY],
        "key": 1,
    }


def test_exported_stack_matches_released_export(run_json, released_files, tmp_path):
    run_json("stacks", "export", "Bedtime", "-o", tmp_path / "stack.zip")
    with zipfile.ZipFile(tmp_path / "stack.zip") as actual, zipfile.ZipFile(released_files / "bedtime.zip") as expected:
        assert set(actual.namelist()) == set(expected.namelist())
        assert json.loads(actual.read("timbrel-stack.json")) == json.loads(expected.read("timbrel-stack.json"))


def test_watched_directory_keys(run_json, data_directory, tmp_path):
    run_json("adapters", "watch", tmp_path)
    assert read_json(data_directory / "library.json") == {"format": 1, "watched": str(tmp_path)}


def test_consent_and_correction_keys(data_directory, tmp_path):
    workspace = TrainingWorkspace(tmp_path)
    workspace.record_consent()
    workspace.save_correction(TrainingClip("a.wav", 0.5, 2.0, "Hello."))
    (directory,) = (data_directory / "training").iterdir()
    assert read_json(directory / "consent.json") == {"format": 1, "recordings": str(tmp_path.resolve())}
    assert read_json(directory / "corrections.json") == {
        "format": 1,
        "clips": {"a.wav 0.50 2.00": {"text": "Hello.", "used": True}},
    }


@pytest.mark.network
@pytest.mark.usefixtures("stop_training_early")
def test_interrupted_training_keys(run_json, released_files, data_directory, tmp_path):
    """One training run is slow, so this checks all of its outputs: `--json`, the checkpoint and the adapter."""
    recordings_path = released_files / "recordings"
    soundfile.write(recordings_path / "silent.wav", [0.0] * 48_000, 16_000)
    output_path = tmp_path / "voice"
    result = run_json("train", recordings_path, "-o", output_path, "--minutes", 2, expected_status=130)

    assert set(result) == {"output", "finished", "seconds", "started", "checks"}
    assert set(result["started"]) == {"clips", "held_out", "speech_seconds", "left_out", "resumed"}
    assert set(result["started"]["left_out"][0]) == {"what", "reason"}
    assert set(result["checks"][0]) == {"part", "seconds", "steps", "training_loss", "held_out_loss"}

    (run_path,) = data_directory.glob("training/*/run-*.json")
    assert read_json(run_path) == {
        "format": 1,
        "source": str(recordings_path),
        "output": str(output_path.resolve()),
        "name": "voice",
        "minutes": 2,
        "heard_all": True,
    }

    with safe_open(run_path.with_suffix(".safetensors"), "pt") as checkpoint:
        metadata = checkpoint.metadata()
        tensor_names = checkpoint.keys()
    assert set(metadata) == {"format", "identity", "facts"}
    assert metadata["identity"].startswith(f"{MODEL_FINGERPRINT} ")
    assert {name for name in tensor_names if name.split(".")[1] == "0"} == {
        f"{component}.0.{state_name}"
        for component in ("AR", "flow")
        for state_name in ("factor", "best", "step", "exp_avg", "exp_avg_sq")
    }
    _, component_counters, evaluations = json.loads(metadata["facts"])
    assert [type(counter) for counter in component_counters[0]] == [int, float, float, int]
    assert evaluations[0] == [
        result["checks"][0][key] for key in ("part", "seconds", "steps", "training_loss", "held_out_loss")
    ]

    card = read_json(output_path / "timbrel-card.json")
    assert set(card) == {"format", "name", "description", "base_model", "voice"}
    assert card["base_model"] == {"name": "starter", "fingerprint": MODEL_FINGERPRINT}
    assert set(card["voice"]) == VOICE_CLIP_KEYS | {"clip"}
