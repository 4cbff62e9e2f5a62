"""A streaming mixer for mono segments that start at given positions."""

from collections.abc import Iterator

import numpy as np

from timbrel.audio import Samples

BLOCK_SAMPLES = 2**19


class OverlapAddMixer:
    """Sums overlapping segments, and buffers only what has not been flushed. Positions are in samples."""

    def __init__(self) -> None:
        self.position = 0
        self._buffer: Samples = np.zeros(0, np.float32)

    @property
    def end(self) -> int:
        """The position after the last buffered sample."""
        return self.position + len(self._buffer)

    def add(self, start: int, samples: Samples) -> None:
        """Mix `samples` in at `start`. Call `flush_until(start)` first, so that a long silence is never buffered."""
        start_offset = max(0, start - self.position)
        end_offset = start_offset + len(samples)
        self._buffer = np.pad(self._buffer, (0, max(0, end_offset - len(self._buffer))))
        self._buffer[start_offset:end_offset] += samples

    def flush_until(self, position: int) -> Iterator[Samples]:
        """Yield the mix up to `position` in blocks. Nothing can be added before `position` afterwards."""
        while self.position < position:
            block_size = min(position - self.position, BLOCK_SAMPLES)
            block = self._buffer[:block_size]
            self._buffer = self._buffer[block_size:]
            self.position += block_size
            yield np.pad(block, (0, block_size - len(block)))
