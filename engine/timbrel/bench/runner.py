"""Runs each measurement of the benchmark in its own subprocess, on the same model, and collects the results."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from timbrel.bench.dummy_model import write_dummy_model
from timbrel.errors import TimbrelError
from timbrel.library.models import resolve_model_path
from timbrel.loader.device import resolve_device_config
from timbrel.models.registry import read_manifest
from timbrel.models.vevo2.published_config import VEVO2_CONFIGS
from timbrel.types.request import validate_steps
from timbrel.utils.files import write_atomically
from timbrel.utils.paths import get_data_directory

BASELINE_REQUIREMENT = "transformers==5.27.1"
DUMMY_MODEL_BYTES = 5 * 10**9
MAX_STDERR_CHARS = 2000


def run_benchmark(
    model: str | None,
    device: str,
    dtype: str,
    steps: int | None,
    *,
    include_baseline: bool,
    include_latency: bool,
    include_decode: bool,
    on_status: Callable[[str], None],
) -> dict[str, Any]:
    """Return the object that `--json` prints. If `model` is None, use a dummy model of Vevo2's size."""
    validate_steps(steps)
    device_config = resolve_device_config(device, dtype)
    if model:
        read_manifest(resolve_model_path(model))  # rejects an invalid model before any download
    import_paths_by_pipeline: dict[str, list[Path]] = {"timbrel": []}
    if include_baseline:
        import_paths_by_pipeline["baseline"] = _install_baseline_dependencies(on_status)
    result: dict[str, Any] = {
        "model": model or "Vevo2's size, random weights",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }

    get_data_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=get_data_directory()) as scratch_directory:
        if model:
            model_path = resolve_model_path(model)
        else:
            model_path = Path(scratch_directory)
            _prepare_dummy_model(model_path, device_config.device, on_status)
        options = {"model_path": str(model_path), "device": device, "dtype": dtype, "steps": steps}
        for name, import_paths in import_paths_by_pipeline.items():
            on_status(f"Timing {name}")
            result[name] = _run_measurement("stages", options | {"pipeline_name": name}, import_paths)
        result["device"] = result["timbrel"].pop("placement")
        if include_latency:
            on_status("Timing loading, first sound, long texts and swaps")
            latency_options = options | {"has_random_weights": not model, "launch_time": time.time()}
            result["waits"] = _run_measurement("latency", latency_options)
        if include_decode:
            on_status("Timing tokens in each storage type")
            result["tokens"] = _run_measurement("decode", {"model_path": str(model_path), "device": device})
    result["speedup"] = result["baseline"]["seconds"] / result["timbrel"]["seconds"] if include_baseline else None
    return result


def _prepare_dummy_model(directory: Path, device: torch.device, on_status: Callable[[str], None]) -> None:
    if shutil.disk_usage(directory).free < DUMMY_MODEL_BYTES:
        required_gigabytes = DUMMY_MODEL_BYTES / 1e9
        raise TimbrelError(f"The benchmark needs {required_gigabytes:g} GB of free disk space in {directory.parent}.")
    on_status("Writing a random model of Vevo2's size")
    write_dummy_model(directory, VEVO2_CONFIGS, "cuda" if device.type == "cuda" else "cpu")
    torch.cuda.empty_cache()


def _install_baseline_dependencies(on_status: Callable[[str], None]) -> list[Path]:
    """Install transformers if it is missing, and return the import paths that the baseline needs.

    It requires an older tokenizers than Timbrel does, so it goes in a separate directory. torch is shared.
    """
    if importlib.util.find_spec("transformers"):
        return []
    directory_name = f"{BASELINE_REQUIREMENT.replace('==', '-')}-{sys.implementation.cache_tag}"
    directory = get_data_directory() / "baseline" / directory_name
    if not directory.is_dir():
        on_status(f"Downloading {BASELINE_REQUIREMENT} for the baseline")
        install_command = _get_install_command()
        with write_atomically(directory) as temporary_path:
            _run_process([*install_command, "--quiet", "--target", str(temporary_path), BASELINE_REQUIREMENT])
    return [directory]


def _get_install_command() -> list[str]:
    if uv_path := os.environ.get("UV") or shutil.which("uv"):
        return [uv_path, "pip", "install", "--python", sys.executable]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    raise TimbrelError("Installing the baseline needs uv or pip. Install one, or add --no-baseline.")


def _run_measurement(module_name: str, options: dict[str, Any], import_paths: Sequence[Path] = ()) -> Any:
    """Run a module of this package with `options`, and parse the last line of its output as JSON."""
    output = _run_process([sys.executable, "-m", f"timbrel.bench.{module_name}", json.dumps(options)], import_paths)
    _, _, last_line = output.strip().rpartition("\n")
    return json.loads(last_line)


def _run_process(command: list[str], import_paths: Sequence[Path] = ()) -> str:
    """Run `command` and return its stdout. A Python child searches `import_paths`, then this process's `sys.path`."""
    environment = dict(os.environ)
    if command[0] == sys.executable:
        environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in (*import_paths, *sys.path) if path)
    process = subprocess.run(
        command, env=environment, capture_output=True, encoding="utf-8", errors="replace", check=False
    )
    if process.returncode:
        stderr_tail = process.stderr[-MAX_STDERR_CHARS:].strip()
        raise TimbrelError(f"The benchmark failed with status {process.returncode}:\n{stderr_tail}")
    return process.stdout
