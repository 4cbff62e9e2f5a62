"""Train the adapters that ship with the starter: `uv run python packaging/make_adapters.py`, about 20 minutes.

The built-in voices synthesize lines.txt, and each result is modified in pitch or speed. Every modified example is
conditioned on its unmodified voice, so an adapter learns the effect instead of a speaker, and works with any voice.
"""

import argparse
import time
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from timbrel import Engine
from timbrel.adapters.export import create_adapter_card, write_adapter
from timbrel.audio.reader import resample
from timbrel.bench.pipeline import unwrap_vevo2
from timbrel.library.adapters import BUILT_IN_ADAPTERS_DIRECTORY
from timbrel.library.voices import list_built_in_voices
from timbrel.models.context import InferenceContext
from timbrel.models.inputs import AcousticInput, EncodedReference, StylePrompt, TrainingExample
from timbrel.models.vevo2.objectives import LORA_CONFIGS
from timbrel.models.vevo2.solver_config import SolverConfig
from timbrel.tasks.reference_audio import get_encoded_reference
from timbrel.tasks.segments import SegmentConditioning, SegmentRequest
from timbrel.tasks.token_generation import TokenGenerator
from timbrel.text.files import read_text
from timbrel.text.segmentation import TextSegment
from timbrel.training.lora_trainer import AdapterTrainer
from timbrel.utils.progress import NULL_MONITOR

TEXTS_PATH = Path(__file__).with_name("lines.txt")
# With a single training strength, the pitch would jump at some point of the range instead of changing gradually.
STRENGTHS = (0.5, 1, 1.5, 2)
SPEED_LORA_CONFIGS = {"AR": replace(LORA_CONFIGS["AR"], divergence_weight=0, time_fraction=1)}
PITCH_LORA_CONFIGS = {"flow": replace(LORA_CONFIGS["flow"], rank=20, time_fraction=1)}
SPEED_TRAINING_SECONDS = 90
PITCH_TRAINING_SECONDS = 300
FLOW_STEPS = 8


@dataclass(frozen=True)
class Effect:
    """What an adapter does at strength 1. It changes either the pitch or the speed."""

    description: str
    semitones: float = 0  # shifts the pitch and the formants together, like another vocal tract length
    speed: float = 1


@dataclass(frozen=True)
class GeneratedLine:
    """The codes that the base model generates for `text` in the voice of `reference`."""

    reference: EncodedReference
    text: str
    codes: list[int]


EFFECTS = {
    "deeper": Effect("A lower, larger voice.", semitones=-2.25),
    "brighter": Effect("A higher, lighter voice.", semitones=2.5),
    "storyteller": Effect("A slow, unhurried delivery.", speed=0.76),
    "announcer": Effect("A brisk delivery.", speed=1.22),
}


def generate_lines(context: InferenceContext) -> list[GeneratedLine]:
    """Generate every text in every built-in voice, and drop the results that were split or have a defect."""
    texts = read_text(TEXTS_PATH).splitlines()
    lines = []
    for voice in list_built_in_voices():
        reference = get_encoded_reference(context, voice, None, NULL_MONITOR)
        conditioning = SegmentConditioning(reference, StylePrompt(voice.transcript, reference.codes), 0)
        requests = [SegmentRequest(TextSegment(text, 0), (index,), conditioning) for index, text in enumerate(texts)]
        for request, segments in TokenGenerator(context, NULL_MONITOR).generate_segments(requests).items():
            if len(segments) == 1 and not segments[0].defect:
                lines.append(GeneratedLine(reference, request.text_segment.text, segments[0].codes))
    return lines


def change_speed(line: GeneratedLine, speed: float) -> TrainingExample:
    """Repeat or drop codes, which changes the speed because they have a fixed frame rate."""
    indices = np.linspace(0, len(line.codes) - 1, round(len(line.codes) / speed)).round().astype(int)
    return TrainingExample(line.text, [line.codes[index] for index in indices], [], torch.empty(0), line.reference)


def shift_pitch(context: InferenceContext, line: GeneratedLine, semitones: float) -> TrainingExample:
    """Time-stretch the line's mel, vocode it, and resample the audio back to its original duration."""
    model, runner = unwrap_vevo2(context)
    sample_rate = model.config.sample_rate
    sample_count = len(line.codes) * model.config.samples_per_code
    ratio = 2 ** (semitones / 12)
    acoustic_input = AcousticInput(line.reference, line.codes, np.random.default_rng(0))
    (mel,) = runner.audio_decoder.solve_mels([acoustic_input], SolverConfig(FLOW_STEPS), NULL_MONITOR)
    stretched_mel = F.interpolate(mel.T[None], round(len(mel) * ratio) + 1, mode="linear")[0].T
    (stretched_samples,) = runner.audio_decoder.vocode_mels([stretched_mel], NULL_MONITOR)
    samples = resample(stretched_samples, sample_rate * ratio, sample_rate)[:sample_count]
    return TrainingExample(line.text, line.codes, [], model.encoder.extract_features(samples).cpu(), line.reference)


def build_examples(context: InferenceContext, effect: Effect, lines: list[GeneratedLine]) -> list[TrainingExample]:
    """Apply `effect` to each line, cycling through `STRENGTHS`."""
    examples = []
    for line, strength in zip(lines, cycle(STRENGTHS)):
        if effect.semitones:
            example = shift_pitch(context, line, strength * effect.semitones)
        else:
            example = change_speed(line, effect.speed**strength)
        examples.append(replace(example, strength=strength))
    return examples


def train_adapter(context: InferenceContext, name: str, lines: list[GeneratedLine]) -> None:
    """Train the built-in adapter `name`, and overwrite its files."""
    effect = EFFECTS[name]
    lora_configs = PITCH_LORA_CONFIGS if effect.semitones else SPEED_LORA_CONFIGS
    duration_seconds = PITCH_TRAINING_SECONDS if effect.semitones else SPEED_TRAINING_SECONDS
    trainer = AdapterTrainer(context.model, build_examples(context, effect, lines), duration_seconds, lora_configs)
    start_time = time.monotonic()
    while not trainer.should_stop:
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds >= duration_seconds:
            break
        trainer.step(elapsed_seconds, elapsed_seconds / duration_seconds)
    trainer.run_final_validation(duration_seconds)
    adapter_card = create_adapter_card(context.targets, name.capitalize(), effect.description)
    output_directory = BUILT_IN_ADAPTERS_DIRECTORY / name
    write_adapter(output_directory, trainer.get_best_deltas(), adapter_card, context.targets, torch.float16)
    print(name, trainer.evaluations[-1], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(EFFECTS), help="default: all")
    names = parser.parse_args().names or EFFECTS
    with Engine().locked() as context:
        lines = generate_lines(context)
        for name in names:
            train_adapter(context, name, lines)


if __name__ == "__main__":
    main()
