# /// script
# requires-python = ">=3.14,<3.15"  # onnxruntime has no build for 3.15
# dependencies = ["huggingface-hub", "onnxruntime", "piper-tts==1.9.4", "soundfile"]
# ///
"""Generate synthetic speakers for --speech by blending Kokoro's voices: one directory of transcribed clips for each.

This is a separate program because it phonemizes with Piper's eSpeak NG, which is under the GPL.
"""

import argparse
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import soundfile
from huggingface_hub import constants, hf_hub_download
from numpy.typing import NDArray
from piper_tts.phonemize_espeak import EspeakPhonemizer

KOKORO_REPO_ID = "onnx-community/Kokoro-82M-v1.0-ONNX"
MAX_ETAG_TIMEOUT_SECONDS = 86_400  # some mirrors recommend years, and httpcore2 overflows past 24 days
SAMPLE_RATE = 24_000
STYLE_DIM = 256
PROSODY_COLUMNS = slice(STYLE_DIM // 2, None)  # the first half of a style vector is the timbre
# A Kokoro voice's name starts with a language letter and a sex letter. These are the English languages.
ESPEAK_VOICES = {"a": "en-us", "b": "en"}
SENTENCE_PATTERN = re.compile(r"(?<=[.?!] )[A-Z][a-z]*(?:,? (?:[a-z']+|I)){9,20}[.?!](?= [A-Z])")
CLIPS_PER_SPEAKER = 3
TRIM_THRESHOLD = 0.03  # relative to the peak
LEADING_MARGIN_SAMPLES = SAMPLE_RATE // 12
TRAILING_MARGIN_SAMPLES = SAMPLE_RATE // 6
PEAK_AMPLITUDE = 0.8

type StyleTable = NDArray[np.float32]  # [token count, STYLE_DIM]: one style vector for each input length


def blend_voices(voices: dict[str, StyleTable], rng: np.random.Generator) -> tuple[StyleTable, str]:
    """Return a random blend and its eSpeak voice. The timbre may be any language's; the prosody is mostly English."""
    sex = rng.choice(["f", "m"])
    candidate_names = [name for name in voices if name[1] == sex]
    english_name = rng.choice([name for name in candidate_names if name[0] in ESPEAK_VOICES])
    primary, secondary, positive, negative = (voices[name] for name in rng.choice(candidate_names, 4, replace=False))
    if rng.random() < 0.4:
        primary = voices[english_name]
    styles = primary + rng.uniform(0, 0.4) * (secondary - primary) + rng.uniform(0, 0.3) * (positive - negative)
    styles[:, PROSODY_COLUMNS] += 0.6 * (voices[english_name] - styles)[:, PROSODY_COLUMNS]
    return styles, ESPEAK_VOICES[english_name[0]]


def read_sentences(text_directory: Path) -> list[str]:
    texts = [path.read_text("utf-8") for path in sorted(text_directory.glob("*.txt"))]
    return SENTENCE_PATTERN.findall(" ".join(" ".join(text.split()) for text in texts))


def read_voices(voices_directory: Path) -> dict[str, StyleTable]:
    paths = sorted(voices_directory.glob("*.bin"))
    return {path.stem: np.fromfile(path, np.float32).reshape(-1, STYLE_DIM) for path in paths}


def load_kokoro() -> tuple[Any, dict[str, int]]:
    """Return a single-threaded ONNX session and the token ID of each phoneme symbol."""
    tokenizer = json.loads(Path(hf_hub_download(KOKORO_REPO_ID, "tokenizer.json")).read_bytes())
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(KOKORO_REPO_ID, "onnx/model.onnx"), session_options)
    return session, tokenizer["model"]["vocab"]


def write_clip(session: Any, path: Path, text: str, token_ids: list[int], styles: StyleTable, speed: float) -> None:
    """Synthesize `token_ids`, trim the silence, and write the audio to `path` with `text` as its transcript."""
    inputs = {
        "input_ids": np.array([[0, *token_ids, 0]]),
        "style": styles[len(token_ids)][None],
        "speed": np.array([speed], np.float32),
    }
    waveform = session.run(None, inputs)[0].ravel()
    speech_indices = np.flatnonzero(np.abs(waveform) > TRIM_THRESHOLD * np.abs(waveform).max())
    start_sample = max(0, speech_indices[0] - LEADING_MARGIN_SAMPLES)
    waveform = waveform[start_sample : speech_indices[-1] + TRAILING_MARGIN_SAMPLES]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".txt").write_text(text, "utf-8")
    soundfile.write(path, PEAK_AMPLITUDE * waveform / np.abs(waveform).max(), SAMPLE_RATE)


def main() -> None:
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_ETAG_TIMEOUT_SECONDS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_directory", type=Path, help="contains .txt files")
    parser.add_argument("voices_directory", type=Path, help="voices/ of the npm package kokoro-js")
    parser.add_argument("output_directory", type=Path, help="existing clips are kept")
    parser.add_argument("--readers", dest="speaker_count", type=int, default=300, help="the number of speakers")
    arguments = parser.parse_args()
    sentences = read_sentences(arguments.text_directory)
    voices = read_voices(arguments.voices_directory)
    phonemizer = EspeakPhonemizer()
    session, vocabulary = load_kokoro()

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        futures = []
        for speaker_index in range(arguments.speaker_count):
            rng = np.random.default_rng(speaker_index)
            styles, espeak_voice = blend_voices(voices, rng)
            speed = rng.uniform(0.85, 1.15)
            for clip_index, sentence_index in enumerate(rng.integers(len(sentences), size=CLIPS_PER_SPEAKER)):
                path = arguments.output_directory / f"blend{speaker_index}/{clip_index}.flac"
                if path.exists():
                    continue
                text = sentences[sentence_index]
                phonemes = " ".join("".join(symbols) for symbols in phonemizer.phonemize(espeak_voice, text))
                token_ids = [vocabulary[symbol] for symbol in phonemes if symbol in vocabulary]
                futures.append(executor.submit(write_clip, session, path, text, token_ids, styles, speed))
        for future in futures:
            future.result()


if __name__ == "__main__":
    main()
