"""Outputs never destroy an input or a previous file, and an interrupted command exits cleanly."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from support.cli import run_main
from support.waiting import wait_until
from timbrel import Refused
from timbrel.audio.writer import FORMATS_BY_SUFFIX, write_audio

SAMPLE_RATE = 24_000
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, SAMPLE_RATE).astype(np.float32)
COMMAND = [sys.executable, "-m", "timbrel_app"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert", "{input}"],
        ["edit", "{input}", "--text", "Hello."],
        ["sing", "Hello.", "--melody", "{input}"],
        ["say", "Hello.", "--voice", "{input}"],
        ["say", "Hello.", "--style", "{input}"],
    ],
)
@pytest.mark.parametrize("create_link", [None, os.symlink, os.link])
def test_output_that_is_an_input_is_refused(tmp_path, capsys, arguments, create_link):
    input_path = output_path = tmp_path / "talk.wav"
    write_audio(input_path, [NOISE], SAMPLE_RATE)
    original_content = input_path.read_bytes()
    if create_link:
        output_path = tmp_path / "link.wav"
        create_link(input_path, output_path)
    assert run_main(*(argument.format(input=input_path) for argument in arguments), "-o", output_path) == 2
    assert "also an input" in capsys.readouterr().err
    assert input_path.read_bytes() == original_content


@pytest.mark.parametrize("suffix", FORMATS_BY_SUFFIX)
@pytest.mark.parametrize("missing_bytes", [1, 300, 3000])
def test_failure_in_last_block_keeps_previous_file(tmp_path, suffix, missing_bytes):
    resource = pytest.importorskip("resource")
    path = tmp_path / f"speech{suffix}"
    write_audio(path, [NOISE], SAMPLE_RATE)
    previous_content = path.read_bytes()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(previous_content) - missing_bytes, hard_limit))
    try:
        with pytest.raises(Refused, match="Cannot write"):
            write_audio(path, [NOISE], SAMPLE_RATE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert path.read_bytes() == previous_content
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(not shutil.which("ffprobe") and "CI" not in os.environ, reason="needs ffprobe")
@pytest.mark.parametrize("suffix", FORMATS_BY_SUFFIX)
def test_ffprobe_reads_title_unchanged(tmp_path, suffix):
    path = tmp_path / f"speech{suffix}"
    title = "Captain’s Café 山田" * 8
    write_audio(path, [NOISE], SAMPLE_RATE, title=title)
    output = subprocess.check_output(["ffprobe", "-v", "error", "-show_format", "-show_streams", "-of", "json", path])
    probe = json.loads(output)
    tags = probe["format"].get("tags", {}) | probe["streams"][0].get("tags", {})
    tags = {name.lower(): value for name, value in tags.items()}
    assert (tags["title"], tags["comment"]) == (title, "Synthetic speech")


def test_closed_pipe_prints_no_traceback():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    result = subprocess.run([*COMMAND, "voices"], stdout=write_descriptor, stderr=subprocess.PIPE, check=False)
    os.close(write_descriptor)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot handle SIGTERM")
def test_sigterm_leaves_no_partial_file(tmp_path):
    output_directory = tmp_path / "output"
    output_directory.mkdir()
    command = [*COMMAND, "say", "The ferry leaves at dawn. " * 200, "-o", output_directory / "speech.wav"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(output_directory.glob(".timbrel-*/new")))
        process.terminate()
        _, error_output = process.communicate()
    assert process.returncode == 143
    assert b"Traceback" not in error_output
    assert list(output_directory.iterdir()) == []
