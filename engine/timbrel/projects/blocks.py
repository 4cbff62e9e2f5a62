"""The paragraphs, headings and metadata that every document format is read into."""

import re
from dataclasses import dataclass, field

import regex

SENTENCE_END_PATTERN = re.compile(r"[.!?…。！？][\"'”’)\]]*$")
SPEAKER_NAME = r"[\p{Lu}\p{Lo}][\p{L}\p{N}.'’_-]{0,24}(?: [\p{L}\p{N}#][\p{L}\p{N}.'’_-]{0,24}){0,2}"
# "Anna:", "- Anna (quietly):" or "[Anna]". The regex module allows the repeated group name.
SPEAKER_LABEL_PATTERN = regex.compile(
    rf"(?:- ?)?(?:(?P<name>{SPEAKER_NAME})(?: ?\([^()]{{1,60}}\))? ?(?:：|:(?![\d/]))"
    rf"|\[(?P<name>{SPEAKER_NAME})\]:?)\s*"
)


@dataclass(frozen=True)
class TextBlock:
    """A paragraph or a heading."""

    text: str  # with the author's line breaks
    heading_level: int = 0  # from 1; 0 for a paragraph
    starts_page: bool = False  # whether it is the first block of an EPUB content document
    chapter: str | None = None  # the title of the table of contents entry that points to it
    warning: str = ""
    anchors: tuple[str, ...] = ()  # the HTML ids that point to it
    is_link: bool = False  # whether all of its words are in links within the document


@dataclass
class Document:
    """The blocks of a file in reading order, and its metadata."""

    blocks: list[TextBlock]
    title: str = ""
    author: str = ""
    language: str | None = None  # ISO 639-1
    cover: bytes | None = field(default=None, repr=False)
    warnings: list[str] = field(default_factory=list)
