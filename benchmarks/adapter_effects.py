"""Measure each built-in adapter's effect on pitch, speed and WER: `uv run python benchmarks/adapter_effects.py`."""

import argparse

import numpy as np
from metrics import TEST_SENTENCES, AsrEvaluator

from timbrel import Engine
from timbrel.audio.pitch import track_pitch
from timbrel.audio.reader import resample
from timbrel.audio.stft import WHISPER_SAMPLE_RATE
from timbrel.library.adapters import BUILT_IN_ADAPTERS_DIRECTORY
from timbrel.library.voices import list_built_in_voices
from timbrel.take import Take

STRENGTHS = (0.5, 1, 2)
TEXTS = TEST_SENTENCES[::2]


def synthesize_texts(engine: Engine, voice: str, stack_name: str, strength: float) -> list[Take]:
    """Synthesize `TEXTS` with fixed seeds. `stack_name` is one or more adapter names, joined by `+`."""
    engine.set_adapters([(BUILT_IN_ADAPTERS_DIRECTORY / name, strength) for name in stack_name.split("+")])
    return [engine.say(text, voice, seed=seed) for seed, text in enumerate(TEXTS)]


def compute_median_semitones(takes: list[Take]) -> float:
    """Return the median pitch of `takes` in semitones above 1 Hz."""
    f0_tracks = [track_pitch(resample(take.samples, take.rate, WHISPER_SAMPLE_RATE)) for take in takes]
    return 12 * float(np.log2(np.median(np.concatenate(f0_tracks))))


def benchmark_voice(engine: Engine, evaluator: AsrEvaluator, voice: str, stack_names: list[str]) -> None:
    """Print a row for each stack and strength, relative to the output at strength 0."""
    baseline_takes = synthesize_texts(engine, voice, stack_names[0], strength=0)
    baseline_semitones = compute_median_semitones(baseline_takes)
    baseline_seconds = sum(take.seconds for take in baseline_takes)
    for stack_name in stack_names:
        strengths = (1,) if "+" in stack_name else STRENGTHS
        for strength in strengths:
            takes = synthesize_texts(engine, voice, stack_name, strength)
            shift_semitones = compute_median_semitones(takes) - baseline_semitones
            speed = baseline_seconds / sum(take.seconds for take in takes)
            wer_text = f"{evaluator.compute_batched_wer(TEXTS, takes):.1%}" if strength == 1 else ""
            metrics = f"{strength:8}  {shift_semitones:+9.1f}  {speed:5.2f}  {wer_text:>6}"
            print(f"{voice:7}{stack_name:20}{metrics}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="adapters, or NAME+NAME (default: every adapter, and one pair)")
    adapter_names = sorted(path.name for path in BUILT_IN_ADAPTERS_DIRECTORY.iterdir())
    stack_names = parser.parse_args().names or [*adapter_names, "deeper+storyteller"]
    engine = Engine()
    evaluator = AsrEvaluator()
    print("voice  adapter             strength  semitones  speed     WER")
    for voice in list_built_in_voices():
        benchmark_voice(engine, evaluator, voice.name, stack_names)


if __name__ == "__main__":
    main()
