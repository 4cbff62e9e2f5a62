"""Compare a trained voice adapter with zero-shot cloning: `uv run python benchmarks/voice.py DIRECTORY`.

DIRECTORY contains short clips of one speaker. Every eighth clip is a test clip that the trainer never receives.
Exits with status 1 if the adapter misses a target.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from metrics import TEST_SENTENCES, AsrEvaluator, compute_speaker_similarity

from timbrel import Engine
from timbrel.training.discovery import AudioFileEntry, find_audio_files

MIN_SIMILARITY = 0.88
MIN_SIMILARITY_GAIN = 0.08  # over zero-shot cloning
MAX_WER = 0.10
TEST_CLIP_STRIDE = 8
TEXTS = TEST_SENTENCES * 2


def copy_clips(clips: list[AudioFileEntry], output_directory: Path, *, with_transcripts: bool) -> None:
    output_directory.mkdir()
    for clip in clips:
        copied_path = Path(shutil.copy(clip.path, output_directory))
        if clip.transcript and with_transcripts:
            copied_path.with_suffix(".txt").write_text(clip.transcript, encoding="utf-8")


def evaluate_voice(
    engine: Engine, evaluator: AsrEvaluator, label: str, voice_path: Path | None, test_paths: list[Path]
) -> tuple[float, float]:
    """Synthesize `TEXTS` with the active adapters. Prints and returns the speaker similarity and the WER."""
    takes = [engine.say(text, voice_path, seed=seed) for seed, text in enumerate(TEXTS)]
    wer = evaluator.compute_wer(TEXTS, [evaluator.transcribe(take) for take in takes])
    similarity = compute_speaker_similarity(test_paths, takes)
    print(f"{label:8} speaker similarity {similarity:.3f}, WER {wer:.1%}", flush=True)
    return similarity, wer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--no-transcripts", action="store_true", help="transcribe the clips with Whisper instead")
    arguments = parser.parse_args()
    clips, _ = find_audio_files(arguments.directory)
    test_paths = [clip.path for clip in clips[TEST_CLIP_STRIDE // 2 :: TEST_CLIP_STRIDE]]
    train_clips = [clip for clip in clips if clip.path not in test_paths]
    engine = Engine()
    evaluator = AsrEvaluator()
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["TIMBREL_HOME"] = scratch_directory
        train_directory = Path(scratch_directory, "recordings")
        adapter_path = Path(scratch_directory, "voice")
        copy_clips(train_clips, train_directory, with_transcripts=not arguments.no_transcripts)
        result = engine.train(train_directory, adapter_path, minutes=arguments.minutes, have_right=True)
        steps = {evaluation.part: evaluation.steps for evaluation in result.checks}
        print(f"{result.started.speech_seconds:.0f} s of speech, {result.seconds:.0f} s of training, steps {steps}")

        engine.set_adapters([])
        cloned_similarity, _ = evaluate_voice(engine, evaluator, "cloned", adapter_path / "voice.flac", test_paths)
        engine.set_adapters([adapter_path])
        similarity, wer = evaluate_voice(engine, evaluator, "trained", None, test_paths)
    required_similarity = max(MIN_SIMILARITY, cloned_similarity + MIN_SIMILARITY_GAIN)
    return 1 if similarity < required_similarity or wer > MAX_WER else 0


if __name__ == "__main__":
    sys.exit(main())
