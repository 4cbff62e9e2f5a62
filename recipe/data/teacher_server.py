# /// script
# requires-python = ">=3.14,<3.15"  # onnxruntime has no build for 3.15
# dependencies = ["huggingface-hub", "onnx", "piper-tts==1.9.4"]
# ///
"""Serves Piper's phonemizer and voices over stdin and stdout, with one line of JSON per request and per response.

Piper is under the GPL, so it runs as a separate program and is not part of Timbrel.
"""

import base64
import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import constants, hf_hub_download

VOICES_REPO_ID = "rhasspy/piper-voices"
MAX_ETAG_TIMEOUT_SECONDS = 86_400  # some mirrors recommend years, and httpcore2 overflows past 24 days
ESPEAK_VOICE = "en"  # all three teachers were trained on British phonemes, whatever their accent
SAMPLES_PER_FRAME = 256
NOISE_SCALE = 0.5
DURATION_NOISE_SCALE = 0.45
BOS_SYMBOL = "^"
EOS_SYMBOL = "$"
PAD_SYMBOL = "_"


@cache
def load_voice(voice: str) -> tuple[Any, Any]:
    """Return the voice's ONNX session and config. The graph gets a second output: each input ID's frame count."""
    model = onnx.load(hf_hub_download(VOICES_REPO_ID, f"{voice}.onnx"))
    durations_name = next(node.output[0] for node in model.graph.node if node.op_type == "Ceil")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(durations_name))
    config = json.loads(Path(hf_hub_download(VOICES_REPO_ID, f"{voice}.onnx.json")).read_bytes())
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1  # one server runs on each free core
    return onnxruntime.InferenceSession(model.SerializeToString(), session_options), config


@cache
def load_phonemizer() -> Any:
    """Import Piper lazily, since a machine that already has the phonemes needs only onnxruntime."""
    from piper_tts.phonemize_espeak import EspeakPhonemizer

    return EspeakPhonemizer()


def synthesize_phonemes(voice: str, phonemes: str, length_scale: float) -> dict[str, Any]:
    """Return base64 float32 audio, the symbols that `voice` knows, and the durations of those, BOS and EOS."""
    session, config = load_voice(voice)
    symbol_ids = config["phoneme_id_map"]
    sample_rate = config["audio"]["sample_rate"]
    symbols = "".join(symbol for symbol in phonemes if symbol in symbol_ids)
    input_ids = []
    for symbol in BOS_SYMBOL + symbols:
        input_ids += [symbol_ids[symbol][0], symbol_ids[PAD_SYMBOL][0]]
    input_ids += symbol_ids[EOS_SYMBOL]
    inputs = {
        "input": np.array([input_ids]),
        "input_lengths": np.array([len(input_ids)]),
        "scales": np.array([NOISE_SCALE, length_scale, DURATION_NOISE_SCALE], np.float32),
    }
    waveform, frame_counts = session.run(None, inputs)
    # A symbol's duration includes that of the padding after it.
    symbol_frame_counts = np.add.reduceat(frame_counts.ravel(), np.arange(0, len(input_ids), 2))
    return {
        "phonemes": symbols,
        "durations_seconds": (symbol_frame_counts * SAMPLES_PER_FRAME / sample_rate).tolist(),
        "sample_rate": sample_rate,
        "samples": base64.b64encode(waveform.astype("<f4").tobytes()).decode(),
    }


def phonemize_text(text: str) -> dict[str, Any]:
    sentences = load_phonemizer().phonemize(ESPEAK_VOICE, text)
    return {"phonemes": " ".join("".join(symbols) for symbols in sentences)}


def main() -> None:
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_ETAG_TIMEOUT_SECONDS)
    with suppress(BrokenPipeError, KeyboardInterrupt), sys.stdout:  # the client may be terminated at any time
        for line in sys.stdin:
            request = json.loads(line)
            response = synthesize_phonemes(**request) if "voice" in request else phonemize_text(**request)
            print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
