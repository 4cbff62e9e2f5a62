"""Disk-backed buffers, which keep memory use constant for audio of any length."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from timbrel.audio import Samples
from timbrel.errors import TimbrelError
from timbrel.utils.paths import get_data_directory

MAX_MEMORY_BYTES = 16 * 2**20
BYTES_PER_SAMPLE = 4


class Spool:
    """An append-only buffer of float32 frames that moves to disk above `MAX_MEMORY_BYTES`. Thread-safe."""

    def __init__(self, channel_count: int = 1) -> None:
        self._shape = (-1, channel_count) if channel_count > 1 else (-1,)
        self._bytes_per_frame = BYTES_PER_SAMPLE * channel_count
        self._frame_count = 0
        self._lock = threading.Lock()
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES, dir=_find_scratch_directory())  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._frame_count

    def append(self, samples: Samples) -> None:
        with self._lock, _translate_scratch_errors():
            self._file.seek(self._frame_count * self._bytes_per_frame)
            self._file.write(samples.astype(np.float32, copy=False).tobytes())
            self._frame_count += len(samples)

    def read(self, start_frame: int, end_frame: int) -> Samples:
        """Return the available frames in [start_frame, end_frame), as [frames] if mono, else [frames, channels]."""
        with self._lock:
            frame_count = max(0, min(end_frame, self._frame_count) - start_frame)
            self._file.seek(start_frame * self._bytes_per_frame)
            content = self._file.read(frame_count * self._bytes_per_frame)
        return np.frombuffer(content, np.float32).reshape(self._shape).copy()

    def iter_blocks(self, block_frames: int = 2**18) -> Iterator[Samples]:
        """Iterate over the frames that have been appended before this call."""
        return (self.read(start, start + block_frames) for start in range(0, self._frame_count, block_frames))


def create_scratch_file() -> IO[bytes]:
    """Create a temporary file without a name, so that a crash leaves nothing on disk."""
    with _translate_scratch_errors():
        return tempfile.TemporaryFile(dir=_find_scratch_directory())


def _find_scratch_directory() -> str:
    """Return the data directory or its nearest existing ancestor. The system's temporary directory is often in RAM."""
    data_directory = get_data_directory()
    candidates = (data_directory, *data_directory.absolute().parents)
    return str(next(directory for directory in candidates if directory.is_dir()))


@contextmanager
def _translate_scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TimbrelError(f"Long audio needs free disk space in {get_data_directory()}: {error.strerror}.") from error
