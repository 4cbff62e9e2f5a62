"""The keys that each command prints with `--json`, which users' scripts read.

`train` is in test_written_formats.py. `serve`, `bench` and `setup` need slow set-up, and are with their tests in app/.
"""

import pytest

from timbrel.library.voices import BuiltInVoice

TAKE_KEYS = {"output", "rate", "seconds", "seed", "take", "changes", "real_time_factor", "device", "warnings"}
HISTORY_KEYS = set("number made file seconds route title voice stack seed starred handed_out".split())
REQUEST_KEYS = {"text", "with_style", "singing", "speed", "streamed", "model", "device", "dtype"}
VOICE_KEYS = {"name", "transcript", "built_in", "adapters"}
STACK_KEYS = {"name", "key", "adapters"}
SOURCE_PATH = BuiltInVoice("john").audio_path
SOURCE_TEXT = "The old boat lay on the sand beside the wall."
TAKE_OPTIONS = ["--seed", 1, "--quality", "draft", "-o", "take.wav"]

# Each command, with the keys of the object that it prints, or of each object in the list that it prints.
COMMAND_KEYS = {
    "history list": {"takes", "bytes"},
    "history show 1": HISTORY_KEYS | REQUEST_KEYS,
    "history play 1 -o take.wav": {"output"},
    "history again 2 -o take.wav": TAKE_KEYS,
    "history star 2": HISTORY_KEYS,
    "history unstar 1": HISTORY_KEYS,
    "history remove 1": {"removed"},
    "history trim --days 1": {"removed", "bytes"},
    "script scene.txt --list": {"project", "lines", "written"},
    "projects list": {"folder", "source", "bytes"},
    "projects trim scene": {"removed"},
    "projects remove scene": {"removed"},
    "voices list": VOICE_KEYS,
    "voices add Copy john": VOICE_KEYS,
    "voices remove Gruff": {"removed"},
    "stacks list": STACK_KEYS,
    "stacks save Low --adapter deeper": STACK_KEYS,
    "stacks import bedtime.zip": STACK_KEYS,
    "stacks export Bedtime -o stack.zip": {"output"},
    "stacks remove Bedtime": {"removed"},
    "adapters list": {"name", "description", "path"},
    "adapters add deeper": {"name", "path"},
    "adapters share anna -o anna.zip": {"output"},
    "adapters bake --adapter deeper -o baked": {"output"},
    "adapters watch .": {"folders"},
    "models list": {"name", "ready", "description"},
    "setup --remove": {"removed"},
}


@pytest.fixture(autouse=True)
def working_directory(released_files, monkeypatch):
    monkeypatch.chdir(released_files)


@pytest.mark.parametrize("command", COMMAND_KEYS)
def test_command_keys(run_json, command):
    result = run_json(*command.split())
    records = result if isinstance(result, list) else [result]
    assert records
    for record in records:
        assert set(record) == COMMAND_KEYS[command]


def test_error_keys(run_json):
    assert set(run_json("history", "show", 99, expected_status=2)) == {"error"}


def test_say_keys(run_json):
    assert set(run_json("say", "Oh.", *TAKE_OPTIONS)) == TAKE_KEYS


def test_history_show_includes_optional_request_keys(run_json):
    number = run_json("say", "Oh.", "--steps", 1, "--pitch", 1, "--duration", 0.6, *TAKE_OPTIONS)["take"]
    optional_keys = {"steps", "quality", "pitch", "duration"}
    assert set(run_json("history", "show", number)) == HISTORY_KEYS | REQUEST_KEYS | optional_keys


@pytest.mark.network
@pytest.mark.parametrize(
    "arguments", [["convert", SOURCE_PATH], ["sing", "La la la", "--melody", SOURCE_PATH]], ids=["convert", "sing"]
)
def test_source_audio_task_keys(run_json, arguments):
    assert set(run_json(*arguments, *TAKE_OPTIONS)) == TAKE_KEYS


@pytest.mark.network
def test_edit_keys(run_json):
    edited_text = SOURCE_TEXT.replace("wall", "road")
    result = run_json("edit", SOURCE_PATH, "--text", edited_text, "--source-text", SOURCE_TEXT, *TAKE_OPTIONS)
    assert set(result) == TAKE_KEYS
    assert set(result["changes"][0]) == {"old", "new", "start", "end"}


@pytest.mark.network
def test_transcribe_keys(run_json):
    assert set(run_json("transcribe", SOURCE_PATH)) == {"text"}


@pytest.mark.network
def test_models_check_keys(run_json):
    assert set(run_json("models", "check", "starter")) == {"model", "heard"}


def test_script_line_keys(run_json):
    line = run_json("script", "scene.txt", "--list")["lines"][0]
    assert set(line) == {"number", "speaker", "text", "chapter", "state", "remark", "takes", "take"}
    assert set(line["take"]) == {"file", "seconds", "seed"}


def test_adapters_inspect_keys(run_json):
    report = run_json("adapters", "inspect", "deeper")
    assert set(report) == {"name", "summary", "notes", "maps", "layers", "verdict"}
    assert set(report["maps"][0]) == {"part", "rows", "others"}


def test_quantize_keys(run_json):
    assert set(run_json("quantize", "starter", "--to", "int8", "-o", "quantized")) == {"output", "kind", "bytes"}


def test_doctor_keys(run_json):
    findings = run_json("doctor", expected_status=None)  # the status depends on the machine
    assert findings
    for finding in findings:
        assert set(finding) == {"subject", "level", "fact", "remedy"}
        assert finding["level"] in {"fine", "note", "fault"}
