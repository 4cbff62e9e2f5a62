"""Measure the scores on the starter's model card: `uv run python benchmarks/starter.py SPEAKER_DIRECTORY...`.

Each directory contains transcribed clips of one speaker that is not in the training data.
"""

import argparse
import sys
from pathlib import Path
from textwrap import shorten

from metrics import TEST_SENTENCES, AsrEvaluator, compute_dnsmos, compute_speaker_similarity

from timbrel import Engine
from timbrel.audio.reader import read_audio
from timbrel.library.voices import list_built_in_voices
from timbrel.take import Take
from timbrel.training.discovery import AudioFileEntry, find_audio_files
from timbrel.types.request import DEFAULT_MODEL, DTYPE_NAMES

sys.path.append(str(Path(__file__).parents[1]))
from recipe.data.teachers import TEACHERS, TeacherClient

ROW_NAMES = ("teachers", "voices", "cloning", "long", "conversion")
TAKES_PER_VOICE = 40
REFERENCE_COUNT = 4
MIN_REFERENCE_SECONDS = 6
MAX_REFERENCE_SECONDS = 8
DURATION_PROBE_SAMPLE_RATE = 8000
CONVERSION_CLIP_COUNT = 50
CONVERSION_VOICES = ("john", "linda")


def score_takes(evaluator: AsrEvaluator, label: str, texts: list[str], takes: list[Take]) -> None:
    wer = evaluator.compute_batched_wer(texts, takes)
    overall_score, p808_score = compute_dnsmos(takes)
    print(f"{label}: WER {wer:.1%}, DNSMOS overall {overall_score:.2f}, P.808 {p808_score:.2f}", flush=True)


def score_teachers(evaluator: AsrEvaluator) -> None:
    with TeacherClient() as client:
        for name in TEACHERS:
            outputs = [client.synthesize_text(name, text) for text in TEST_SENTENCES]
            takes = [Take(output.samples, output.sample_rate, 0) for output in outputs]
            score_takes(evaluator, f"{name}'s teacher", TEST_SENTENCES, takes)


def score_built_in_voices(evaluator: AsrEvaluator, engine: Engine) -> None:
    texts = TEST_SENTENCES * (TAKES_PER_VOICE // len(TEST_SENTENCES))
    for voice in list_built_in_voices():
        takes = [engine.say(text, voice.name, seed=seed) for seed, text in enumerate(texts)]
        score_takes(evaluator, voice.name, texts, takes)


def has_reference_duration(clip: AudioFileEntry) -> bool:
    samples = read_audio(clip.path, DURATION_PROBE_SAMPLE_RATE, MAX_REFERENCE_SECONDS + 1)
    return MIN_REFERENCE_SECONDS <= len(samples) / DURATION_PROBE_SAMPLE_RATE <= MAX_REFERENCE_SECONDS


def score_cloning(
    evaluator: AsrEvaluator, engine: Engine, label: str, clips: list[AudioFileEntry], texts: list[str]
) -> None:
    """Synthesize each text from one reference clip, and measure the similarity to a third of the other clips."""
    references = [clip for clip in clips if has_reference_duration(clip)][:REFERENCE_COUNT]
    takes = []
    for seed, text in enumerate(texts):
        reference = references[seed % len(references)]
        takes.append(engine.say(text, reference.path, voice_text=reference.transcript, seed=seed))
    wer = evaluator.compute_batched_wer(texts, takes)
    other_paths = [clip.path for clip in clips if clip not in references]
    similarity = compute_speaker_similarity(other_paths[::3], takes)
    print(f"{label}: WER {wer:.1%}, speaker similarity {similarity:.3f}", flush=True)


def build_long_texts() -> list[str]:
    """Return ten sentences of 190 to 200 characters.

    Each follows a short sentence, because the engine splits a take's first sentence at a clause boundary.
    """
    clauses = [sentence[0].lower() + sentence[1:-1] for sentence in TEST_SENTENCES]
    strided_groups = [clauses[index::5] for index in range(5)]
    consecutive_groups = [clauses[4 * index : 4 * index + 4] for index in range(5)]
    texts = []
    for group in strided_groups + consecutive_groups:
        sentence = shorten(f"Then {', '.join(group)}", 199, placeholder="").rstrip(",")
        texts.append(f"Listen. {sentence}.")
    return texts


def score_conversion(evaluator: AsrEvaluator, engine: Engine, label: str, clips: list[AudioFileEntry]) -> None:
    """Convert the first clips, alternating between `CONVERSION_VOICES`."""
    clips = clips[:CONVERSION_CLIP_COUNT]
    takes = []
    for seed, clip in enumerate(clips):
        voice = CONVERSION_VOICES[seed % len(CONVERSION_VOICES)]
        takes.append(engine.convert(clip.path, voice, seed=seed))
    wer = evaluator.compute_batched_wer([clip.transcript or "" for clip in clips], takes)
    print(f"{label}: WER {wer:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speaker_directories", nargs="*", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto", choices=DTYPE_NAMES)
    parser.add_argument("--row", action="append", choices=ROW_NAMES, help="repeatable (default: all)")
    arguments = parser.parse_args()
    row_names = arguments.row or ROW_NAMES
    engine = Engine(arguments.model, dtype=arguments.dtype)
    evaluator = AsrEvaluator()
    if "teachers" in row_names:
        score_teachers(evaluator)
    if "voices" in row_names:
        score_built_in_voices(evaluator, engine)
    for directory in arguments.speaker_directories:
        audio_files, _ = find_audio_files(directory)
        clips = [audio_file for audio_file in audio_files if audio_file.transcript]
        if "cloning" in row_names:
            score_cloning(evaluator, engine, f"{directory.name}, cloned", clips, TEST_SENTENCES)
        if "long" in row_names:
            score_cloning(evaluator, engine, f"{directory.name}, long sentences", clips, build_long_texts())
        if "conversion" in row_names:
            score_conversion(evaluator, engine, f"{directory.name}, converted", clips)


if __name__ == "__main__":
    main()
