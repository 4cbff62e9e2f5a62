# /// script
# requires-python = ">=3.12"
# dependencies = [
#     "peft==0.22.0", "transformers==5.27.1", "torch==2.16.0",
#     "json5", "num2words", "platformdirs", "soundfile", "soxr",
# ]
# ///
"""Compare LoRA training speed with peft on the same batches, layers and ranks: `uv run benchmarks/training.py`.

peft wraps transformers' Qwen2, and a copy of the flow model whose projections are `nn.Linear`. It is timed in float32
and under autocast in the device's 16-bit dtype, and the faster result counts. This is a standalone script so that its
dependencies stay out of the project's environment.
"""

import argparse
import copy
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import Qwen2ForCausalLM, logging

sys.path.insert(0, str(Path(__file__).parents[1] / "engine"))

from timbrel.bench.dummy_model import write_dummy_model
from timbrel.bench.pipeline import TEXT, unwrap_vevo2
from timbrel.bench.stages import get_peak_memory_bytes
from timbrel.core.model_init import create_context
from timbrel.library.catalog.vevo2 import AR_DIRECTORY
from timbrel.library.models import resolve_model_path
from timbrel.loader.device import resolve_device_config
from timbrel.loader.weight_mapper import get_linear_paths
from timbrel.models.inputs import TrainingExample
from timbrel.models.vevo2.losses import compute_flow_loss
from timbrel.models.vevo2.model import Vevo2Model
from timbrel.models.vevo2.objectives import LORA_CONFIGS
from timbrel.models.vevo2.published_config import VEVO2_CONFIGS
from timbrel.training.lora import LORA_SCALE, LoraModel
from timbrel.training.lora_trainer import LoraComponentTrainer

CHARS_PER_SECOND = 15
MELODY_CODES_PER_SECOND = 6.25
WARM_UP_STEPS = 2

type StepFunction = Callable[[], object]


class UnfusedLinear(nn.ModuleDict):
    """Replaces a fused projection with one `nn.Linear` per shard, so that peft can wrap each."""

    def forward(self, x: Tensor) -> Tensor:
        outputs = [layer(x) for layer in self.values()]
        return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


def create_random_examples(model: Vevo2Model) -> list[TrainingExample]:
    """Return 40 examples of 3 to 9 seconds, with random codes and mels."""
    config = model.config
    rng = np.random.default_rng(0)
    examples = []
    for duration_seconds in np.linspace(3, 9, 40):
        code_count = int(duration_seconds * config.codes_per_second)
        codes = rng.integers(config.content.codebook_size, size=code_count).tolist()
        mel = torch.randn(code_count * config.flow.cond_scale_factor, config.flow.mel_dim)
        text = TEXT[: int(CHARS_PER_SECOND * duration_seconds)]
        melody = [0] * int(MELODY_CODES_PER_SECOND * duration_seconds)
        examples.append(TrainingExample(text, codes, melody, mel))
    return examples


def measure_steps_per_second(run_step: StepFunction, duration_seconds: float) -> float:
    for _ in range(WARM_UP_STEPS):
        run_step()
    start_time = time.perf_counter()
    step_count = 0
    while time.perf_counter() - start_time < duration_seconds:
        run_step()
        step_count += 1
    return step_count / (time.perf_counter() - start_time)


def flatten_module_path(path: str) -> str:
    """Return `path` as an `nn.ModuleDict` key, which cannot contain a dot."""
    return path.replace(".", "_")


def create_unfused_flow_model(model: Vevo2Model, dtype: torch.dtype) -> Any:
    """Copy the flow model, replacing each projection with a randomly initialized `UnfusedLinear`."""
    replacements = {}
    for layer, paths in get_linear_paths(model.flow).items():
        replacement = UnfusedLinear()
        for path, weight in zip(paths, layer.weight.chunk(len(paths)), strict=True):
            out_features, in_features = weight.shape
            replacement[flatten_module_path(path)] = nn.Linear(in_features, out_features, bias=layer.bias is not None)
        replacement.to(dtype)
        replacement.weight = torch.empty(0, dtype=dtype)  # the flow model reads its dtype from a projection
        replacements[id(layer)] = replacement
    return copy.deepcopy(model.flow, memo=replacements)


def create_peft_step(
    model: Vevo2Model, component_name: str, examples: list[TrainingExample], dtype: torch.dtype
) -> StepFunction:
    """Return a function that runs one peft training step for the "AR" or the "flow" component."""
    lora_config = LORA_CONFIGS[component_name]
    is_ar = component_name == "AR"
    lora_model = LoraModel(model.ar if is_ar else model.flow, lora_config.target_pattern, lora_config.rank, 0)
    target_modules = list(lora_model.build_deltas(lora_model.factors))
    if is_ar:
        base_model = Qwen2ForCausalLM.from_pretrained(model.path / AR_DIRECTORY, dtype=dtype)
    else:
        base_model = create_unfused_flow_model(model, dtype)
        target_modules = [flatten_module_path(path) for path in target_modules]
    peft_config = LoraConfig(
        r=lora_config.rank, lora_alpha=LORA_SCALE * lora_config.rank, target_modules=target_modules
    )
    peft_model = get_peft_model(base_model.to(model.device), peft_config).train()
    parameters = [parameter for parameter in peft_model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    sampler = model.create_training_objective(component_name).create_sampler(examples)
    step_indices = count()

    def run_step() -> float:
        host_batch = sampler.sample_batch(np.random.default_rng([1, next(step_indices)]))
        batch: list[Any] = [None if tensor is None else tensor.to(model.device) for tensor in host_batch]
        with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
            if is_ar:
                loss = peft_model(input_ids=batch[0], labels=batch[1]).loss
            else:
                loss, _ = compute_flow_loss(base_model, *batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, lora_config.max_grad_norm)
        optimizer.step()
        return float(loss.detach())

    return run_step


def compare_with_peft(model_path: Path, duration_seconds: float) -> None:
    """Print Timbrel's peak memory, and both libraries' steps per second for each component."""
    device_config = resolve_device_config("auto", "auto")
    model, _ = unwrap_vevo2(create_context(model_path, device_config))
    if (model_path / "whisper").is_dir():
        model.asr.get_whisper().get_encoder()  # a real run loads it, so it counts toward the peak memory
    examples = create_random_examples(model)

    timbrel_speeds = {}
    for component_name, lora_config in LORA_CONFIGS.items():
        # Without the divergence term, the loss is the one that peft computes.
        trainer = LoraComponentTrainer(
            model, component_name, replace(lora_config, divergence_weight=0), examples, examples
        )
        timbrel_speeds[component_name] = measure_steps_per_second(partial(trainer.step, 0.5), duration_seconds)
    peak_memory_gb = get_peak_memory_bytes(model.device) / 1e9
    print(f"{device_config.description}: Timbrel's peak memory is {peak_memory_gb:.2f} GB", flush=True)

    dtypes = dict.fromkeys([torch.float32, device_config.dtype])
    for component_name, timbrel_speed in timbrel_speeds.items():
        peft_speed = max(
            measure_steps_per_second(create_peft_step(model, component_name, examples, dtype), duration_seconds)
            for dtype in dtypes
        )
        speeds = f"Timbrel {timbrel_speed:.2f} steps/s, peft {peft_speed:.2f}"
        print(f"{component_name:5} {speeds}: {timbrel_speed / peft_speed:.2f}×", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: Vevo2's architecture with random weights")
    parser.add_argument("--seconds", type=float, default=10, help="the duration of each measurement")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch_directory:
        if not arguments.model:
            device_type = resolve_device_config("auto", "auto").device.type
            write_dummy_model(Path(scratch_directory), VEVO2_CONFIGS, device_type)
        compare_with_peft(resolve_model_path(arguments.model or scratch_directory), arguments.seconds)


if __name__ == "__main__":
    main()
