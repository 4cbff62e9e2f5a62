"""Generated audio: a whole take, or one chunk of a stream."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soundfile

from timbrel.audio import Samples
from timbrel.audio.reader import open_audio, read_blocks
from timbrel.audio.source import MAX_SOURCE_SECONDS
from timbrel.audio.writer import AudioFormat, get_audio_format, write_audio
from timbrel.utils.paths import PathLike


@dataclass(frozen=True)
class TextEdit:
    """A phrase that an edit replaced. `start` and `end` locate the new phrase in the take, in seconds."""

    start: float
    end: float
    old: str
    new: str


@dataclass(frozen=True, eq=False)
class Take:
    """Audio samples with the seed that produced them and any warnings."""

    samples: Samples  # float32 [frames], or [frames, channels] for an edit of a multichannel source
    rate: int  # in Hz
    seed: int
    warnings: tuple[str, ...] = ()
    head_start: float = 0.0  # in a stream, the seconds that a player should buffer to avoid an underrun
    last: bool = False  # whether this chunk ends its stream
    changes: tuple[TextEdit, ...] = ()
    bit_depth: int = 16  # when saved; an edit keeps that of its source
    number: int | None = None  # in the history, once the whole take is stored there
    request_warnings: tuple[str, ...] = ()  # the subset of `warnings` about the request rather than the audio

    @staticmethod
    def concatenate(chunks: Sequence["Take"]) -> "Take":
        """Join the chunks of a stream into one take."""
        return replace(
            chunks[-1],
            samples=np.concatenate([chunk.samples for chunk in chunks]),
            warnings=tuple(warning for chunk in chunks for warning in chunk.warnings),
            changes=tuple(change for chunk in chunks for change in chunk.changes),
            head_start=0.0,
            request_warnings=chunks[0].request_warnings,
        )

    @property
    def audio_warnings(self) -> tuple[str, ...]:
        return tuple(warning for warning in self.warnings if warning not in self.request_warnings)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def audio_format(self) -> AudioFormat:
        channel_count = 1 if self.samples.ndim == 1 else self.samples.shape[1]
        return AudioFormat(self.rate, channel_count, self.bit_depth)

    def save(self, path: PathLike) -> None:
        """Write a WAV, FLAC, MP3 or Ogg file, according to the extension of `path`."""
        save_stream([self], path)


def create_file_chunk(file: soundfile.SoundFile, frames: Samples, seed: int) -> Take:
    """Wrap `frames`, of shape [frames, channels], in a take with the sample rate and bit depth of `file`."""
    samples = frames[:, 0] if file.channels == 1 else frames
    return Take(samples, file.samplerate, seed, bit_depth=get_audio_format(file).bit_depth)


def read_file_chunks(path: Path, seed: int = 0) -> Iterator[Take]:
    """Yield an audio file in chunks, without resampling or downmixing."""
    with open_audio(path, MAX_SOURCE_SECONDS) as file:
        for block in read_blocks(file, str(path), file.frames):
            yield create_file_chunk(file, block, seed)


def save_stream(chunks: Iterable[Take], path: PathLike) -> None:
    """Write `chunks` to one audio file as they arrive, in the audio format of the first."""
    chunk_iterator = iter(chunks)
    first_chunk = next(chunk_iterator)
    blocks = (chunk.samples for chunk in itertools.chain([first_chunk], chunk_iterator))
    write_audio(path, blocks, first_chunk.audio_format)
