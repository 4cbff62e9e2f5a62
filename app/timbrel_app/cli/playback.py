"""Sends a stream of audio chunks to a file or to the output device."""

__lazy_modules__ = ["timbrel.take"]

from collections.abc import Iterator
from pathlib import Path

from timbrel.errors import TimbrelError
from timbrel.take import Take, save_stream
from timbrel_app.audio.player import AudioPlayer, PlaybackBuffer

MAX_BUFFERED_SECONDS = 120
BACKPRESSURE_POLL_SECONDS = 1
DRAIN_POLL_SECONDS = 0.2  # short, because Ctrl+C cannot interrupt a wait on Windows
STOP_TIMEOUT_SECONDS = 2


def save_or_play(chunks: Iterator[Take], output_path: Path | None) -> None:
    """Write `chunks` to `output_path`, or play them if it is None."""
    if output_path:
        save_stream(chunks, output_path)
    else:
        play_chunks(chunks)


def play_chunks(chunks: Iterator[Take]) -> None:
    """Play `chunks` as they are generated, staying at most MAX_BUFFERED_SECONDS ahead of the output device."""
    buffer = PlaybackBuffer(next(chunks))
    player = AudioPlayer(buffer)
    max_buffered_frames = MAX_BUFFERED_SECONDS * buffer.sample_rate
    try:
        for chunk in chunks:
            if not player.is_active:
                break
            buffer.append(chunk)
            while len(buffer) - player.position > max_buffered_frames and player.is_active:
                player.wait(BACKPRESSURE_POLL_SECONDS)
        buffer.mark_complete()
        while player.is_active:
            player.wait(DRAIN_POLL_SECONDS)
    finally:
        player.stop()
        player.wait(STOP_TIMEOUT_SECONDS)
    if player.error_message:
        raise TimbrelError(f"{player.error_message} To write a file instead, add -o speech.wav")
