"""Find the stage that loses the most quality: `uv run python benchmarks/stage_ablation.py TEACHER`.

Each stage in turn receives ground-truth input from a teacher, and DNSMOS scores the output.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from metrics import TEST_SENTENCES, compute_dnsmos

from timbrel import Engine
from timbrel.audio import Samples
from timbrel.bench.pipeline import unwrap_vevo2
from timbrel.library.voices import BuiltInVoice
from timbrel.models.asr.service import AudioClip
from timbrel.models.inputs import AcousticInput, DecodeOptions
from timbrel.take import Take
from timbrel.tasks.reference_audio import get_encoded_reference
from timbrel.types.request import DEFAULT_MODEL
from timbrel.utils.progress import NULL_MONITOR

sys.path.append(str(Path(__file__).parents[1]))
from recipe.data.corpus import label_teacher_output
from recipe.data.teachers import TEACHERS, TeacherClient


def synthesize_conditions(
    engine: Engine, client: TeacherClient, teacher_name: str, text: str, seed: int
) -> dict[str, Samples]:
    """Return the audio of `text` under each ablation condition, from the teacher's own to the whole model's."""
    rng = np.random.default_rng(seed)
    ground_truth = label_teacher_output(teacher_name, text, client.synthesize_text(teacher_name, text), 1, rng)
    assert ground_truth
    from_ar_codes = engine.say(text, teacher_name, seed=seed).samples
    clip = AudioClip(engine.model.asr, ground_truth.samples, engine.rate)
    with engine.locked() as context:
        model, runner = unwrap_vevo2(context)
        reference = get_encoded_reference(context, BuiltInVoice(teacher_name), None, NULL_MONITOR)
        inputs = [
            AcousticInput(reference, ground_truth.codes.tolist(), rng),
            AcousticInput(reference, model.encoder.encode_speech(clip), rng),
        ]
        from_true_codes, from_tokenizer_codes = runner.decode_audio(inputs, DecodeOptions(), NULL_MONITOR)
        true_mel = model.encoder.extract_features(clip.samples)
        (from_true_mel,) = runner.audio_decoder.vocode_mels([true_mel], NULL_MONITOR)
    return {
        "Teacher": ground_truth.samples,
        "Vocoder, true mel": from_true_mel,
        "Flow and vocoder, true codes": from_true_codes,
        "Flow and vocoder, tokenizer's codes": from_tokenizer_codes,
        "Flow and vocoder, AR model's codes": from_ar_codes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher", choices=list(TEACHERS))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    engine = Engine(arguments.model)
    takes_by_condition = defaultdict[str, list[Take]](list)
    with TeacherClient() as client:
        for seed, text in enumerate(TEST_SENTENCES):
            for condition, samples in synthesize_conditions(engine, client, arguments.teacher, text, seed).items():
                takes_by_condition[condition].append(Take(samples, engine.rate, seed))
    for condition, takes in takes_by_condition.items():
        overall_score, p808_score = compute_dnsmos(takes)
        print(f"{condition:40} overall {overall_score:.2f}, P.808 {p808_score:.2f}", flush=True)


if __name__ == "__main__":
    main()
