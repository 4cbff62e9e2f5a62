"""Audio input, output and signal processing."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the window imports `Samples` at start-up, which must not load numpy
    import numpy as np
    from numpy.typing import NDArray

type Samples = NDArray[np.float32]

AUDIO_SUFFIXES = tuple(
    ".wav .flac .mp3 .ogg .oga .opus .m4a .m4b .aac .aif .aiff .caf .wma .amr .3gp .mp4 .mov .mkv .webm".split()
)
