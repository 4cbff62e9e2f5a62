"""Tests torch in a child process, so that a broken installation cannot crash the caller."""

__lazy_modules__ = ["timbrel.utils.validation"]

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TypedDict

from timbrel.errors import TimbrelError
from timbrel.utils.progress import ProgressMonitor
from timbrel.utils.validation import parse_record
from timbrel_app.installer.gpu import CREATE_NO_WINDOW

PROBE_TIMEOUT_SECONDS = 300
POLL_INTERVAL_SECONDS = 0.1
PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; import timbrel.runtime.torch_probe as probe; probe.main()"


@dataclass(frozen=True)
class TorchProbeResult:
    """The torch build, the device that passed the test, and the reason if CUDA is unavailable."""

    torch_version: str
    cuda_version: str | None  # None for a build without CUDA
    device: str
    cuda_error: str | None


class ProbeOutput(TypedDict):
    """The JSON object that `timbrel.runtime.torch_probe` prints."""

    version: str
    cuda: str | None
    device: str
    cuda_fault: str | None


def _parse_output(stdout: str) -> TorchProbeResult:
    """Parse the last line of `stdout`, since libraries may print before it."""
    output = parse_record(ProbeOutput, json.loads(stdout.splitlines()[-1]), "The output of the torch probe")
    return TorchProbeResult(output["version"], output["cuda"], output["device"], output["cuda_fault"])


def probe_torch(monitor: ProgressMonitor, site_packages: Path | None = None) -> TorchProbeResult:
    """Run the probe, with `site_packages` first on its `sys.path`. Raises TimbrelError if it fails or times out."""
    search_path = [str(site_packages), *sys.path] if site_packages else sys.path
    deadline = monotonic() + PROBE_TIMEOUT_SECONDS
    with subprocess.Popen(
        [sys.executable, "-I", "-c", PROGRAM, *search_path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        creationflags=CREATE_NO_WINDOW,
    ) as process:
        try:
            while monotonic() < deadline:
                monitor.raise_if_cancelled()
                try:
                    stdout, stderr = process.communicate(timeout=POLL_INTERVAL_SECONDS)
                except subprocess.TimeoutExpired:
                    continue
                if process.returncode == 0:
                    return _parse_output(stdout)
                last_error_line = stderr.strip().rpartition("\n")[2]
                reason = last_error_line or f"status {process.returncode}"
                raise TimbrelError(f"torch does not work ({reason}).")
        finally:
            process.kill()
    raise TimbrelError(f"torch did not respond within {PROBE_TIMEOUT_SECONDS // 60} minutes.")
