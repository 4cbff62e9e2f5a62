"""The command line's start-up, argument parsing and error handling, and the `say` and `bench` commands."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import json5
import numpy as np
import pytest
import soundfile

from support.cli import run_main
from timbrel import History
from timbrel.audio.reader import read_audio
from timbrel.library.voices import BuiltInVoice
from timbrel_app.cli.main import build_parser
from timbrel_app.cli.options import parse_adapter

M4A_PATH = Path(__file__).with_name("john.m4a")  # assets/starter/voices/john.flac as 44.1 kHz stereo AAC
GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden" / "data"
SLOW_MODULES = {"torch", "numpy", "soundfile", "sounddevice", "soxr", "qtpy", "huggingface_hub", "pydantic"}


def run_python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)


def list_imported_modules(program):
    """Run `program` in a new interpreter, and return the names of the modules that it imported."""
    process = run_python(f"{program}\nimport sys; print(*sys.modules)")
    assert process.returncode == 0, process.stderr
    return set(process.stdout.splitlines()[-1].split())


def test_say_matches_python_api(engine, flow_adapter, ar_adapter, tmp_path, capsys):
    text_path = tmp_path / "text.txt"
    text_path.write_text("Hello there.\r\nGood night.", encoding="utf-8-sig")
    output_path = tmp_path / "take.flac"
    arguments = ["--device", "cpu", "say", "--text-file", text_path, "-o", output_path, "--json"]
    arguments += ["--adapter", f"{flow_adapter}:0.7", "--adapter", f"{ar_adapter}:-0.4"]
    arguments += ["--voice", "john", "--seed", 5, "--steps", 3, "--quality", "standard"]
    assert run_main(*arguments) == 0

    engine.set_adapters([(flow_adapter, 0.7), (ar_adapter, -0.4)])
    expected = engine.say("Hello there. Good night.", "john", seed=5, steps=3, quality="standard")
    np.testing.assert_allclose(soundfile.read(output_path)[0], expected.samples, atol=1e-4)
    result = json.loads(capsys.readouterr().out)
    assert result["seed"] == 5
    assert result["rate"] == 24_000
    assert result["seconds"] == pytest.approx(expected.seconds)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([""], "nothing to say"),
        (["?! …"], "nothing to say"),
        (["你好"], "cannot speak these characters"),
        (["--text-file", "gone.txt"], "Cannot read gone.txt"),
        (["Hi", "--voice", "take.wav", "-o", "other.wav"], "not a sound file"),
        (["Hi", "--voice", "nobody"], "no voice"),
        (["Hi", "--adapter", "take.wav"], "Cannot use the adapter take.wav"),
        (["Hi", "--adapter", "take.wav:3"], "from -2 to 2"),
        (["Hi", "--adapter", "take.wav:0,7"], "“0,7” is not a strength"),
        (["Hi", "--model", "."], "config.json"),
        (["Hi", "--steps", "0"], "steps must be"),
        (["Hi", "-o", "missing/take.wav"], "folder does not exist"),
        (["Hi", "-o", "take.wav/take.wav"], "Cannot write"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_no_file(tmp_path, monkeypatch, capsys, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    Path("take.wav").write_bytes(b"original")
    assert run_main("say", "-o", "take.wav", *arguments) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert expected_message in message
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"take.wav": b"original"}


@pytest.mark.parametrize(
    ("argument", "expected_path", "expected_strength"),
    [
        ("warm.safetensors", "warm.safetensors", 1),
        ("brisk/:-0.4", "brisk", -0.4),
        (r"C:\voices\warm", r"C:\voices\warm", 1),
        (r"C:\voices\warm:.5", r"C:\voices\warm", 0.5),
    ],
)
def test_parse_adapter_splits_path_and_strength(argument, expected_path, expected_strength):
    assert parse_adapter(argument) == (Path(expected_path), expected_strength)


@pytest.mark.parametrize("command", [["say", "Hello."], ["adapters", "inspect", "deeper"], ["bench"]])
def test_shared_options_are_accepted_before_and_after_command(command):
    options = ["--model", "vevo2", "--device", "cpu", "--json"]
    args = build_parser().parse_args([*options, *command])
    assert args == build_parser().parse_args([*command, *options])
    assert (args.model, args.device, args.json) == ("vevo2", "cpu", True)


def test_voices_lists_built_in_voices(capsys):
    assert run_main("voices", "--json") == 0
    assert [voice["name"] for voice in json.loads(capsys.readouterr().out)] == ["cori", "john", "linda"]


def test_unencodable_output_does_not_crash(run_cli, tmp_path):
    output_path = tmp_path / "山田 🎉.wav"
    process = run_cli("say", "Great job 🎉", "-o", output_path, PYTHONIOENCODING="cp1252")
    assert process.stderr == ""
    assert process.returncode == 0
    assert soundfile.info(output_path).duration > 0.4


def test_say_works_without_standard_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert run_main("say", "Hello.", "-o", tmp_path / "take.wav") == 0
    assert soundfile.info(tmp_path / "take.wav").duration > 0.3


def test_playback_reports_missing_portaudio():
    process = run_python("""
import ctypes.util
import sys
from timbrel_app.cli.main import main

find_library = ctypes.util.find_library
ctypes.util.find_library = lambda name: None if "portaudio" in name else find_library(name)
sys.exit(main(["say", "Hello."]))
""")
    assert process.returncode == 1
    assert "needs PortAudio" in process.stderr


def test_m4a_is_detected_by_content(tmp_path):
    expected = read_audio(BuiltInVoice("john").audio_path, 24_000, 10)
    misnamed_path = Path(shutil.copy(M4A_PATH, tmp_path / "Zoë.wav"))
    decoded = read_audio(misnamed_path, 24_000, 10)
    assert np.corrcoef(decoded[: len(expected)], expected)[0, 1] > 0.98


def test_m4a_decoding_stops_at_duration_limit():
    assert len(read_audio(M4A_PATH, 24_000, 1)) < 26_000


def test_window_is_built_without_slow_imports():
    modules = list_imported_modules("""
import timbrel_app.cli.main
from PySide6.QtWidgets import QApplication
from timbrel.worker.messages import LoadModelCommand
from timbrel_app.gui import app as gui_app
from timbrel_app.gui.state import WindowState

app = QApplication([])
window = gui_app.MainWindow(LoadModelCommand(), WindowState())
""")
    assert "PySide6.QtWidgets" in modules
    assert not SLOW_MODULES & modules


@pytest.mark.parametrize(
    ("command", "allowed_modules"),
    [
        ("voices", set()),
        ("stacks", set()),
        ("history", set()),
        ("projects", set()),
        ("models", {"huggingface_hub"}),  # for the location of its cache
        ("adapters", {"pydantic"}),  # to validate the cards of the built-in adapters
    ],
)
def test_listing_command_runs_without_slow_imports(command, allowed_modules):
    modules = list_imported_modules(f"from timbrel_app.cli.main import main; assert main(['{command}', 'list']) == 0")
    assert {"PySide6", "uvicorn", *SLOW_MODULES} & modules <= allowed_modules


@pytest.mark.network
def test_bench_runs_same_workload_through_timbrel_and_baseline(tmp_path, capsys):
    from timbrel.bench.cli import format_report
    from timbrel.bench.dummy_model import write_dummy_model
    from timbrel.models.vevo2.published_config import VEVO2_CONFIGS

    configs = {}
    for name in VEVO2_CONFIGS:
        directory = GOLDEN_DIRECTORY if "whisper" in name else GOLDEN_DIRECTORY / "model"
        configs[name] = json5.loads((directory / name).read_text())
    write_dummy_model(tmp_path / "tiny", configs)
    assert run_main("--model", tmp_path / "tiny", "bench", "--json") == 0

    result = json.loads(capsys.readouterr().out)
    assert result.keys() == {"model", "threads", "torch", "timbrel", "baseline", "device", "speedup"}
    assert result["timbrel"].keys() == set(
        "stages seconds real_time_factor tokens steps audio_seconds load_seconds kernels peak_memory_bytes".split()
    )
    for metrics in (result["timbrel"], result["baseline"]):
        assert metrics["tokens"] == 125
        assert metrics["steps"] == 32
        assert round(metrics["audio_seconds"]) == 10
        assert list(metrics["stages"]) == ["reference", "ar", "flow", "vocoder"]
    assert result["speedup"] == result["baseline"]["seconds"] / result["timbrel"]["seconds"]
    assert f"{result['speedup']:.1f}×" in format_report(result)


def test_concurrent_processes_both_record_history(start_process, tmp_path):
    processes = [
        start_process(sys.executable, "-m", "timbrel_app", "say", text, "--steps", 1, "-o", tmp_path / f"{text}.wav")
        for text in ("One", "Two")
    ]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert sorted(History().recipe(number).request.text for number in (1, 2)) == ["One", "Two"]
