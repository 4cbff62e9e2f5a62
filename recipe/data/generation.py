"""Fills the utterance store with synthesized and recorded speech. This runs while the stages train."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from recipe.data.corpus import UtteranceStore, label_teacher_output
from recipe.data.forced_alignment import align_recording
from recipe.data.teachers import TEACHERS, TeacherClient
from timbrel.models.vevo2.model import Vevo2Model

MAX_TEACHER_UTTERANCES = 16_000  # about 25 hours, which take 4 GB of memory in each stage
TEACHER_PROBABILITIES = (0.42, 0.42, 0.16)  # the last teacher's synthesis is seven times slower
PERTURBED_SPEEDS = (0.86, 0.93, 1.08, 1.17)
SPEED_PERTURBATION_PROBABILITY = 0.22


def add_teacher_utterances(
    store: UtteranceStore, client: TeacherClient, phonemized_texts: list[tuple[str, str]], indices: Iterable[int]
) -> None:
    """Synthesize the (text, phonemes) pairs at `indices` that `store` lacks. Each index seeds its own choices.

    The first `len(TEACHERS)` indices give one utterance per teacher, without speed perturbation.
    """
    teacher_names = list(TEACHERS)
    for index in indices:
        utterance_name = f"lesson-{index:06}"
        if utterance_name in store:
            continue
        rng = np.random.default_rng(index)
        text, phonemes = phonemized_texts[index]
        is_initial = index < len(teacher_names)
        teacher_index = index if is_initial else rng.choice(len(teacher_names), p=TEACHER_PROBABILITIES)
        teacher_name = teacher_names[teacher_index]
        is_perturbed = rng.random() < SPEED_PERTURBATION_PROBABILITY and not is_initial
        speed = float(rng.choice(PERTURBED_SPEEDS)) if is_perturbed else 1
        output = client.synthesize_phonemes(teacher_name, phonemes, length_scale=rng.uniform(1, 1.15))
        if utterance := label_teacher_output(teacher_name, text, output, speed, rng):
            store.save_utterance(utterance_name, utterance)


def add_recorded_utterances(
    store: UtteranceStore, model: Vevo2Model, clips: Iterable[tuple[Path, str]], phonemes_by_text: dict[str, str]
) -> None:
    """Align the (audio path, transcript) pairs in `clips` that `store` lacks. A clip is identified by its digest."""
    for path, text in clips:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        utterance_name = f"reading-{digest}"
        if utterance_name in store:
            continue
        rng = np.random.default_rng(int(digest, 16))
        if utterance := align_recording(model, path, text, phonemes_by_text[text], rng):
            store.save_utterance(utterance_name, utterance)
