"""Atomic writing of audio files, tagged as synthetic speech."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import soundfile

from timbrel.audio import Samples
from timbrel.audio.id3 import prepend_id3_tag
from timbrel.errors import Refused
from timbrel.utils.files import require_writable_parent, write_atomically
from timbrel.utils.paths import PathLike

# libsndfile's container and default encoding.
FORMATS_BY_SUFFIX = {
    ".wav": ("WAV", "PCM_16"),
    ".flac": ("FLAC", "PCM_16"),
    ".mp3": ("MP3", "MPEG_LAYER_III"),
    ".ogg": ("OGG", "VORBIS"),
}
# The encoding that best preserves a source's samples, by container and bit depth.
HIGH_RESOLUTION_ENCODINGS = {
    ("WAV", 24): "PCM_24",
    ("WAV", 32): "FLOAT",
    ("FLAC", 24): "PCM_24",
    ("FLAC", 32): "PCM_24",
}
BIT_DEPTHS_BY_ENCODING = {"PCM_24": 24, "PCM_32": 32, "FLOAT": 32, "DOUBLE": 32}
DEFAULT_BIT_DEPTH = 16
SYNTHETIC_SPEECH_TAGS = {"comment": "Synthetic speech", "software": "Timbrel"}
WRITE_BLOCK_FRAMES = 65_536  # libsndfile's Vorbis encoder overflows its stack on one long write
MAX_WAV_BYTES = 2**32 - 2**16  # the header's size fields have 32 bits


@dataclass(frozen=True)
class AudioFormat:
    """The sample format of an audio file, independent of its container."""

    sample_rate: int
    channel_count: int = 1
    bit_depth: int = DEFAULT_BIT_DEPTH


def get_audio_format(audio_file: soundfile.SoundFile) -> AudioFormat:
    bit_depth = BIT_DEPTHS_BY_ENCODING.get(audio_file.subtype, DEFAULT_BIT_DEPTH)
    return AudioFormat(audio_file.samplerate, audio_file.channels, bit_depth)


def validate_output_path(path: PathLike) -> None:
    """Raise `Refused` if `write_audio` would reject `path`, so that a caller can fail before it synthesizes."""
    _validate_output_file(Path(path))
    require_writable_parent(Path(path))


def validate_file_format(file_format: str) -> None:
    """Raise `Refused` unless `file_format` is a supported suffix without its dot."""
    if f".{file_format}" not in FORMATS_BY_SUFFIX:
        supported_formats = ", ".join(suffix.removeprefix(".") for suffix in FORMATS_BY_SUFFIX)
        raise Refused(f"The file format must be one of {supported_formats}, got {file_format!r}.")


def write_audio(path: PathLike, chunks: Iterable[Samples], audio_format: AudioFormat | int, **tags: str) -> None:
    """Write `chunks` to `path` atomically. An integer `audio_format` is the sample rate of 16-bit mono."""
    if isinstance(audio_format, int):
        audio_format = AudioFormat(audio_format)
    with open_audio_writer(Path(path), audio_format, tags) as write_chunk:
        for chunk in chunks:
            write_chunk(chunk)


@contextmanager
def open_audio_writer(
    path: Path, audio_format: AudioFormat, tags: Mapping[str, str]
) -> Iterator[Callable[[Samples], None]]:
    """Yield a function that appends samples. `path`, whose suffix sets the container, changes only on a clean exit.

    Raises `Refused` if the file cannot be written.
    """
    _validate_output_file(path)
    container, default_encoding = FORMATS_BY_SUFFIX[path.suffix.lower()]
    encoding = HIGH_RESOLUTION_ENCODINGS.get((container, audio_format.bit_depth), default_encoding)
    bytes_per_frame = audio_format.channel_count * audio_format.bit_depth // 8

    with write_atomically(path, create_parents=False, follow_symlinks=True) as temporary_path:
        needs_id3_tag = container == "MP3" and bool(tags)
        try:
            audio_file = open_tagged_file(
                temporary_path, audio_format, container, encoding, {} if needs_id3_tag else tags
            )
        except soundfile.LibsndfileError as error:
            description = f"{audio_format.channel_count}-channel audio at {audio_format.sample_rate} Hz"
            raise Refused(f"Cannot write {path} with {description}: {error.error_string}") from error

        def write_chunk(chunk: Samples) -> None:
            if container == "WAV" and (audio_file.frames + len(chunk)) * bytes_per_frame > MAX_WAV_BYTES:
                raise Refused(f"{path} would exceed the 4 GB that a WAV file can hold. Use FLAC.")
            write_blocks(audio_file, chunk)

        try:
            with audio_file:
                yield write_chunk
        except soundfile.LibsndfileError as error:
            raise Refused(f"Cannot write {path}: {error.error_string} The disk may be full.") from error
        _require_complete_write(temporary_path)
        if needs_id3_tag:
            prepend_id3_tag(temporary_path, {**tags, **SYNTHETIC_SPEECH_TAGS})


def open_tagged_file(
    destination: Path | IO[bytes],
    audio_format: AudioFormat,
    container: str,
    encoding: str,
    tags: Mapping[str, str],
    **options: Any,
) -> soundfile.SoundFile:
    """Open a `SoundFile` for writing, with the non-empty `tags` and `SYNTHETIC_SPEECH_TAGS`. `options` go to it."""
    audio_file = soundfile.SoundFile(
        destination, "w", audio_format.sample_rate, audio_format.channel_count, encoding, format=container, **options
    )
    for name, value in {**tags, **SYNTHETIC_SPEECH_TAGS}.items():
        if value:
            setattr(audio_file, name, value)
    return audio_file


def write_blocks(audio_file: soundfile.SoundFile, samples: Samples) -> None:
    """Append `samples` in blocks that every encoder accepts."""
    for start in range(0, len(samples), WRITE_BLOCK_FRAMES):
        audio_file.write(samples[start : start + WRITE_BLOCK_FRAMES])


def encode_flac(samples: Samples, sample_rate: int) -> bytes:
    """Encode a person's own recording as 24-bit FLAC, without the synthetic speech tags."""
    buffer = io.BytesIO()
    soundfile.write(buffer, np.clip(samples, -1, 1), sample_rate, "PCM_24", format="FLAC")
    return buffer.getvalue()


def _require_complete_write(path: Path) -> None:
    """Raise `OSError` if `path` cannot grow: libsndfile does not report a failure of the writes that close a file."""
    size_bytes = path.stat().st_size
    with path.open("ab") as file:
        file.write(b"\0")
    os.truncate(path, size_bytes)


def _validate_output_file(path: Path) -> None:
    try:
        if path.is_dir():
            raise Refused(f"Cannot write {path}: it is a directory.")
        if path.suffix.lower() not in FORMATS_BY_SUFFIX:
            raise Refused(f"Cannot write {path}: its name must end in one of {', '.join(FORMATS_BY_SUFFIX)}.")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise Refused(f"Cannot write {path}: it is read-only.")
    except OSError as error:
        raise Refused(f"Cannot write {path}: {error.strerror}.") from error
