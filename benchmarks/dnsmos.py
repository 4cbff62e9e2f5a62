# /// script
# requires-python = ">=3.14,<3.15"  # onnxruntime has no build for 3.15
# dependencies = ["speechmos==0.0.1.1", "onnxruntime", "librosa", "requests"]
# ///
"""Print the DNSMOS overall and P.808 scores of a 16 kHz audio file, averaged over 9 s windows."""

import sys
from statistics import fmean

import soundfile
from speechmos import dnsmos

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 144_160
HOP_SAMPLES = 72_000


def main() -> None:
    samples, _ = soundfile.read(sys.argv[1])
    window_starts = range(0, max(1, len(samples) - WINDOW_SAMPLES), HOP_SAMPLES)
    window_scores = [dnsmos.run(samples[start : start + WINDOW_SAMPLES], SAMPLE_RATE) for start in window_starts]
    overall_score = fmean(scores["ovrl_mos"] for scores in window_scores)
    p808_score = fmean(scores["p808_mos"] for scores in window_scores)
    print(overall_score, p808_score)


if __name__ == "__main__":
    main()
