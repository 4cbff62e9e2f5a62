"""Decodes formats that libsndfile cannot read, such as .m4a, with Qt's FFmpeg backend.

Decoding runs in a child process, so that it needs no event loop in the caller and cannot crash the caller.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
import soundfile

IDLE_TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.05

# The numpy dtype, the full-scale value and the offset after scaling, by the name of a QAudioFormat.SampleFormat.
INTEGER_SAMPLE_FORMATS = {"UInt8": ("u1", 2**7, 1), "Int16": ("i2", 2**15, 0), "Int32": ("i4", 2**31, 0)}
FLOAT_SAMPLE_FORMAT = ("f4", 1, 0)


def decode(path: Path, max_seconds: float, output: IO[bytes], check_cancelled: Callable[[], None]) -> bool:
    """Decode about `max_seconds` of `path` at most, and write it to the file `output` as float W64.

    Returns False if there is no decodable audio, or if the output stops growing for IDLE_TIMEOUT_SECONDS.
    """
    command = [sys.executable, "-P", "-m", __name__, str(path.absolute()), str(max_seconds)]
    output_bytes = 0
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL) as process:
        try:
            while process.returncode is None and time.monotonic() < deadline:
                check_cancelled()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_INTERVAL_SECONDS)
                previous_bytes = output_bytes
                output_bytes = os.fstat(output.fileno()).st_size
                if output_bytes > previous_bytes:
                    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        finally:
            process.kill()
    return process.returncode == 0 and output_bytes > 0


def _decode_to_stdout(path: str, max_seconds: float) -> None:
    """Run the decoder in Qt's event loop. This is the child process's main function."""
    from PySide6.QtCore import QCoreApplication, QFile, QTimer
    from PySide6.QtMultimedia import QAudioDecoder

    app = QCoreApplication([])
    decoder = QAudioDecoder()
    input_file = QFile(path)
    output: soundfile.SoundFile | None = None
    sys.excepthook = lambda *_: app.exit(1)  # otherwise a full disk would silently truncate the audio

    def write_buffer() -> None:
        nonlocal output
        buffer = decoder.read()
        audio_format = buffer.format()
        channel_count = audio_format.channelCount()
        dtype, full_scale, offset = INTEGER_SAMPLE_FORMATS.get(audio_format.sampleFormat().name, FLOAT_SAMPLE_FORMAT)
        frames = np.frombuffer(buffer.constData(), dtype).reshape(-1, channel_count)
        if output is None:
            output = soundfile.SoundFile(
                sys.stdout.buffer, "w", audio_format.sampleRate(), channel_count, "FLOAT", format="W64"
            )
        output.write((frames / full_scale - offset).astype(np.float32))
        if output.frames >= max_seconds * output.samplerate:
            app.quit()

    def quit_unless_decoding(is_decoding: bool) -> None:
        if not is_decoding:
            app.quit()

    def start_decoder() -> None:
        decoder.start()
        quit_unless_decoding(decoder.isDecoding())

    if not input_file.open(QFile.OpenModeFlag.ReadOnly):
        return
    # Given a device instead of a URL, FFmpeg detects the format from the content and does not follow playlists.
    decoder.setSourceDevice(input_file)
    decoder.bufferReady.connect(write_buffer)
    decoder.finished.connect(app.quit)
    decoder.isDecodingChanged.connect(quit_unless_decoding)
    QTimer.singleShot(0, start_decoder)
    exit_status = app.exec()
    decoder.stop()
    if output is not None:
        output.close()
    sys.exit(exit_status)


if __name__ == "__main__":
    _decode_to_stdout(sys.argv[1], float(sys.argv[2]))
