"""Fixtures that install the data of a released version, and run the command line on it."""

import hashlib
import json
import os
import tarfile
import threading
from pathlib import Path

import pytest

from timbrel import Engine
from timbrel.training.news import Checked
from timbrel_app.cli.main import main

ARCHIVE_PATH = Path(__file__).parent / "data" / "home-ce71ad8.tar.gz"
ORIGINAL_FILES_DIRECTORY = "/tmp/timbrel-released/files"
# For each source: its directory in the data directory, without the hash of the source's path, and the hash's length.
HASHED_DIRECTORIES = {"scene.txt": ("projects/scene-", 8), "recordings": ("training/", 16)}


def hash_path(path):
    return hashlib.sha256(os.fsencode(path)).hexdigest()


@pytest.fixture
def released_files(data_directory, tmp_path):
    """Install the archive's `home/` as the data directory, and return the path of its `files/`."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path, filter="data")
    archive_root = (tmp_path / "timbrel-released").resolve()
    (archive_root / "home").rename(data_directory)
    files_directory = archive_root / "files"
    for source_name, (prefix, hash_length) in HASHED_DIRECTORIES.items():
        original_hash = hash_path(f"{ORIGINAL_FILES_DIRECTORY}/{source_name}")[:hash_length]
        extracted_hash = hash_path(files_directory / source_name)[:hash_length]
        (data_directory / f"{prefix}{original_hash}").rename(data_directory / f"{prefix}{extracted_hash}")
    return files_directory


@pytest.fixture
def run_json(capsys):
    """Return a function that runs a command with `--json`, checks its exit status and parses its output."""

    def run_command(*arguments, expected_status=0):
        capsys.readouterr()
        try:
            exit_status = main(["--json", "--device", "cpu", *map(str, arguments)])
        except SystemExit as error:
            exit_status = error.code
        output = capsys.readouterr()
        assert expected_status in (None, exit_status), output.err
        return json.loads(output.out)

    return run_command


@pytest.fixture
def stop_training_early(monkeypatch):
    """Make `Engine.train` stop at the first improved validation loss, with small batches and frequent evaluation."""
    monkeypatch.setattr("timbrel.models.vevo2.batch_samplers.FLOW_BATCH_FRAMES", 100)
    monkeypatch.setattr("timbrel.models.vevo2.batch_samplers.CROP_SECONDS", 1)
    monkeypatch.setattr("timbrel.training.trainer.MIN_STEPS_BETWEEN_EVALUATIONS", 1)
    monkeypatch.setattr("timbrel.training.trainer.MAX_EVALUATION_COUNT", 10**6)
    original_train = Engine.train

    def train_until_improved(self, *arguments, on_news=None, stop=None, **options):
        stop = stop or threading.Event()
        initial_losses = {}

        def handle_event(event):
            if on_news is not None:
                on_news(event)
            if isinstance(event, Checked):
                initial_loss = initial_losses.setdefault(event.part, event.held_out_loss)
                if event.held_out_loss < initial_loss:
                    stop.set()

        return original_train(self, *arguments, on_news=handle_event, stop=stop, **options)

    monkeypatch.setattr(Engine, "train", train_until_improved)
