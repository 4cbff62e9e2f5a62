"""Measures the F0 of a source and of a reference, so that one can be shifted into the range of the other."""

import numpy as np

from timbrel.audio import Samples
from timbrel.audio.pitch import PITCH_SAMPLE_RATE, FloatArray, track_pitch
from timbrel.audio.reader import resample
from timbrel.audio.source import AudioSource
from timbrel.models.inputs import EncodedReference
from timbrel.models.interface import SpeechModel
from timbrel.tasks.reference_audio import load_voice_audio

EXCERPT_COUNT = 8
EXCERPT_SECONDS = 3


def track_source_pitch(source: AudioSource) -> FloatArray:
    """Return the F0 in Hz of excerpts from across `source`. One shift for the whole source preserves its melody."""
    speech_ranges = source.find_speech_ranges(EXCERPT_SECONDS)
    indices = np.unique(np.linspace(0, len(speech_ranges) - 1, EXCERPT_COUNT).round().astype(int))
    return np.concatenate([_track_f0(source.read(speech_ranges[index]), source.sample_rate) for index in indices])


def track_reference_pitch(model: SpeechModel, reference: EncodedReference) -> FloatArray:
    """Return the F0 in Hz of the reference's clip. The result is empty if it has no clip."""
    if not reference.clip:
        return np.empty(0)
    clip = load_voice_audio(model, reference.clip)
    return _track_f0(clip.samples, clip.sample_rate)


def _track_f0(samples: Samples, sample_rate: int) -> FloatArray:
    return track_pitch(resample(samples, sample_rate, PITCH_SAMPLE_RATE))
