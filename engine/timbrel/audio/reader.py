"""Audio file decoding, downmixing and resampling. A file's format is detected from its content, not its suffix."""

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import soundfile
import soxr

from timbrel.audio import Samples
from timbrel.audio.spool import create_scratch_file
from timbrel.errors import UnusableFileError

MIN_SAMPLE_RATE = 4_000
MAX_SAMPLE_RATE = 768_000
READ_BLOCK_FRAMES = 2**18
MIN_DOWNMIX_ENERGY_RATIO = 0.01  # to the loudest channel's energy; below it, the channels cancel
# The app registers Qt's FFmpeg in this group for .m4a and video files, which keeps Qt out of the engine.
DECODER_ENTRY_POINT_GROUP = "timbrel.audio_decoders"


@contextmanager
def open_audio(
    path: Path, max_seconds: float, check_cancelled: Callable[[], None] = lambda: None
) -> Iterator[soundfile.SoundFile]:
    """Open an audio file for reading, or raise `UnusableFileError`.

    If libsndfile does not support the format, a registered decoder first converts up to `max_seconds` to a scratch
    file. `check_cancelled` may raise to interrupt that.
    """
    with ExitStack() as exit_stack:
        try:
            # soundfile gets a file object without a name, because it treats the suffix ".raw" as headerless.
            named_file = exit_stack.enter_context(path.open("rb"))
            unnamed_file = exit_stack.enter_context(os.fdopen(named_file.fileno(), "rb", closefd=False))
            audio_file = soundfile.SoundFile(unnamed_file)
        except OSError as error:
            raise UnusableFileError(path, error.strerror or str(error)) from error
        except soundfile.LibsndfileError as error:
            scratch_file = exit_stack.enter_context(create_scratch_file())
            decoders = (entry_point.load() for entry_point in entry_points(group=DECODER_ENTRY_POINT_GROUP))
            if not any(decode(path, max_seconds, scratch_file, check_cancelled) for decode in decoders):
                raise UnusableFileError(path, "it is not a sound file, or it is damaged") from error
            scratch_file.seek(0)
            audio_file = soundfile.SoundFile(scratch_file, "r")
        yield exit_stack.enter_context(audio_file)


def read_audio(path: Path, sample_rate: int, max_seconds: float) -> Samples:
    """Read the first `max_seconds` of a file as mono samples at `sample_rate`, or raise `UnusableFileError`."""
    with open_audio(path, max_seconds) as audio_file:
        return _read_mono(audio_file, sample_rate, max_seconds, str(path))


def decode_audio(content: bytes, sample_rate: int, max_seconds: float, name: str) -> Samples:
    """Decode an in-memory file as `read_audio` does, with libsndfile only. `name` identifies it in errors."""
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as audio_file:
            return _read_mono(audio_file, sample_rate, max_seconds, name)
    except soundfile.LibsndfileError as error:
        raise UnusableFileError(name, "it is damaged") from error


def read_blocks(audio_file: soundfile.SoundFile, name: str, max_frames: int) -> Iterator[Samples]:
    """Yield up to `max_frames` further frames in blocks of [frames, channels]. `name` identifies the file in errors."""
    if not MIN_SAMPLE_RATE <= audio_file.samplerate <= MAX_SAMPLE_RATE:
        supported_range = f"{MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz"
        raise UnusableFileError(name, f"its sample rate is {audio_file.samplerate} Hz, outside {supported_range}")
    remaining_frames = max_frames
    try:
        while True:
            block = audio_file.read(min(remaining_frames, READ_BLOCK_FRAMES), dtype="float32", always_2d=True)
            if not len(block):
                return
            if not np.isfinite(block).all():
                raise UnusableFileError(name, "some of its samples are not numbers (NaN or infinity)")
            remaining_frames -= len(block)
            yield block
    except soundfile.LibsndfileError as error:
        raise UnusableFileError(name, "it is damaged") from error


def downmix_to_mono(samples: Samples) -> Samples:
    """Average the channels of [frames, channels]. If they cancel (inverted polarity), return the loudest instead."""
    if samples.ndim == 1 or samples.shape[1] == 1:
        return samples.reshape(-1)
    channel_count = samples.shape[1]
    downmix: Samples = samples @ np.full(channel_count, 1 / channel_count, np.float32)
    channel_energies = np.einsum("ij,ij->j", samples, samples)
    if downmix @ downmix < MIN_DOWNMIX_ENERGY_RATIO * channel_energies.max():
        return samples[:, channel_energies.argmax()].copy()
    return downmix


def resample(samples: Samples, source_rate: float, target_rate: float) -> Samples:
    """Resample mono samples to a length of `ceil(len(samples) * target_rate / source_rate)`."""
    if source_rate == target_rate:
        return samples
    length = math.ceil(len(samples) * target_rate / source_rate)
    return pad_or_trim(soxr.resample(samples, source_rate, target_rate, quality="HQ"), length)


def pad_or_trim(samples: Samples, length: int) -> Samples:
    """Truncate mono samples, or append zeros, so that there are exactly `length`."""
    return np.pad(samples[:length], (0, max(0, length - len(samples))))


def _read_mono(audio_file: soundfile.SoundFile, sample_rate: int, max_seconds: float, name: str) -> Samples:
    max_frames = int(max_seconds * audio_file.samplerate)
    mono_blocks = map(downmix_to_mono, read_blocks(audio_file, name, max_frames))
    samples = np.concatenate([np.empty(0, np.float32), *mono_blocks])
    return resample(samples, audio_file.samplerate, sample_rate)
