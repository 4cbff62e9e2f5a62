"""The `train`, `adapters` and `stacks` commands."""

import json
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import soundfile

from support.cli import run_main
from support.waiting import wait_until
from timbrel.library.datasets import TrainingWorkspace, list_interrupted_runs
from timbrel.training.news import DEFAULT_MINUTES, Checked
from timbrel.training.trainer import has_learned

TEXT = "The ferry leaves at dawn."


@pytest.fixture
def run_json(capsys):
    """A function that runs a command on the CPU, asserts that it succeeds, and returns its JSON output."""

    def run_command(*arguments):
        assert run_main("--json", "--device", "cpu", *arguments) == 0
        return json.loads(capsys.readouterr().out)

    return run_command


@pytest.fixture
def night_stack(run_json, flow_adapter):
    """The JSON of the saved stack "Night", which holds a library adapter and a built-in one."""
    assert run_json("adapters", "add", flow_adapter)["name"] == "warm"
    return run_json("stacks", "save", "Night", "--adapter", "warm:0.7", "--adapter", "deeper")


def train_until_learned(engine, recordings_directory, adapter_path):
    """Resume a run, and stop it as soon as it could count as finished."""
    cancel_event = threading.Event()
    evaluations = []

    def handle_event(event):
        if isinstance(event, Checked):
            evaluations.append(event)
            if has_learned(evaluations):
                cancel_event.set()

    engine.train(recordings_directory, adapter_path, minutes=20, on_news=handle_event, stop=cancel_event)


@pytest.mark.network
def test_training_resumes_after_sigkill_timeout_and_sigint(
    run_cli, start_process, recordings_directory, engine, tmp_path, monkeypatch, capsys
):
    adapter_path = tmp_path / "zoe.zip"
    command = ["train", recordings_directory, "-o", adapter_path, "--device", "cpu"]

    def start_training(*extra_arguments):
        argv = [sys.executable, "-m", "timbrel_app", *command, "--minutes", 4, *extra_arguments]
        return start_process(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    killed_process = start_training("--yes")
    wait_until(TrainingWorkspace(recordings_directory).get_checkpoint_path(adapter_path).exists, 180)
    killed_process.kill()
    assert killed_process.wait() == -signal.SIGKILL
    assert not adapter_path.exists()

    with monkeypatch.context() as patch:
        patch.setattr("timbrel.training.trainer.MIN_STEPS", 10**6)
        assert run_main(*command, "--minutes", 0.1) == 1
    assert "too short to learn" in capsys.readouterr().err
    assert not adapter_path.exists()
    assert list_interrupted_runs()[0].minutes >= DEFAULT_MINUTES

    interrupted_process = start_training()  # the consent was stored by the first run
    assert "Resuming with 10 clips" in interrupted_process.stderr.readline()
    sample_path = interrupted_process.stderr.readline().partition(" is in ")[2].strip()
    assert soundfile.info(sample_path).duration > 1
    interrupted_process.send_signal(signal.SIGINT)
    assert interrupted_process.wait(120) == 130
    assert "same command resumes" in interrupted_process.stdout.read()

    train_until_learned(engine, recordings_directory, adapter_path)
    result = json.loads(run_cli(*command, "--minutes", 0.1, "--json").stdout)
    assert result["finished"] is True
    assert result["output"] == str(adapter_path)
    assert result["started"]["resumed"] is True

    take_path = tmp_path / "take.wav"
    assert run_main("say", TEXT, "--adapter", adapter_path, "--seed", 1, "--device", "cpu", "-o", take_path) == 0
    engine.set_adapters([adapter_path])
    np.testing.assert_allclose(soundfile.read(take_path)[0], engine.say(TEXT, seed=1).samples, atol=1e-4)


def test_training_requires_consent(run_cli, recordings_directory, tmp_path):
    process = run_cli("train", recordings_directory, "-o", tmp_path / "zoe.zip", "--device", "cpu")
    assert process.returncode == 2
    assert "--yes" in process.stderr


def test_training_rejects_directory_without_recordings(tmp_path, capsys):
    assert run_main("train", tmp_path, "-o", tmp_path / "out", "--yes") == 2
    assert "holds no recordings" in capsys.readouterr().err


def test_inspect_prints_heat_map(engine, ar_adapter, capsys):
    assert run_main("adapters", "inspect", ar_adapter, "--device", "cpu") == 0
    output = capsys.readouterr().out
    [heat_map] = engine.inspect(ar_adapter).heat_maps
    for module_name in ("q_proj", "v_proj"):
        row = re.search(rf"^{module_name}(.*)", output, re.MULTILINE)[1]
        percentages = [float(cell) for cell in re.findall(r"\d+\.\d", row)]
        assert percentages == [round(100 * effect, 1) for effect in heat_map.block_effects[module_name]]


def test_added_adapter_is_found_by_case_insensitive_search(run_json, flow_adapter, capsys):
    run_json("adapters", "add", flow_adapter)
    assert run_main("adapters", "list", "WAR") == 0
    assert capsys.readouterr().out.split()[0] == "warm"


def test_stack_survives_export_and_import(run_json, night_stack, engine, flow_adapter, tmp_path):
    assert night_stack["key"] == 1
    run_json("stacks", "export", "night", "-o", tmp_path / "night.zip")
    run_json("stacks", "remove", "Night")
    assert run_json("stacks") == []
    run_json("stacks", "import", tmp_path / "night.zip")

    take_path = tmp_path / "take.wav"
    run_json("say", TEXT, "--stack", "Night", "--adapter", "announcer:0.5", "--seed", 1, "-o", take_path)
    engine.set_adapters([(flow_adapter, 0.7), "deeper", ("announcer", 0.5)])
    np.testing.assert_allclose(soundfile.read(take_path)[0], engine.say(TEXT, seed=1).samples, atol=1e-4)


def test_baked_stack_can_be_shared_as_one_file(run_json, night_stack, engine, tmp_path):
    run_json("adapters", "bake", "--stack", "Night", "-o", tmp_path / "baked")
    run_json("adapters", "share", tmp_path / "baked", "-o", tmp_path / "baked.zip")
    assert engine.load_adapter(tmp_path / "baked.zip").card.description == "Baked from warm at 0.7, Deeper at 1."


def test_unknown_stack_error_lists_saved_stacks(night_stack, capsys):
    assert run_main("say", TEXT, "--stack", "Day") == 2
    assert "There are: Night" in capsys.readouterr().err
