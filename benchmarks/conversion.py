"""Measure the WER and the speed of voice conversion: `uv run python benchmarks/conversion.py DIRECTORY VOICE`.

DIRECTORY contains recordings with transcripts, as for training.
"""

import argparse
import time
from pathlib import Path

from metrics import AsrEvaluator

from timbrel import Engine
from timbrel.training.discovery import find_audio_files

CLIP_COUNT = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("voice")
    arguments = parser.parse_args()
    engine = Engine()
    evaluator = AsrEvaluator()
    audio_files, _ = find_audio_files(arguments.directory)
    clips = [audio_file for audio_file in audio_files if audio_file.transcript][:CLIP_COUNT]
    transcripts = [clip.transcript or "" for clip in clips]
    engine.transcribe(clips[0].path)  # loads Whisper before the timing starts
    for with_style in (False, True):
        start_time = time.perf_counter()
        takes = [engine.convert(clip.path, arguments.voice, with_style=with_style, seed=1) for clip in clips]
        real_time_factor = (time.perf_counter() - start_time) / sum(take.seconds for take in takes)
        wer = evaluator.compute_wer(transcripts, [evaluator.transcribe(take) for take in takes])
        print(f"{with_style=}: WER {wer:.1%}, real-time factor {real_time_factor:.2f}", flush=True)


if __name__ == "__main__":
    main()
