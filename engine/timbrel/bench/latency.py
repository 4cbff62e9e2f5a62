"""Measures loading, time to first audio, long streams and adapter swaps through `Engine`. It runs as a subprocess."""

import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from timbrel.audio.writer import write_audio
from timbrel.bench.decode import (
    STACK_SIZE,
    create_random_adapter,
    measure_seconds,
    measure_seconds_per_token,
    measure_stacks,
)
from timbrel.bench.pipeline import TEXT, TRANSCRIPT, Workload, unwrap_vevo2
from timbrel.bench.stages import get_peak_memory_bytes
from timbrel.engine import Engine
from timbrel.models.context import InferenceContext
from timbrel.ops.sampler import DecodeRequest, SamplingParams
from timbrel.tasks.segments import SECONDS_PER_CHAR
from timbrel.tasks.token_generation import DURATION_MARGIN_SECONDS, MAX_SECONDS_PER_CHAR
from timbrel.types.request import DEFAULT_VOICE

STREAM_DURATIONS_SECONDS = (6, 60, 600)
FIRST_AUDIO_TEXT_SECONDS = 20
MIN_SENTENCE_CHARS = 30
MAX_SENTENCE_CHARS = 160
REPEAT_COUNT = 15
LARGE_STACK_SIZE = 8
LARGE_STACK_REPEAT_COUNT = 7
MAX_STREAMING_REAL_TIME_FACTOR = 0.5  # a slower device would need about an hour for the streaming measurements


def generate_text(duration_seconds: float, seed: int) -> str:
    """Generate sentences of varied lengths from the workload's words, which the dummy model's tokenizer contains."""
    rng = random.Random(seed)
    words = f"{TEXT} {TRANSCRIPT}".lower().replace(".", ",").split()
    target_chars = duration_seconds / SECONDS_PER_CHAR
    text = ""
    while target_chars - len(text) > MIN_SENTENCE_CHARS:
        char_count = int(min(rng.randint(MIN_SENTENCE_CHARS, MAX_SENTENCE_CHARS), target_chars - len(text)))
        first_word = rng.randrange(len(words))
        sentence, _, _ = " ".join(words[first_word:] + words)[:char_count].rpartition(" ")
        text += f"{sentence.rstrip(',').capitalize()}. "
    return text


def force_natural_lengths(context: InferenceContext) -> None:
    """Make each request stop at the usual duration of its text, because random weights never sample a stop token."""
    model, runner = unwrap_vevo2(context)
    generate_tokens = runner.generate_tokens
    frame_rate = model.codec.frame_rate

    def limit_length(request: DecodeRequest) -> DecodeRequest:
        # Recover the text's length from the token budget that the task derived from it.
        char_count = (len(request.uniforms) / frame_rate - DURATION_MARGIN_SECONDS) / MAX_SECONDS_PER_CHAR
        token_count = round(char_count * SECONDS_PER_CHAR * frame_rate)
        return replace(request, uniforms=request.uniforms[:token_count], min_tokens=token_count)

    def generate_limited_tokens(
        requests: Sequence[DecodeRequest], sampling_params: SamplingParams, check_cancelled: Callable[[], None]
    ) -> list[list[int]]:
        outputs = generate_tokens([limit_length(request) for request in requests], sampling_params, check_cancelled)
        return [[*output_ids, model.vocabulary.stop_token_ids[0]] for output_ids in outputs]

    runner.generate_tokens = generate_limited_tokens


def measure_streaming(engine: Engine, options: dict[str, Any]) -> dict[str, Any]:
    """Measure the time to first audio, and streams of each duration. `options` are keywords of `Engine.stream`."""
    first_audio_timings = []
    for seed in range(REPEAT_COUNT):  # each seed gives a new text with a new length, so no cache helps
        start = time.perf_counter()
        stream = engine.stream(generate_text(FIRST_AUDIO_TEXT_SECONDS, seed), seed=seed, **options)
        next(stream)
        first_audio_timings.append(time.perf_counter() - start)
        stream.close()
    return {
        "first_sound_seconds": statistics.median(first_audio_timings),
        "worst_first_sound_seconds": max(first_audio_timings),
        "texts": [_measure_stream(engine, duration, options) for duration in STREAM_DURATIONS_SECONDS],
    }


def _measure_stream(engine: Engine, duration_seconds: int, options: dict[str, Any]) -> dict[str, Any]:
    """Measure one stream's throughput, and how long a player that waits for `head_start` would underrun."""
    start = time.perf_counter()
    playback_start = None
    audio_seconds = 0.0
    underrun_seconds = 0.0
    for chunk in engine.stream(generate_text(duration_seconds, seed=duration_seconds), seed=1, **options):
        now = time.perf_counter()
        if playback_start is None:
            playback_start = now + chunk.head_start
        underrun_seconds = max(underrun_seconds, now - playback_start - audio_seconds)
        audio_seconds += chunk.seconds
    return {
        "audio_seconds": audio_seconds,
        "real_time_factor": (time.perf_counter() - start) / audio_seconds,
        "dry_seconds": underrun_seconds,
        "peak_memory_bytes": get_peak_memory_bytes(engine.model.device),
    }


def measure_adapter_swaps(engine: Engine) -> dict[str, Any]:
    """Measure the swap time, the graph captures that swaps cause, and the decode overhead of a large stack."""
    adapters = [create_random_adapter(engine) for _ in range(LARGE_STACK_SIZE)]
    measure_seconds_per_token(engine, [])  # captures the graphs
    initial_capture_count = engine.counters.captures
    swap_timings = []
    for _ in range(REPEAT_COUNT):
        engine.set_adapters([])
        swap_timings.append(measure_seconds(lambda: engine.set_adapters(adapters[:STACK_SIZE])))
    adapted_seconds, base_seconds = measure_stacks(engine, [adapters, []], LARGE_STACK_REPEAT_COUNT)
    return {
        "swap_seconds": statistics.median(swap_timings),
        "first_swap_seconds": swap_timings[0],
        "stack_of_eight_cost": adapted_seconds / base_seconds - 1,
        "recaptures": engine.counters.captures - initial_capture_count,
    }


def measure_latency(
    model_path: str, device: str, dtype: str, steps: int | None, has_random_weights: bool, launch_time: float
) -> dict[str, Any]:
    """Run every latency measurement. `launch_time` is the `time.time()` at which this process was spawned."""
    load_start = time.time()
    engine = Engine(model_path, device, dtype)
    metrics = {"import_seconds": load_start - launch_time, "load_seconds": time.time() - load_start}
    with tempfile.TemporaryDirectory() as scratch_directory:
        options: dict[str, Any] = {"voice": DEFAULT_VOICE, "steps": steps}
        if has_random_weights:
            with engine.locked() as context:
                force_natural_lengths(context)
            clip_path = Path(scratch_directory) / "voice.wav"
            write_audio(clip_path, [Workload(clip_seconds=8).load_reference_audio(engine.model)], engine.rate)
            options |= {"voice": clip_path, "voice_text": TRANSCRIPT}
        engine.say("The ferry leaves at dawn.", **options)
        metrics["load_to_first_sound_seconds"] = time.time() - load_start

        start = time.perf_counter()
        take = engine.say("Pack your bag tonight and bring a warm coat.", **options)
        if time.perf_counter() - start < MAX_STREAMING_REAL_TIME_FACTOR * take.seconds:
            metrics |= measure_streaming(engine, options)
    return metrics | measure_adapter_swaps(engine)


if __name__ == "__main__":
    print(json.dumps(measure_latency(**json.loads(sys.argv[1]))))
