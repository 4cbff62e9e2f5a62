"""Utterances labeled with a phone and a pitch for every 40 ms, and their on-disk store."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recipe.codes import (
    BASE_F0_HZ,
    PHONE_ID_COLUMN,
    SEMITONES_PER_OCTAVE,
    SILENCE_ID,
    FloatArray,
    IntArray,
    Pronunciation,
    compute_content_codes,
    round_durations,
)
from recipe.data.teachers import TeacherOutput
from timbrel.audio import Samples, pitch
from timbrel.audio.loudness import REFERENCE_RMS, compute_rms
from timbrel.audio.reader import resample
from timbrel.utils.files import write_atomically

SAMPLE_RATE = 24_000
SAMPLES_PER_CODE = 960
CODES_PER_SECOND = SAMPLE_RATE // SAMPLES_PER_CODE
DITHER_STD = 1e-4
MAX_SILENCE_STD = 0.002
MIN_PAUSE_CODES = 4


@dataclass(frozen=True, eq=False)
class Utterance:
    """One labeled clip at `SAMPLE_RATE`."""

    speaker: str  # a teacher's name, "<teacher> <speed>", or the ID of a recorded speaker
    text: str
    samples_fp16: FloatArray  # [codes * SAMPLES_PER_CODE]
    phone_ids: IntArray  # [codes]
    semitones: FloatArray  # [codes], relative to BASE_F0_HZ
    phone_features: IntArray  # [phones, 4], as in `Pronunciation`
    durations: FloatArray  # [phones], in codes; empty unless a teacher synthesized the clip

    @property
    def samples(self) -> Samples:
        return self.samples_fp16.astype(np.float32)

    @property
    def codes(self) -> IntArray:
        return compute_content_codes(self.phone_ids, self.semitones)


class UtteranceStore:
    """A directory with one `.npz` file per utterance, so that an interrupted run loses no data.

    The keys in those files are a stored format, independent of `Utterance`'s field names.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._loaded_paths: set[Path] = set()

    def __contains__(self, name: str) -> bool:
        return self._get_path(name).exists()

    def save_utterance(self, name: str, utterance: Utterance) -> None:
        with write_atomically(self._get_path(name)) as temporary_path, temporary_path.open("wb") as file:
            np.savez(
                file,
                voice=utterance.speaker,
                text=utterance.text,
                stored=utterance.samples_fp16,
                sounds=utterance.phone_ids,
                semitones=utterance.semitones,
                rows=utterance.phone_features,
                lengths=utterance.durations,
            )

    def load_new_utterances(self) -> Iterator[Utterance]:
        """Yield the utterances that any process has saved since the previous call."""
        for path in sorted(set(self._directory.glob("*.npz")) - self._loaded_paths):
            self._loaded_paths.add(path)
            with np.load(path) as arrays:
                utterance = Utterance(
                    speaker=str(arrays["voice"]),
                    text=str(arrays["text"]),
                    samples_fp16=arrays["stored"],
                    phone_ids=arrays["sounds"],
                    semitones=arrays["semitones"],
                    phone_features=arrays["rows"],
                    durations=arrays["lengths"],
                )
            yield utterance

    def _get_path(self, name: str) -> Path:
        return self._directory / f"{name}.npz"


def label_teacher_output(
    teacher_name: str, text: str, output: TeacherOutput, speed: float, rng: np.random.Generator
) -> Utterance | None:
    """Build an utterance from a teacher's audio and durations. Returns None if the audio has no voiced frame.

    The audio is resampled to play `speed` times as fast, which simulates a speaker with another vocal tract length.
    """
    pronunciation = Pronunciation.from_phonemes(output.phonemes)
    phone_features = pronunciation.phone_features
    symbol_durations = output.durations_seconds * CODES_PER_SECOND / speed
    durations = np.bincount(pronunciation.symbol_to_phone, symbol_durations, len(phone_features))
    durations[-1] += rng.uniform(1, 4)  # trailing silence
    phone_ids = phone_features[:, PHONE_ID_COLUMN].repeat(round_durations(durations))

    waveform = resample(output.samples, output.sample_rate * speed, SAMPLE_RATE)
    sample_count = len(phone_ids) * SAMPLES_PER_CODE
    # Piper's audio leads its durations by one code.
    delayed_waveform = np.pad(waveform, (SAMPLES_PER_CODE, sample_count))[:sample_count]
    samples = normalize_level(delayed_waveform, rng)
    semitones = estimate_semitones(samples)
    if semitones is None:
        return None
    return Utterance(
        speaker=teacher_name if speed == 1 else f"{teacher_name} {speed}",
        text=text,
        samples_fp16=samples.astype(np.float16),
        phone_ids=_label_pauses(phone_ids, samples),
        semitones=semitones,
        phone_features=phone_features,
        durations=durations,
    )


def normalize_level(samples: Samples, rng: np.random.Generator) -> Samples:
    """Scale `samples` to `REFERENCE_RMS` and add dither."""
    gain = REFERENCE_RMS / (compute_rms(samples) + 1e-9)
    dither = rng.normal(0, DITHER_STD, len(samples))
    return np.asarray(samples * gain + dither, np.float32)


def estimate_semitones(samples: Samples) -> FloatArray | None:
    """Return the pitch at the center of each code in semitones above `BASE_F0_HZ`, or None if nothing is voiced."""
    f0_hz = pitch.track_pitch(resample(samples, SAMPLE_RATE, pitch.PITCH_SAMPLE_RATE))
    if not len(f0_hz):
        return None
    # The pitch frames are centered within the clip.
    frame_offsets = np.arange(len(f0_hz)) - (len(f0_hz) - 1) / 2
    frame_seconds = frame_offsets * pitch.PITCH_HOP_SECONDS + len(samples) / SAMPLE_RATE / 2
    code_seconds = (np.arange(len(samples) // SAMPLES_PER_CODE) + 0.5) / CODES_PER_SECOND
    return np.interp(code_seconds, frame_seconds, SEMITONES_PER_OCTAVE * np.log2(f0_hz / BASE_F0_HZ))


def _label_pauses(phone_ids: IntArray, samples: Samples) -> IntArray:
    """Relabel runs of at least `MIN_PAUSE_CODES` silent codes as silence, since a teacher may pause inside a phone."""
    is_silent = samples.reshape(len(phone_ids), -1).std(axis=1) < MAX_SILENCE_STD
    window = np.ones(MIN_PAUSE_CODES)
    is_pause_start = np.convolve(is_silent, window)[MIN_PAUSE_CODES - 1 :] == MIN_PAUSE_CODES
    is_pause = np.convolve(is_pause_start, window)[: len(phone_ids)] > 0
    return np.where(is_pause, SILENCE_ID, phone_ids)
