"""Set up an installed Timbrel, and check that it synthesizes speech and opens its window.

Usage: smoke_test.py EXECUTABLE
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from check_install import PROJECT_ROOT, get_sample_error, run_isolated, synthesize_sample

ADAPTER_PATH = PROJECT_ROOT / "assets/starter/adapters/deeper"
WINDOW_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.5


def can_open_window(executable: Path, data_directory: Path) -> bool:
    """Open an adapter in the window and wait for the state file, which the running window saves shortly afterward."""
    state_path = data_directory / "window.json"
    environment = os.environ | {"TIMBREL_HOME": str(data_directory)}
    with subprocess.Popen([executable, "open", ADAPTER_PATH], env=environment) as process:
        deadline = time.monotonic() + WINDOW_TIMEOUT_SECONDS
        while not state_path.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
        if process.poll() is None:
            kill_process_tree(process.pid)
    return state_path.exists()


def kill_process_tree(pid: int) -> None:
    parent = psutil.Process(pid)
    for process in [*parent.children(recursive=True), parent]:
        process.kill()


def main(executable: Path) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch_name:
        scratch_directory = Path(scratch_name)
        data_directory = scratch_directory / "home"
        run_isolated(executable, "setup", "--yes", cwd=scratch_directory, TIMBREL_HOME=str(data_directory))
        run_isolated(executable, "doctor", cwd=scratch_directory, TIMBREL_HOME=str(data_directory))
        if error_message := get_sample_error(synthesize_sample(executable, scratch_directory)):
            sys.exit(f"{executable} produced invalid audio: {error_message}.")
        if not can_open_window(executable, data_directory):
            sys.exit(f"{executable} did not open its window.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
