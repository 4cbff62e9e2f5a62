"""Measure each voice's WER: `uv run python benchmarks/quality.py`. Exits with status 1 if any is above 8%."""

import argparse
import sys
from pathlib import Path

from metrics import TEST_SENTENCES_PATH, AsrEvaluator

from timbrel import Engine
from timbrel.library.voices import list_built_in_voices
from timbrel.text.files import read_text
from timbrel.types.request import DEFAULT_MODEL, DTYPE_NAMES

MAX_WER = 0.08


def measure_wer(engine: Engine, evaluator: AsrEvaluator, voice: str, texts: list[str]) -> float:
    """Synthesize and transcribe each text separately, and print the mismatches to stderr."""
    hypotheses = [evaluator.transcribe(engine.say(text, voice, seed=seed)) for seed, text in enumerate(texts)]
    for text, hypothesis in zip(texts, hypotheses, strict=True):
        if evaluator.compute_wer([text], [hypothesis]):
            print(f"    {text}\n  → {hypothesis}", file=sys.stderr)
    return evaluator.compute_wer(texts, hypotheses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto", choices=DTYPE_NAMES)
    parser.add_argument("--voice", action="append", help="a name or an audio file (default: every built-in voice)")
    parser.add_argument("--sentences", type=Path, default=TEST_SENTENCES_PATH)
    parser.add_argument("--rounds", type=int, default=3, help="takes per sentence, each with a different seed")
    arguments = parser.parse_args()
    texts = [line for line in read_text(arguments.sentences).splitlines() if line.strip()] * arguments.rounds
    voices = arguments.voice or [voice.name for voice in list_built_in_voices()]
    engine = Engine(arguments.model, dtype=arguments.dtype)
    evaluator = AsrEvaluator()
    highest_wer = 0.0
    for voice in voices:
        wer = measure_wer(engine, evaluator, voice, texts)
        highest_wer = max(highest_wer, wer)
        print(f"{voice}: WER {wer:.1%} over {len(texts)} takes ({engine.placement.description})", flush=True)
    return 1 if highest_wer > MAX_WER else 0


if __name__ == "__main__":
    sys.exit(main())
