"""Reads a file of any supported format as paragraphs and headings."""

import logging
import re
from pathlib import Path

from timbrel.errors import Refused, UnusableFileError
from timbrel.projects import MARKDOWN_SUFFIXES, SCRIPT_SUFFIXES, SUBTITLE_SUFFIXES
from timbrel.projects.blocks import SENTENCE_END_PATTERN, Document, TextBlock
from timbrel.projects.utterances import read_utterances
from timbrel.text.files import read_text
from timbrel.text.segmentation import clean_text

logger = logging.getLogger(__name__)

CHAPTER_NUMBER = (
    r"(?:\d+|[ivxlc]+|(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|\w+ty)[\w-]*)"
)
CHAPTER_HEADING_PATTERN = re.compile(
    rf"(?:(?:chapter|part|book|act|scene) {CHAPTER_NUMBER}|prologue|epilogue|preface|introduction)"
    r"(?:\.|[.:]? .{0,70}[^.,])?",
    re.IGNORECASE,
)
ATX_HEADING_PATTERN = re.compile(r"(?P<hashes>#{1,6}) (?P<title>.+)")


def read_document(path: Path) -> Document:
    """Parse a document according to its extension. Raises `UnusableFileError`."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".epub":
            from timbrel.projects.epub import read_epub

            return read_epub(path)
        if suffix in MARKDOWN_SUFFIXES:
            from timbrel.projects.markdown import parse_markdown

            return parse_markdown(read_text(path))
        if suffix in SUBTITLE_SUFFIXES:
            return _read_subtitle_document(path)
    except UnusableFileError:
        raise
    except Refused as error:
        raise UnusableFileError(path, str(error)) from error
    return Document(parse_plain_text(read_text(path)))


def read_blocks(path: Path) -> list[TextBlock]:
    """Return the blocks of a document, and log its warnings."""
    document = read_document(path)
    for warning in document.warnings:
        logger.warning("%s: %s", path.name, warning)
    return document.blocks


def read_plain_text(path: Path) -> str:
    """Return the text of a document without its markup."""
    if path.suffix.lower() not in SCRIPT_SUFFIXES:
        return read_text(path)
    return "\n\n".join(block.text for block in read_blocks(path))


def parse_plain_text(text: str) -> list[TextBlock]:
    """Split `text` at blank lines, and at lines such as "# Title" or "Chapter 2", which become headings."""
    blocks = []
    paragraph_lines: list[str] = []
    for raw_line in (*clean_text(text).splitlines(), ""):
        line = " ".join(raw_line.split())
        heading = _parse_heading(line, paragraph_lines)
        if paragraph_lines and (heading or not line):
            blocks.append(TextBlock("\n".join(paragraph_lines)))
            paragraph_lines = []
        if heading:
            blocks.append(heading)
        elif line:
            paragraph_lines.append(line)
    return blocks


def _read_subtitle_document(path: Path) -> Document:
    """Make a paragraph of each utterance, unless it starts in lowercase and so continues the previous one."""
    utterances, warnings = read_utterances(path)
    paragraphs: list[list[str]] = []
    for utterance in utterances:
        if not paragraphs or not utterance.text[0].islower():
            paragraphs.append([])
        paragraphs[-1].append(utterance.text)
    return Document([TextBlock("\n".join(lines)) for lines in paragraphs], warnings=warnings)


def _parse_heading(line: str, preceding_lines: list[str]) -> TextBlock | None:
    if match := ATX_HEADING_PATTERN.match(line):
        return TextBlock(match["title"], len(match["hashes"]))
    # In mid-sentence, "part two of it" is a wrapped line, not a heading.
    starts_sentence = not preceding_lines or SENTENCE_END_PATTERN.search(preceding_lines[-1])
    if starts_sentence and not line[:1].islower() and CHAPTER_HEADING_PATTERN.fullmatch(line):
        return TextBlock(line, 1)
    return None
