"""Copies a recording sample for sample, at its own sample rate and bit depth, with some time ranges replaced."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from timbrel.audio import Samples
from timbrel.audio.loudness import MAX_PEAK, compute_rms
from timbrel.audio.reader import open_audio, read_blocks, resample
from timbrel.audio.source import MAX_SOURCE_SECONDS, TimeRange
from timbrel.take import Take, TextEdit, create_file_chunk
from timbrel.utils.progress import ProgressMonitor

CROSSFADE_SECONDS = 0.012


@dataclass(frozen=True, eq=False)
class Splice:
    """The mono audio that replaces one time range of a recording. Empty `samples` delete the range."""

    time_range: TimeRange
    samples: Samples
    sample_rate: int
    old_text: str
    new_text: str
    warnings: tuple[str, ...] = ()


def apply_splices(path: Path, splices: Sequence[Splice], seed: int, monitor: ProgressMonitor) -> Iterator[Take]:
    """Yield the recording at `path` in chunks, with `splices` applied. They must be in time order."""
    chunks = _iter_chunks(path, splices, seed, monitor)
    previous_chunk = next(chunks)
    for chunk in chunks:
        yield previous_chunk
        previous_chunk = chunk
    yield replace(previous_chunk, last=True)


def _iter_chunks(path: Path, splices: Sequence[Splice], seed: int, monitor: ProgressMonitor) -> Iterator[Take]:
    with open_audio(path, MAX_SOURCE_SECONDS + 1, monitor.raise_if_cancelled) as file:
        sample_rate = file.samplerate
        input_position = 0
        output_position = 0

        def create_chunk(frames: Samples) -> Take:
            monitor.raise_if_cancelled()
            return create_file_chunk(file, frames, seed)

        for splice in splices:
            start_frame = max(input_position, round(splice.time_range.start * sample_rate))
            end_frame = max(start_frame + 2, round(splice.time_range.end * sample_rate))
            yield from map(create_chunk, read_blocks(file, str(path), start_frame - input_position))
            output_position += start_frame - input_position

            old_blocks = read_blocks(file, str(path), end_frame - start_frame)
            old_frames = np.concatenate([np.zeros((0, file.channels), np.float32), *old_blocks])
            speech = resample(splice.samples, splice.sample_rate, sample_rate)
            new_frames = _blend_replacement(old_frames, speech, sample_rate)
            output_end = output_position + len(new_frames)
            edit = TextEdit(output_position / sample_rate, output_end / sample_rate, splice.old_text, splice.new_text)
            yield replace(create_chunk(new_frames), changes=(edit,), warnings=splice.warnings)
            input_position = end_frame
            output_position = output_end
        yield from map(create_chunk, read_blocks(file, str(path), file.frames))


def _blend_replacement(old_frames: Samples, speech: Samples, sample_rate: int) -> Samples:
    """Return mono `speech` as [frames, channels], at each old channel's level and crossfaded with both old ends."""
    fade_length = min(round(CROSSFADE_SECONDS * sample_rate), len(old_frames) // 2)
    speech = np.pad(speech, (0, max(0, 2 * fade_length - len(speech))))
    channel_gains = old_frames.std(axis=0) / (compute_rms(speech) + 1e-9)
    peak = float(np.abs(speech).max() * channel_gains.max())
    channel_gains *= min(1, MAX_PEAK / (peak + 1e-9))
    new_frames: Samples = (speech[:, None] * channel_gains).astype(np.float32)
    ramp = np.linspace(1, 0, fade_length, dtype=np.float32)[:, None]
    for new_view, old_view in ((new_frames, old_frames), (new_frames[::-1], old_frames[::-1])):
        new_view[:fade_length] += ramp * (old_view[:fade_length] - new_view[:fade_length])
    return new_frames
