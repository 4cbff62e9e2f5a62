"""Decoding text files."""

import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from timbrel import Refused
from timbrel.text.files import decode_text, read_text
from timbrel.types.request import MAX_TEXT_CHARS

WESTERN_TEXTS = [
    "é",
    "Café",
    "£5",
    "Größe",
    "Ça va… “où”?",
    "¿Qué? ¡Sí!",
    "À côté, déjà été créé.",
    "Zoë’s — 25 °C, ½ €",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_text_is_decoded(encoding):
    assert [decode_text(text.encode(encoding), "a.txt") for text in WESTERN_TEXTS] == WESTERN_TEXTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Café", "Hello there.", "Привет, мир"])
def test_utf16_without_byte_order_mark_is_decoded(text, encoding):
    assert decode_text(text.encode(encoding), "a.txt") == text


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff")))
@example("Ã© ¤¤¤ §§")
@example("Set charset=windows-1252 for café.")
@example("A stray \x02 control character in a café.")
def test_valid_utf8_is_decoded_as_utf8(text):
    assert decode_text(text.encode(), "a.txt") == text


@pytest.mark.parametrize(
    "content",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"RIFF$\0\0\0WAVEfmt \x10\0\0\0",
        bytes(100),
        b"Hello\0",
        random.Random(0).randbytes(4000),
        "Привет, как дела у тебя сегодня?".encode("cp1251"),
        "今天天气很好，我们去公园。".encode("gbk"),
    ],
    ids=["png", "wav", "zeros", "nul", "random", "cp1251", "gbk"],
)
def test_binary_content_and_other_encodings_are_rejected(content):
    with pytest.raises(Refused, match="not UTF-8, UTF-16 or Windows-1252 text"):
        decode_text(content, "a.txt")


def test_oversized_file_is_rejected(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("a" * (MAX_TEXT_CHARS + 1))
    with pytest.raises(Refused, match="more than 5,000,000 characters"):
        read_text(path)
