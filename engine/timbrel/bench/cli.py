"""The arguments and the text report of `timbrel bench` and `python -m timbrel.bench`."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from timbrel.types.request import DEVICES, DTYPE_NAMES

type Metrics = dict[str, Any]

# Each row's label, with the function that reads its value from one pipeline's metrics, and its unit.
REPORT_ROWS: dict[str, tuple[Callable[[Metrics], float], str]] = {
    "Reference": (lambda metrics: metrics["stages"]["reference"], "s"),
    "AR model": (lambda metrics: metrics["stages"]["ar"], "s"),
    "Flow matching": (lambda metrics: metrics["stages"]["flow"], "s"),
    "Vocoder": (lambda metrics: metrics["stages"]["vocoder"], "s"),
    "Total": (lambda metrics: metrics["seconds"], "s"),
    "Real-time factor": (lambda metrics: metrics["real_time_factor"], ""),
    "Peak memory": (lambda metrics: metrics["peak_memory_bytes"] / 1e9, "GB"),
    "Loading (apart)": (lambda metrics: metrics["load_seconds"], "s"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME|DIR", help="default: Vevo2's size, on random weights")
    parser.add_argument("--device", choices=DEVICES)
    parser.add_argument("--dtype", choices=DTYPE_NAMES, help="Timbrel's storage type")
    parser.add_argument("--steps", type=int, metavar="N", help="flow steps (default: the model's)")
    parser.add_argument(
        "--no-baseline", action="store_true", help="skip the baseline, which downloads transformers once"
    )
    parser.add_argument("--waits", action="store_true", help="also time loading, first sound, long texts and swaps")
    parser.add_argument("--low-bit", action="store_true", help="also time a token in each storage type")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run_command(args: argparse.Namespace) -> None:
    """Run the benchmark, printing progress to stderr and the result to stdout."""
    from timbrel.bench.runner import run_benchmark  # imports torch, which would slow down --help

    result = run_benchmark(
        args.model,
        args.device,
        args.dtype,
        args.steps,
        include_baseline=not args.no_baseline,
        include_latency=args.waits,
        include_decode=args.low_bit,
        on_status=lambda message: print(f"{message}…", file=sys.stderr),
    )
    print(json.dumps(result, indent=2) if args.json else format_report(result))


def format_report(result: Metrics) -> str:
    """Format the result of `run_benchmark` as text tables."""
    metrics = result["timbrel"]
    lines = [
        f"{metrics['audio_seconds']:.1f} s of speech in a new voice: "
        f"{metrics['tokens']} tokens, {metrics['steps']} flow steps",
        f"{result['model']} · {result['device']} · {result['threads']} threads · torch {result['torch']}",
        "",
        *_format_stage_table(result),
    ]
    if "waits" in result:
        lines.append("")
        lines += [f"{label:36}{value}" for label, value in _format_latency_rows(result["waits"])]
    if "tokens" in result:
        lines.append("")
        lines += _format_decode_table(result["tokens"])
    return "\n".join(line.rstrip() for line in lines)


def _format_stage_table(result: Metrics) -> Iterator[str]:
    has_baseline = "baseline" in result
    pipeline_names = ["timbrel", "baseline"] if has_baseline else ["timbrel"]
    headings = "".join(f"{name.capitalize():>12}   " for name in pipeline_names)
    yield f"{'':16}{headings}{'   Ratio' if has_baseline else ''}"
    for label, (get_value, unit) in REPORT_ROWS.items():
        values = [get_value(result[name]) for name in pipeline_names]
        cells = "".join(f"{value:12.3f} {unit:2}" for value in values)
        ratio = f"{values[1] / values[0]:7.1f}×" if has_baseline else ""
        yield f"{label:16}{cells}{ratio}"


def _format_decode_table(metrics_by_dtype: dict[str, Metrics]) -> Iterator[str]:
    yield f"{'':10}{'A token':>11}{'To 16 bits':>12}   Three rank-16 adapters on q and v, on every layer; the swap"
    dense_seconds = min(metrics_by_dtype[dtype]["seconds"] for dtype in ("bfloat16", "float16"))
    for dtype, metrics in metrics_by_dtype.items():
        line = f"{dtype:10}{metrics['seconds'] * 1e3:8.3f} ms{dense_seconds / metrics['seconds']:11.2f}×"
        if "swap_seconds" in metrics:
            line += "   {attention_cost:+7.1%} {every_layer_cost:+7.1%} {swap_seconds:7.3f} s".format_map(metrics)
        yield line


def _format_latency_rows(metrics: Metrics) -> Iterator[tuple[str, str]]:
    """Yield the label and the value of each row."""
    cold_start = "{load_to_first_sound_seconds:.2f} s, after {import_seconds:.2f} s of imports".format_map(metrics)
    yield "Loading to first sound", cold_start
    if "texts" in metrics:
        first_audio = "{first_sound_seconds:.3f} s, at worst {worst_first_sound_seconds:.3f} s".format_map(metrics)
        yield "First sound of a new text", first_audio
        for stream in metrics["texts"]:
            throughput = (
                f"real-time factor {stream['real_time_factor']:.4f}, {stream['peak_memory_bytes'] / 1e9:.2f} GB"
            )
            yield f"{stream['audio_seconds']:.0f} s of speech", f"{throughput}, dry for {stream['dry_seconds']:.2f} s"
    swap_seconds = metrics["swap_seconds"]
    first_swap_seconds = metrics["first_swap_seconds"]
    yield "Swap to three rank-16 adapters", f"{swap_seconds * 1e3:.1f} ms, the first {first_swap_seconds * 1e3:.0f} ms"
    yield "", f"{metrics['load_seconds'] / swap_seconds:.0f}× faster than loading, {metrics['recaptures']} recaptures"
    yield "A stack of eight, per token", f"{metrics['stack_of_eight_cost']:+.1%}"
