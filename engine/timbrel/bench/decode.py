"""Measures the decode time per token for each dtype, with and without adapters. It runs as a subprocess."""

import json
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from timbrel.adapters.deltas import Delta, LoraDelta
from timbrel.adapters.stack import Adapter
from timbrel.bench.pipeline import TRANSCRIPT
from timbrel.engine import Engine
from timbrel.loader.weight_mapper import get_linear_weights
from timbrel.ops.sampler import DecodeRequest, SamplingParams
from timbrel.types.request import QUANTIZED_DTYPES

TOKEN_COUNT = 48
REPEAT_COUNT = 3
LORA_RANK = 16
LORA_SCALE = 1e-4
STACK_SIZE = 3


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def create_random_adapter(engine: Engine, path_pattern: str = "") -> Adapter:
    """Create a LoRA adapter for the trainable linear layers whose paths match the regex `path_pattern`."""
    model = engine.model
    deltas: dict[str, Delta] = {}
    for component in model.components.values():
        if not component.is_trainable:
            continue
        for path, weight in get_linear_weights(component.module).items():
            if re.search(path_pattern, path):
                out_features, in_features = weight.shape
                lora_a = torch.randn(LORA_RANK, in_features, device=model.device)
                lora_b = torch.randn(out_features, LORA_RANK, device=model.device)
                deltas[path] = LoraDelta(lora_a, lora_b, LORA_SCALE)
    with engine.locked() as context:
        adapter = context.targets.create_adapter("", deltas)
    _ = adapter.digest  # computed now, as it is when an adapter is read from a file
    return adapter


def measure_seconds_per_token(engine: Engine, stack: Sequence[Adapter]) -> float:
    """Activate `stack` and time two identical requests. The second has its prompt cached, so it only decodes."""
    engine.set_adapters(stack)
    uniforms = np.full(TOKEN_COUNT, 0.5, np.float32)
    request = DecodeRequest(engine.model.vocabulary.prompt(TRANSCRIPT), uniforms, min_tokens=TOKEN_COUNT)
    with engine.locked() as context:

        def generate_tokens() -> None:
            context.decoder.generate([request], SamplingParams(), check_cancelled=lambda: None)

        return min(measure_seconds(generate_tokens) for _ in range(2)) / TOKEN_COUNT


def measure_stacks(engine: Engine, stacks: Sequence[Sequence[Adapter]], repeat_count: int) -> list[float]:
    """Return the best time per token of each stack. The runs are interleaved, so drift affects all stacks equally."""
    timings: list[list[float]] = [[] for _ in stacks]
    for _ in range(repeat_count):
        for stack, stack_timings in zip(stacks, timings, strict=True):
            stack_timings.append(measure_seconds_per_token(engine, stack))
    return [min(stack_timings) for stack_timings in timings]


def measure_dtype(model_path: str, device: str, dtype: str) -> dict[str, Any]:
    """Return the time per token and, for a quantized `dtype`, the relative overhead of unmerged adapters."""
    engine = Engine(model_path, device, dtype)
    if dtype not in QUANTIZED_DTYPES:
        return {"seconds": min(measure_seconds_per_token(engine, []) for _ in range(REPEAT_COUNT))}
    attention_stack = [create_random_adapter(engine, "[qv]_proj") for _ in range(STACK_SIZE)]
    all_linear_stack = [create_random_adapter(engine) for _ in range(STACK_SIZE)]
    attention_seconds, all_linear_seconds, base_seconds = measure_stacks(
        engine, [attention_stack, all_linear_stack, []], REPEAT_COUNT
    )
    return {
        "seconds": base_seconds,
        "swap_seconds": measure_seconds(lambda: engine.set_adapters(all_linear_stack)),
        "attention_cost": attention_seconds / base_seconds - 1,
        "every_layer_cost": all_linear_seconds / base_seconds - 1,
    }


def measure_decode(model_path: str, device: str) -> dict[str, Any]:
    return {dtype: measure_dtype(model_path, device, dtype) for dtype in ("bfloat16", "float16", *QUANTIZED_DTYPES)}


if __name__ == "__main__":
    print(json.dumps(measure_decode(**json.loads(sys.argv[1]))))
