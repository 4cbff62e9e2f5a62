"""Encodes audio chunks into the body of a streaming response."""

import io
import struct

import numpy as np
import soundfile

from timbrel.audio import Samples
from timbrel.audio.reader import resample
from timbrel.audio.writer import SYNTHETIC_SPEECH_TAGS, AudioFormat, open_tagged_file, write_blocks
from timbrel.take import Take

SAMPLE_RATE = 24_000  # OpenAI's sample rate, which clients assume for headerless PCM
MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "flac": "audio/flac", "wav": "audio/wav", "pcm": "audio/pcm"}
MP3_COMPRESSION_LEVEL = 0.4

WAV_UNKNOWN_SIZE = 0xFFFFFFFF
WAV_FORMAT_PCM = 1
BYTES_PER_SAMPLE = 2


class AudioStreamEncoder:
    """Encodes the chunks of one take in `response_format`, a key of MEDIA_TYPES."""

    def __init__(self, response_format: str) -> None:
        self._response_format = response_format
        self._buffer = io.BytesIO()
        self._sent_bytes = 0
        self._file = _open_compressed_file(self._buffer, response_format)

    def encode(self, chunk: Take) -> bytes:
        """Encode `chunk` and return the bytes that are ready to send, which may be none."""
        samples = resample(chunk.samples, chunk.rate, SAMPLE_RATE)
        if self._file is None:
            return self._encode_pcm(samples, chunk.last)
        write_blocks(self._file, samples)
        if chunk.last:
            self.close()
        elif self._response_format == "flac":  # many decoders need the length, which the header gets on closing
            return b""
        with self._buffer.getbuffer() as encoded:
            unsent = bytes(encoded[self._sent_bytes :])
            self._sent_bytes = len(encoded)
        return unsent

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _encode_pcm(self, samples: Samples, is_last: bool) -> bytes:
        pcm = np.clip(np.rint(samples * 2**15), -(2**15), 2**15 - 1).astype("<i2").tobytes()
        header = b""
        if self._response_format == "wav" and not self._sent_bytes:
            header = _build_wav_header(len(pcm) if is_last else None)
        self._sent_bytes += len(pcm)
        return header + pcm


def _open_compressed_file(buffer: io.BytesIO, response_format: str) -> soundfile.SoundFile | None:
    """Open a libsndfile encoder that writes to `buffer`. Returns None for "wav" and "pcm"."""
    audio_format = AudioFormat(SAMPLE_RATE)
    match response_format:
        case "mp3":  # a variable bitrate needs the length in the header, which is sent before the length is known
            options = {"bitrate_mode": "CONSTANT", "compression_level": MP3_COMPRESSION_LEVEL}
            return open_tagged_file(buffer, audio_format, "MP3", "MPEG_LAYER_III", {}, **options)
        case "opus":
            return open_tagged_file(buffer, audio_format, "OGG", "OPUS", {})
        case "flac":
            return open_tagged_file(buffer, audio_format, "FLAC", "PCM_16", {})
        case _:
            return None


def _build_wav_header(data_bytes: int | None) -> bytes:
    """Build the header of a mono 16-bit WAV stream, which libsndfile cannot write without seeking back.

    `data_bytes` is None if the length is not known yet.
    """
    channel_count = 1
    bytes_per_second = BYTES_PER_SAMPLE * SAMPLE_RATE
    bits_per_sample = 8 * BYTES_PER_SAMPLE
    format_fields = struct.pack(
        "<2H2I2H", WAV_FORMAT_PCM, channel_count, SAMPLE_RATE, bytes_per_second, BYTES_PER_SAMPLE, bits_per_sample
    )
    comment = SYNTHETIC_SPEECH_TAGS["comment"].encode() + b"\0\0"
    metadata = _pack_riff_chunk(b"LIST", b"INFO" + _pack_riff_chunk(b"ICMT", comment))
    preamble = b"WAVE" + _pack_riff_chunk(b"fmt ", format_fields) + metadata
    data_header = struct.pack("<4sI", b"data", WAV_UNKNOWN_SIZE if data_bytes is None else data_bytes)
    riff_bytes = WAV_UNKNOWN_SIZE if data_bytes is None else len(preamble) + len(data_header) + data_bytes
    return struct.pack("<4sI", b"RIFF", riff_bytes) + preamble + data_header


def _pack_riff_chunk(chunk_id: bytes, content: bytes) -> bytes:
    return struct.pack("<4sI", chunk_id, len(content)) + content
