"""Decoding of text files."""

import math
import re
from pathlib import Path

from timbrel.errors import UnusableFileError
from timbrel.types.request import MAX_TEXT_CHARS

MAX_TEXT_BYTES = 4 * (MAX_TEXT_CHARS + 1)  # UTF-32 with a byte-order mark
# In order of precedence. charset-normalizer offers "utf_32" and "utf_16" only after a byte-order mark.
UNICODE_ENCODINGS = ("ascii", "utf_8", "utf_32", "utf_16")
# The most "chaos", charset-normalizer's measure of implausible text, that each other encoding may have.
MAX_CHAOS = {"cp1252": 1.0, "utf_16_le": 0.2, "utf_16_be": 0.2}
MIN_UTF16_NUL_RATIO = 0.01
MAX_CONTROL_RATIO = 0.05
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x01-\x06\x0e-\x19]")


def read_text(path: Path) -> str:
    """Read a file of up to `MAX_TEXT_CHARS`, or raise `UnusableFileError`. Drops a BOM and unifies newlines."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UnusableFileError(path, error.strerror or str(error)) from error
    return decode_text(content, path)


def decode_text(content: bytes, name: Path | str, declared_encoding: str | None = None) -> str:
    """Decode an in-memory file as `read_text` does. `name` identifies it in errors.

    `declared_encoding` is a codec's module name, such as "shift_jis". It applies unless `content` is valid Unicode.
    """
    from charset_normalizer import from_bytes

    size_error = UnusableFileError(name, f"it has more than {MAX_TEXT_CHARS:,} characters")
    if len(content) > MAX_TEXT_BYTES:
        raise size_error
    trusted_encodings = [*UNICODE_ENCODINGS, *filter(None, [declared_encoding])]
    # Almost any bytes are valid UTF-16, but real UTF-16 has a NUL byte in each space and line break.
    has_nul_bytes = content.count(0) > max(1, MIN_UTF16_NUL_RATIO * len(content))
    guessed_encodings = ["utf_16_le", "utf_16_be"] if has_nul_bytes else ["cp1252"]
    ranks = dict.fromkeys(guessed_encodings, math.inf) | {
        encoding: trusted_encodings.index(encoding) for encoding in trusted_encodings
    }
    matches = from_bytes(content, cp_isolation=list(ranks), threshold=math.inf, preemptive_behaviour=False)
    texts = (
        str(match)
        for match in sorted(matches, key=lambda match: ranks[match.encoding])
        if match.encoding in trusted_encodings or match.chaos <= MAX_CHAOS[match.encoding]
    )
    text = next((text for text in texts if not _is_binary(text)), None)
    if text is None:
        raise UnusableFileError(name, "it is not UTF-8, UTF-16 or Windows-1252 text. Save it again as UTF-8")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if len(text) > MAX_TEXT_CHARS:
        raise size_error
    return text


def _is_binary(text: str) -> bool:
    return "\0" in text or len(CONTROL_CHARACTER_PATTERN.findall(text)) > MAX_CONTROL_RATIO * len(text)
