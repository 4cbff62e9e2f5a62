"""Diagnostics of the GPU, torch, audio devices, disk and models. They never read the user's text or audio."""

import importlib.metadata
import platform
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from timbrel.errors import TimbrelError
from timbrel.library import models
from timbrel.utils.paths import get_data_directory
from timbrel.utils.progress import ProgressMonitor
from timbrel_app import logs
from timbrel_app.audio.portaudio import detect_default_devices
from timbrel_app.installer.gpu import INSTALL_DRIVER_ADVICE, GpuInfo, detect_gpu
from timbrel_app.installer.runtime import has_torch, is_source_checkout, load_runtimes
from timbrel_app.installer.torch_probe import probe_torch

MIN_FREE_DISK_BYTES = 2 * 10**9
MAX_MODEL_ERROR_CHARS = 400
SETUP_ADVICE = "Use Help > Set up or repair, or run: timbrel setup"
REINSTALL_ADVICE = "Install Timbrel again."
MODEL_ADVICE = {
    "starter": REINSTALL_ADVICE,
    "vevo2": "Delete the downloaded files named here, and get them again under File > Models.",
}
# A custom model may be the user's only copy, so this must not advise deleting it.
CUSTOM_MODEL_ADVICE = "Restore it from a backup or from where you got it, or choose another under File > Models."


@dataclass(frozen=True)
class DiagnosticResult:
    """The result of one check. A "note" limits what Timbrel can do; a "fault" needs to be fixed."""

    subject: str
    level: Literal["fine", "note", "fault"]
    message: str
    suggested_fix: str = ""


def run_diagnostics(model: str | None, monitor: ProgressMonitor) -> Iterator[DiagnosticResult]:
    """Yield the result of each check. `model` is checked in addition to the catalog's models."""
    gpu = detect_gpu()
    yield from _check_gpu(gpu)
    torch_result, can_import_torch = _check_torch(gpu, monitor)
    yield _redact_paths(torch_result)
    yield from _check_audio_devices()
    yield _redact_paths(_check_disk())
    if not can_import_torch:
        return
    model_names = list(models.MODEL_DESCRIPTIONS)
    if model and model not in model_names:
        model_names.append(model)
    for name in model_names:
        yield _redact_paths(_check_model(name))


def format_report(results: Sequence[DiagnosticResult]) -> str:
    """Format `results` for a bug report, with the versions and the location of the last logged error."""
    version = importlib.metadata.version("timbrel")
    lines = [f"Timbrel {version} · Python {platform.python_version()} · {platform.platform()}"]
    for result in results:
        lines.append(f"{result.level.upper():6} {result.subject}: {result.message}")
        if result.suggested_fix:
            lines.append(f"{'':6} {result.suggested_fix}")
    if frames := logs.read_last_traceback():
        lines.append("The last logged error:")
        lines += [f"  {frame}" for frame in frames]
    return "\n".join(lines)


def _check_gpu(gpu: GpuInfo) -> Iterator[DiagnosticResult]:
    if gpu.hardware_error:
        advice = "Timbrel uses the CPU. The starter model suits that best."
        yield DiagnosticResult("Graphics card", "note", gpu.hardware_error, advice)
        return
    description = f"{gpu.name}, compute capability {gpu.compute_capability}" if gpu.compute_capability else gpu.name
    yield DiagnosticResult("Graphics card", "fine", description)
    if gpu.driver_error:
        yield DiagnosticResult("Driver", "fault", gpu.driver_error, INSTALL_DRIVER_ADVICE)
    else:
        yield DiagnosticResult("Driver", "fine", gpu.driver_version)


def _check_torch(gpu: GpuInfo, monitor: ProgressMonitor) -> tuple[DiagnosticResult, bool]:
    """Return the result, and whether torch is safe to import into this process."""
    if not has_torch():
        return DiagnosticResult("torch", "fault", "It is not installed yet.", SETUP_ADVICE), False
    try:
        probe_result = probe_torch(monitor)
    except TimbrelError as error:
        monitor.raise_if_cancelled()
        advice = f"{SETUP_ADVICE} --repair" if load_runtimes() else REINSTALL_ADVICE
        return DiagnosticResult("torch", "fault", str(error), advice), False

    build = f"CUDA {probe_result.cuda_version}" if probe_result.cuda_version else "the CPU"
    message = f"{probe_result.torch_version}, for {build}. It passed a test on {probe_result.device}."
    if gpu.error_message or not probe_result.cuda_error:
        return DiagnosticResult("torch", "fine", message), True
    advice = f"The card is not used because {probe_result.cuda_error}"
    if not probe_result.cuda_version and is_source_checkout():
        advice = "Install the CUDA build, which `uv run` then keeps using, with: uv run timbrel setup"
    elif not probe_result.cuda_version and "cuda" in load_runtimes():
        advice = SETUP_ADVICE
    return DiagnosticResult("torch", "fault", message, advice), True


def _check_audio_devices() -> Iterator[DiagnosticResult]:
    """Check for default devices. Their names are omitted, because they often contain the user's name."""
    try:
        has_output, has_input = detect_default_devices()
    except TimbrelError as error:
        yield DiagnosticResult("Sound", "note", "PortAudio is missing. Takes can still be exported.", str(error))
        return
    for subject, is_available in (("Speakers", has_output), ("Microphone", has_input)):
        if is_available:
            yield DiagnosticResult(subject, "fine", "Found.")
        else:
            advice = "Connect one, and choose it in the system's sound settings."
            yield DiagnosticResult(subject, "note", "None was found.", advice)


def _check_disk() -> DiagnosticResult:
    data_directory = get_data_directory()
    try:
        data_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=data_directory).close()
    except OSError as error:
        advice = "Give yourself write permission there, or set TIMBREL_HOME to another directory."
        return DiagnosticResult("Disk", "fault", f"Cannot write to {data_directory}: {error.strerror}.", advice)
    free_bytes = shutil.disk_usage(data_directory).free
    message = f"{free_bytes / 1e9:.1f} GB free in {data_directory}."
    if free_bytes < MIN_FREE_DISK_BYTES:
        advice = "Free some space. Trimming the history and old projects helps."
        return DiagnosticResult("Disk", "fault", message, advice)
    return DiagnosticResult("Disk", "fine", message)


def _check_model(name: str) -> DiagnosticResult:
    from timbrel.models.registry import read_manifest  # imports torch

    subject = f"Model {name}" if name in models.MODEL_DESCRIPTIONS else "Your model"
    if name == "vevo2" and not models.is_model_available(name):
        return DiagnosticResult(subject, "note", "It is not downloaded.", "Get it under File > Models, if you want it.")
    try:
        read_manifest(models.resolve_model_path(name))
    except TimbrelError as error:
        message = " ".join(str(error).split())[:MAX_MODEL_ERROR_CHARS]
        return DiagnosticResult(subject, "fault", message, MODEL_ADVICE.get(name, CUSTOM_MODEL_ADVICE))
    return DiagnosticResult(subject, "fine", "Its files are complete.")


def _redact_paths(result: DiagnosticResult) -> DiagnosticResult:
    """Replace the data and home directories in the message, because they contain the user's name."""
    message = result.message.replace(str(get_data_directory()), "Timbrel's folder").replace(str(Path.home()), "~")
    return replace(result, message=message)
