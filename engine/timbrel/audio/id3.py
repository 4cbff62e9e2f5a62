"""ID3v2.4 tags in UTF-8. libsndfile's own MP3 tags are declared as Latin-1, whatever their bytes are."""

import shutil
from collections.abc import Mapping
from pathlib import Path

FRAME_IDS_BY_TAG = {
    "title": b"TIT2",
    "artist": b"TPE1",
    "album": b"TALB",
    "tracknumber": b"TRCK",
    "software": b"TSSE",
    "comment": b"COMM",
}
HEADER = b"ID3\x04\x00\x00"  # version 2.4.0, without flags
NO_FRAME_FLAGS = b"\0\0"
UTF_8_MARKER = b"\x03"
COMMENT_PREFIX = b"eng\0"  # a language, and an empty description


def prepend_id3_tag(path: Path, tags: Mapping[str, str]) -> None:
    """Rewrite the MP3 file at `path` with the non-empty `tags` first. Its directory is used for a scratch file."""
    frames = b"".join(_encode_frame(FRAME_IDS_BY_TAG[name], value) for name, value in tags.items() if value)
    untagged_path = path.replace(path.with_name(f"{path.name}.untagged"))
    with path.open("wb") as file, untagged_path.open("rb") as untagged_file:
        file.write(HEADER + _encode_size(len(frames)) + frames)
        shutil.copyfileobj(untagged_file, file)
    untagged_path.unlink()


def _encode_frame(frame_id: bytes, text: str) -> bytes:
    prefix = COMMENT_PREFIX if frame_id == b"COMM" else b""
    body = UTF_8_MARKER + prefix + text.encode(errors="replace")
    return frame_id + _encode_size(len(body)) + NO_FRAME_FLAGS + body


def _encode_size(size_bytes: int) -> bytes:
    """Encode a synchsafe integer: four big-endian bytes of seven bits each."""
    return bytes(size_bytes >> shift & 0x7F for shift in (21, 14, 7, 0))
