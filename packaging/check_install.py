"""Install Timbrel outside the checkout, from a wheel and from a git URL, and check that each one synthesizes speech."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from timbrel.audio.loudness import compute_rms
from timbrel.audio.pitch import PITCH_SAMPLE_RATE, track_pitch
from timbrel.audio.reader import read_audio

PROJECT_ROOT = Path(__file__).resolve().parent.parent
UV_EXECUTABLE = os.environ.get("UV", "uv")
# Any of these could redirect the installed copy, or git, to the checkout.
UNINHERITED_VARIABLES = ("PYTHONPATH", "VIRTUAL_ENV", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")

SAMPLE_TEXT = "The ferry leaves at 6, so pack your bag tonight."
MIN_DURATION_SECONDS = 1.5
MAX_DURATION_SECONDS = 8
MAX_READ_SECONDS = 60
MIN_RMS = 0.01
# The range of a female voice, such as `linda`.
MIN_F0_HZ = 130
MAX_F0_HZ = 320


def run_isolated(*command: str | Path, cwd: Path, **variables: str) -> None:
    """Run `command` with the additional environment `variables`, and without `UNINHERITED_VARIABLES`."""
    environment = {name: value for name, value in os.environ.items() if name not in UNINHERITED_VARIABLES}
    subprocess.run(command, cwd=cwd, env=environment | variables, check=True)


def snapshot_working_tree(repository: Path) -> None:
    """Commit the working tree to a new `repository`, so that uncommitted changes are checked too."""
    run_isolated("git", "init", "--quiet", repository, cwd=PROJECT_ROOT)
    git_command = ("git", "--git-dir", repository / ".git", "--work-tree", PROJECT_ROOT)
    git_config = ("-c", "user.name=Timbrel", "-c", "user.email=timbrel@example.invalid", "-c", "commit.gpgsign=false")
    run_isolated(*git_command, "add", "--all", cwd=PROJECT_ROOT)
    run_isolated(*git_command, *git_config, "commit", "--quiet", "--no-verify", "-m", "Snapshot", cwd=PROJECT_ROOT)
    run_isolated("git", "restore", ".", cwd=repository)


def install_tool(requirement: str, constraints_path: Path, directory: Path) -> Path:
    """Install `requirement` under `directory` with `uv tool install`, and return the `timbrel` executable."""
    variables = {"UV_TOOL_DIR": str(directory / "tools"), "UV_TOOL_BIN_DIR": str(directory / "bin")}
    options = ("--quiet", "--python", sys.executable, "--constraints", constraints_path)
    run_isolated(UV_EXECUTABLE, "tool", "install", *options, requirement, cwd=directory, **variables)
    return directory / "bin" / "timbrel"


def synthesize_sample(executable: Path, directory: Path) -> Path:
    """Run `timbrel say` offline with a built-in voice and adapter, and return the audio file's path."""
    audio_path = directory / "take.wav"
    variables = {"TIMBREL_HOME": str(directory / "home"), "HF_HUB_OFFLINE": "1"}
    options = ("--voice", "linda", "--adapter", "storyteller", "--seed", "1", "-o", audio_path)
    run_isolated(executable, "say", SAMPLE_TEXT, *options, cwd=directory, **variables)
    return audio_path


def get_sample_error(audio_path: Path) -> str | None:
    """Return why the output of `synthesize_sample` is not plausible speech, or None if it is."""
    samples = read_audio(audio_path, PITCH_SAMPLE_RATE, MAX_READ_SECONDS)
    duration_seconds = len(samples) / PITCH_SAMPLE_RATE
    if not MIN_DURATION_SECONDS < duration_seconds < MAX_DURATION_SECONDS:
        return f"its duration is {duration_seconds:.1f} s, expected {MIN_DURATION_SECONDS} to {MAX_DURATION_SECONDS} s"
    if compute_rms(samples) < MIN_RMS:
        return f"it is silent (RMS below {MIN_RMS})"
    f0_hz = track_pitch(samples)
    if not len(f0_hz) or not MIN_F0_HZ < np.median(f0_hz) < MAX_F0_HZ:
        return f"its median F0 is not between {MIN_F0_HZ} and {MAX_F0_HZ} Hz"
    return None


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="timbrel-install-") as scratch_name:
        scratch_directory = Path(scratch_name)
        repository = scratch_directory / "repository"
        snapshot_working_tree(repository)

        # The locked versions are already in uv's cache, so torch is not downloaded again.
        constraints_path = scratch_directory / "constraints.txt"
        export_options = ("--quiet", "--frozen", "--no-emit-project", "--no-hashes")
        run_isolated(UV_EXECUTABLE, "export", *export_options, "-o", constraints_path, cwd=repository)
        build_options = ("--quiet", "--python", sys.executable, "--out-dir", scratch_directory)
        run_isolated(UV_EXECUTABLE, "build", *build_options, cwd=repository)
        [wheel_path] = scratch_directory.glob("*.whl")

        requirements = {"wheel": str(wheel_path), "git": f"git+{repository.as_uri()}"}
        for label, requirement in requirements.items():
            install_directory = scratch_directory / label
            install_directory.mkdir()
            executable = install_tool(requirement, constraints_path, install_directory)
            audio_path = synthesize_sample(executable, install_directory)
            if error_message := get_sample_error(audio_path):
                sys.exit(f"Installed from {label}, Timbrel produced invalid audio: {error_message}.")
            print(f"Installed from {label}: {soundfile.info(audio_path).duration:.1f} s of speech", flush=True)
            shutil.rmtree(install_directory)


if __name__ == "__main__":
    main()
