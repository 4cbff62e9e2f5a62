"""The commands that process recordings, and those for voices, scripts and the history."""

import json

import pytest
import soundfile

from support.cli import run_main
from support.sound import SPEECH_TRANSCRIPT
from timbrel import History, Project
from timbrel_app.cli import console


@pytest.fixture(autouse=True)
def reuse_engine(engine, monkeypatch):
    """Run every command on the shared engine. test_cli.py covers loading one."""
    monkeypatch.setattr(console, "Engine", lambda *_, **__: engine)


@pytest.fixture
def run_json(capsys):
    """A function that runs a command, asserts its exit status, and returns its JSON output."""

    def run_command(*arguments, expected_status=0):
        assert run_main(*arguments, "--json") == expected_status
        return json.loads(capsys.readouterr().out)

    return run_command


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "output.wav"


@pytest.fixture
def saved_voice(run_json):
    """Save the voice "Anna", which has a style and an adapter."""
    run_json("voices", "add", "Anna", "linda", "--style", "john", "--adapter", "deeper:0.5")


@pytest.fixture
def take_number(run_json, saved_voice, output_path):
    """The number of a take in Anna's voice, which was written to `output_path` before the voice was removed."""
    number = run_json("say", "Good night.", "--voice", "anna", "--speed", 0.8, "-o", output_path)["take"]
    assert run_json("voices", "remove", "Anna") == {"removed": "Anna"}
    return number


@pytest.fixture
def script_path(tmp_path):
    path = tmp_path / "scene.md"
    path.write_text("Anna: Hello.\nBob: Good night.")
    return path


def list_history_routes():
    return [entry.route for entry in History().takes()]


@pytest.mark.network
def test_convert_fits_requested_duration(run_json, speech_path, output_path):
    result = run_json("convert", speech_path, "--voice", "linda", "--pitch", "-2", "--duration", 5, "-o", output_path)
    assert result["seconds"] == pytest.approx(5)
    assert soundfile.info(output_path).duration == 5
    assert list_history_routes() == ["convert"]


@pytest.mark.network
def test_transcribe_prints_transcript(run_json, speech_path):
    assert "station" in run_json("transcribe", speech_path)["text"]


@pytest.mark.network
def test_edit_reports_changed_words(run_json, speech_path, output_path):
    new_text = SPEECH_TRANSCRIPT.replace("Monday", "Friday")
    result = run_json("edit", speech_path, "--text", new_text, "-o", output_path, "--no-history")
    assert [change["new"].split()[-1] for change in result["changes"]] == ["Friday."]
    assert soundfile.info(output_path).channels == 2
    assert result["take"] is None
    assert list_history_routes() == []


@pytest.mark.network
def test_sing_warns_that_model_was_not_trained_on_singing(run_json, speech_path, output_path):
    lyrics = "Row your boat\nDown the stream"
    result = run_json("sing", lyrics, "--melody", speech_path, "--steps", 1, "-o", output_path)
    assert "not trained on singing" in result["warnings"][0]
    assert list_history_routes() == ["sing"]


def test_saved_voice_is_listed_with_its_adapters(run_json, saved_voice):
    adapter_counts = [(voice["name"], len(voice["adapters"])) for voice in run_json("voices")]
    assert adapter_counts == [("cori", 0), ("john", 0), ("linda", 0), ("Anna", 1)]


def test_history_regenerates_and_exports_identical_audio(run_json, take_number, output_path, tmp_path):
    run_json("history", "again", take_number, "-o", tmp_path / "regenerated.wav")
    run_json("history", "play", take_number, "-o", tmp_path / "exported.wav")
    assert (tmp_path / "regenerated.wav").read_bytes() == output_path.read_bytes()
    assert (tmp_path / "exported.wav").read_bytes() == output_path.read_bytes()


def test_history_show_prints_request_settings(run_json, take_number):
    result = run_json("history", "show", take_number)
    assert result["text"] == "Good night."
    assert result["voice"] == "Anna"
    assert result["stack"] == "Deeper 0.5"
    assert result["speed"] == 0.8


def test_history_trim_keeps_starred_takes(run_json, take_number, output_path):
    run_json("history", "again", take_number, "-o", output_path)
    run_json("history", "star", take_number)
    assert run_json("history", "trim", "--days", 0)["removed"] == 1
    assert [entry["number"] for entry in run_json("history", "list", "night", "anna")["takes"]] == [take_number]


def test_script_list_synthesizes_nothing(run_json, script_path):
    assert [line["state"] for line in run_json("script", script_path, "--list")["lines"]] == ["waiting", "waiting"]


def test_script_redo_adds_take_that_trim_removes(run_json, script_path, tmp_path):
    mp3_path = tmp_path / "scene.mp3"
    options = ["--cast", "bob=john", "--cast-stack", "Bob=deeper", "--pronounce", "Hello=hullo", "--quality", "draft"]
    assert run_json("script", script_path, *options, "-o", mp3_path)["written"] == [str(mp3_path)]

    result = run_json("script", script_path, "--redo", 2, "--split", "line", "--subtitles", "-o", tmp_path / "lines")
    assert [line["takes"] for line in result["lines"]] == [1, 2]
    assert len(result["written"]) == 4
    assert run_json("projects", "trim", "scene") == {"removed": 1}


def test_script_with_zero_speed_is_refused(run_json, script_path):
    assert "speed must be" in run_json("script", script_path, "--speed", 0, "--list", expected_status=2)["error"]


def test_script_output_that_is_its_input_is_refused(run_json, script_path):
    original_text = script_path.read_text()
    assert "also an input" in run_json("script", script_path, "-o", script_path, expected_status=2)["error"]
    assert script_path.read_text() == original_text


def test_script_language_is_stored_with_the_project(run_json, script_path):
    run_json("script", script_path, "--language", "de", "--list")
    run_json("script", script_path, "--list")
    assert Project.open(script_path).settings.language == "de"


def test_removing_project_keeps_its_script(run_json, script_path):
    run_json("script", script_path, "--quality", "draft")
    run_json("projects", "remove", "scene")
    assert run_json("projects") == []
    assert script_path.exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["convert", "missing.wav"], "There is no file missing.wav"),
        (["convert", __file__, "--pitch", 13], "from -12 to 12"),
        (["edit", __file__, "--text", "Hi", "--voice", "john"], "keeps the recording's own voice"),
        (["say", "Hi", "--speed", "nan"], "speed must be"),
        (["script", "missing.txt"], "Cannot read"),
        (["script", __file__, "-o", "x.wav", "--loudness", 3], "from -36 to -12"),
        (["history", "again", 10**30], "There is no take"),
        (["history", "trim"], "--days or --megabytes"),
        (["voices", "remove", "linda"], "has been saved"),
        (["serve", "--host", "0.0.0.0"], "needs a key"),
    ],
)
def test_invalid_input_exits_with_json_error(run_json, monkeypatch, arguments, expected_message):
    monkeypatch.delenv("TIMBREL_API_KEY", raising=False)
    assert expected_message in run_json(*arguments, expected_status=2)["error"]
