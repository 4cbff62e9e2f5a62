"""Compare the quality presets' speed and output: `uv run python benchmarks/presets.py`.

The seeds are fixed, so every preset decodes the same codes from the same noise.
"""

import argparse
import time
from statistics import fmean

from metrics import TEST_SENTENCES, AsrEvaluator, compute_speaker_similarity

from timbrel import Engine
from timbrel.bench.pipeline import unwrap_vevo2
from timbrel.library.voices import BuiltInVoice, list_built_in_voices
from timbrel.take import Take
from timbrel.types.request import DEFAULT_MODEL, QUALITIES


def compute_mel_distance(engine: Engine, take: Take, reference_take: Take) -> float:
    """Return the mean absolute difference between the two takes' normalized log-mels."""
    mel = engine.model.encoder.extract_features(take.samples)
    reference_mel = engine.model.encoder.extract_features(reference_take.samples)
    return float((mel - reference_mel).abs().mean())


def benchmark_voice(engine: Engine, evaluator: AsrEvaluator, voice: BuiltInVoice, texts: list[str]) -> None:
    """Print a row for each preset and for the model's default step count. Distances are to the best preset."""
    with engine.locked() as context:
        model, _ = unwrap_vevo2(context)
    settings: list[tuple[str | None, int | None]] = [(quality, None) for quality in reversed(QUALITIES)]
    settings.append((None, model.config.generation.flow_steps))
    reference_takes: list[Take] = []
    for quality, steps in settings:
        with engine.locked() as context:
            context.decoder.prefix_cache.clear()
        start_time = time.perf_counter()
        takes = [
            engine.say(text, voice.name, seed=seed, quality=quality, steps=steps) for seed, text in enumerate(texts)
        ]
        real_time_factor = (time.perf_counter() - start_time) / sum(take.seconds for take in takes)
        reference_takes = reference_takes or takes
        wer = evaluator.compute_batched_wer(texts, takes)
        similarity = compute_speaker_similarity([voice.audio_path], takes)
        distance = fmean(
            compute_mel_distance(engine, take, reference_take)
            for take, reference_take in zip(takes, reference_takes, strict=True)
        )
        label = quality or f"{steps} steps"
        metrics = f"{wer:6.1%}  {similarity:10.3f}  {distance:8.3f}  {real_time_factor:16.3f}"
        print(f"{voice.name:7}{label:11}{metrics}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=2, help="takes per sentence, each with a different seed")
    arguments = parser.parse_args()
    engine = Engine(arguments.model)
    evaluator = AsrEvaluator()
    print(engine.placement.description)
    print("voice  setting       WER  similarity  distance  real-time factor")
    for voice in list_built_in_voices():
        benchmark_voice(engine, evaluator, voice, TEST_SENTENCES * arguments.rounds)


if __name__ == "__main__":
    main()
