"""Finds recorded speech with transcripts, and aligns the two with the model's content tokenizer."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import torch

from recipe.codes import (
    NUM_PITCH_CLASSES,
    PHONE_ID_COLUMN,
    SILENCE_ID,
    FloatArray,
    IntArray,
    Pronunciation,
    compute_code_logits,
)
from recipe.data.corpus import SAMPLE_RATE, SAMPLES_PER_CODE, Utterance, estimate_semitones, normalize_level
from timbrel.audio.reader import read_audio
from timbrel.errors import Refused
from timbrel.models.asr.service import AudioClip
from timbrel.models.vevo2.model import Vevo2Model
from timbrel.training.discovery import find_audio_files, list_files

TEST_SPEAKERS = frozenset({"1089", "4970", "7021", "5683", "8463", "260"})  # LibriSpeech IDs, never trained on
MAX_CLIP_SECONDS = 29
LOG_ZERO = -1e9


def get_speaker_id(path: Path) -> str:
    """Return the number that starts a LibriSpeech filename, or else the name of the clip's directory."""
    prefix = path.name.partition("-")[0]
    return prefix if prefix.isdigit() else path.parent.name


def find_transcribed_clips(directory: Path) -> list[tuple[Path, str]]:
    """Return (audio path, transcript) pairs in round-robin order of speakers, so that any prefix has many voices.

    `TEST_SPEAKERS` are excluded. Raises `Refused` if no clip remains.
    """
    librispeech_transcripts = dict(_read_librispeech_transcripts(directory))
    audio_files, _ = find_audio_files(directory)
    clips_by_speaker = defaultdict[str, list[tuple[Path, str]]](list)
    for audio_file in audio_files:
        transcript = audio_file.transcript or librispeech_transcripts.get(audio_file.path.stem)
        speaker_id = get_speaker_id(audio_file.path)
        if transcript and speaker_id not in TEST_SPEAKERS:
            clips_by_speaker[speaker_id].append((audio_file.path, transcript))
    if not clips_by_speaker:
        raise Refused(f"{directory} contains no recordings with transcripts, except those of held-out test speakers.")
    rounds = zip_longest(*(clips_by_speaker[speaker_id] for speaker_id in sorted(clips_by_speaker)))
    return [clip for clip in chain.from_iterable(rounds) if clip is not None]


def _read_librispeech_transcripts(directory: Path) -> Iterator[tuple[str, str]]:
    """Yield (clip name, lowercase transcript) pairs from every `*.trans.txt` file."""
    for path in list_files(directory):
        if path.name.endswith(".trans.txt"):
            for line in path.read_text("utf-8").splitlines():
                clip_name, _, transcript = line.partition(" ")
                yield clip_name, transcript.lower()


@torch.no_grad()
def align_recording(
    model: Vevo2Model, path: Path, text: str, phonemes: str, rng: np.random.Generator
) -> Utterance | None:
    """Label a recording. Returns None if it exceeds `MAX_CLIP_SECONDS`, is unvoiced, or is too short for `phonemes`."""
    samples = read_audio(path, SAMPLE_RATE, MAX_CLIP_SECONDS + 1)
    code_count = len(samples) // SAMPLES_PER_CODE
    samples = normalize_level(samples[: code_count * SAMPLES_PER_CODE], rng)
    if len(samples) > MAX_CLIP_SECONDS * SAMPLE_RATE:
        return None
    semitones = estimate_semitones(samples)
    if semitones is None:
        return None

    encoder = model.encoder
    chroma = encoder.compute_chroma(samples, NUM_PITCH_CLASSES)
    whisper_features = encoder.compute_whisper_features(AudioClip(model.asr, samples, model.codec.sample_rate))
    code_log_probs = compute_code_logits(encoder.content_tokenizer, chroma, whisper_features).log_softmax(1)
    # Marginalize over the word-start flag and the pitch class.
    phone_log_probs = code_log_probs.view(len(code_log_probs), -1, 2 * NUM_PITCH_CLASSES).logsumexp(2)

    phone_features = Pronunciation.from_phonemes(phonemes).phone_features
    transcript_ids = phone_features[:, PHONE_ID_COLUMN]
    phone_ids = compute_viterbi_path(phone_log_probs.cpu().numpy(), transcript_ids[transcript_ids != SILENCE_ID])
    if phone_ids is None:
        return None
    return Utterance(
        speaker=get_speaker_id(path),
        text=text,
        samples_fp16=samples.astype(np.float16),
        phone_ids=phone_ids,
        semitones=semitones,
        phone_features=phone_features,
        durations=np.empty(0),
    )


def compute_viterbi_path(phone_log_probs: FloatArray, target_ids: IntArray) -> IntArray | None:
    """Return the most likely phone ID for each frame of `phone_log_probs` [frames, len(PHONES)].

    The path visits all of `target_ids` in order, with an optional pause before each word and at both ends. Returns
    None if there are too few frames.
    """
    word_starts = np.flatnonzero(target_ids % 2)
    states = np.insert(target_ids, np.union1d(word_starts, [0, len(target_ids)]), SILENCE_ID)
    emissions = phone_log_probs[:, states // 2]
    follows_pause = np.roll(states, 1) == SILENCE_ID

    scores = np.where(np.arange(len(states)) < 2, emissions[0], LOG_ZERO)
    backpointers = np.zeros(emissions.shape, np.int64)  # 0: stay, 1: advance, 2: skip a pause
    for frame in range(1, len(emissions)):
        padded_scores = np.pad(scores, (2, 0), constant_values=LOG_ZERO)
        skip_scores = np.where(follows_pause, padded_scores[:-2], LOG_ZERO)
        transition_scores = np.stack([scores, padded_scores[1:-1], skip_scores])
        backpointers[frame] = transition_scores.argmax(axis=0)
        scores = transition_scores.max(axis=0) + emissions[frame]

    final_scores = scores[-2:]  # the last phone, and the pause after it
    if final_scores.max() < LOG_ZERO / 2:
        return None
    state_index = len(states) - 2 + final_scores.argmax()
    path = np.zeros(len(emissions), np.int64)
    for frame in reversed(range(len(emissions))):
        path[frame] = states[state_index]
        state_index -= backpointers[frame, state_index]
    return path
