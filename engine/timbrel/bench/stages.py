"""Measures the stages of one pipeline. It runs as a subprocess, so that the peak memory is that pipeline's alone."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from timbrel.bench.pipeline import TEXT, TRANSCRIPT, TimbrelPipeline, Workload
from timbrel.core.model_init import create_context
from timbrel.errors import TimbrelError
from timbrel.loader.device import DeviceConfig, resolve_device_config

# A CPU captures no graphs, so a few tokens and one step warm it up. A GPU's runs are short, so they are repeated.
CPU_WARM_UP_WORKLOAD = Workload(audio_seconds=0.4, steps=1)
GPU_RUN_COUNT = 5


def run_workload(pipeline: TimbrelPipeline, workload: Workload) -> dict[str, Any]:
    """Run `workload` once, and return the time of each stage and the amount of work."""
    model = pipeline.model
    stage_seconds: dict[str, float] = {}

    @contextmanager
    def time_stage(stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if model.device.type != "cpu":
            torch.accelerator.synchronize()
        stage_seconds[stage] = time.perf_counter() - start

    samples = workload.load_reference_audio(model)
    code_count = round(workload.audio_seconds * model.config.codes_per_second)
    steps = workload.steps or model.config.generation.flow_steps
    with time_stage("reference"):
        reference = pipeline.encode_reference(samples)
    text = _truncate_text(pipeline, reference.codes, code_count)
    with time_stage("ar"):
        codes = pipeline.generate_codes(model.vocabulary.prompt(text, reference.codes), code_count)
    with time_stage("flow"):
        mel = pipeline.generate_mel(reference, codes, steps)
    with time_stage("vocoder"):
        waveform = pipeline.generate_waveform(mel)

    total_seconds = sum(stage_seconds.values())
    audio_seconds = len(waveform) / model.config.sample_rate
    return {
        "stages": stage_seconds,
        "seconds": total_seconds,
        "real_time_factor": total_seconds / audio_seconds,
        "tokens": len(codes),
        "steps": steps,
        "audio_seconds": audio_seconds,
    }


def get_peak_memory_bytes(device: torch.device) -> int:
    """Return this process's peak reserved GPU memory on CUDA, and otherwise its peak resident set size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # getrusage would include the parent's peak
        peak_kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return int(peak_kibibytes) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@torch.inference_mode()
def measure_stages(pipeline_name: str, model_path: str, device: str, dtype: str, steps: int | None) -> dict[str, Any]:
    """Load the pipeline "timbrel" or "baseline", warm it up, and return the metrics of its median run."""
    device_config = resolve_device_config(device, dtype)
    start = time.perf_counter()
    pipeline = _load_pipeline(pipeline_name, Path(model_path), device_config)
    pipeline.model.asr.get_whisper().get_encoder()
    load_seconds = time.perf_counter() - start

    workload = Workload(steps=steps)
    is_cpu = device_config.device.type == "cpu"
    run_workload(pipeline, CPU_WARM_UP_WORKLOAD if is_cpu else workload)
    runs = [run_workload(pipeline, workload) for _ in range(1 if is_cpu else GPU_RUN_COUNT)]
    runs.sort(key=lambda run: run["seconds"])
    return runs[len(runs) // 2] | {
        "load_seconds": load_seconds,
        "kernels": sorted(pipeline.context.ops.enabled_kernels),
        "placement": pipeline.model.device_config.description,
        "peak_memory_bytes": get_peak_memory_bytes(device_config.device),
    }


def _load_pipeline(pipeline_name: str, model_path: Path, device_config: DeviceConfig) -> TimbrelPipeline:
    if pipeline_name == "baseline":
        from timbrel.bench.baseline import Baseline  # imports transformers

        return Baseline(model_path, device_config.device)
    return TimbrelPipeline(create_context(model_path, device_config))


def _truncate_text(pipeline: TimbrelPipeline, reference_codes: list[int], code_count: int) -> str:
    """Return as much of the workload's text as fits in the model's context beside the audio tokens."""
    vocabulary = pipeline.model.vocabulary
    reserved_token_count = len(vocabulary.prompt("", reference_codes)) + code_count + 2  # with a margin of two
    max_text_tokens = max(pipeline.context.memory.capacity - reserved_token_count, 0)
    text = f"{TRANSCRIPT} {TEXT}"
    while len(vocabulary.encode(text)) > max_text_tokens:
        text = text[:-1]
    return text


if __name__ == "__main__":
    try:
        print(json.dumps(measure_stages(**json.loads(sys.argv[1]))))
    except TimbrelError as error:
        sys.exit(str(error))
