"""Parses a document into a script: its lines, their speakers, and its directives in square brackets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from timbrel.errors import Refused, UnusableFileError
from timbrel.projects import SUBTITLE_SUFFIXES
from timbrel.projects.blocks import SENTENCE_END_PATTERN, SPEAKER_LABEL_PATTERN, TextBlock
from timbrel.projects.documents import parse_plain_text, read_document
from timbrel.projects.utterances import read_utterances
from timbrel.text.segmentation import (
    MAX_PAUSE_SECONDS,
    PARAGRAPH_PAUSE_SECONDS,
    SENTENCE_PAUSE_SECONDS,
    WORDLESS_PAUSE_SECONDS,
    has_words,
    split_paragraphs,
    split_unnormalized_sentences,
)
from timbrel.types.request import validate_number, validate_speed

DEFAULT_SPEAKER = "Narrator"
MAX_LINE_COUNT = 100_000
MAX_SPEAKER_COUNT = 200
MAX_EXPLICIT_PAUSE_SECONDS = 600
TURN_PAUSE_SECONDS = 0.35
HEADING_PAUSE_SECONDS = 0.9
CHAPTER_PAUSE_SECONDS = 1.5
MIN_LINE_CHARS = 20  # a shorter sentence is merged with its neighbor
MAX_TURN_CHARS = 400  # a longer turn is split into sentences
MAX_QUOTED_DIRECTIVE_CHARS = 80

DIRECTIVE_PATTERN = re.compile(
    r"\[\s*(?P<keyword>pause|speed|cast|pronounce)\b[ :=]*(?P<argument>[^\[\]]*)\]", re.IGNORECASE
)
QUANTITY_PATTERN = re.compile(r"(?P<value>\d*[.,]?\d+)\s*(?P<unit>ms|s|secs?|seconds?|x|×|%)?", re.IGNORECASE)
CAST_OPTION_PATTERN = re.compile(r"(?:^|,)\s*(voice|stack|speed)\b[ :=]*", re.IGNORECASE)
UNIT_DIVISORS = {"ms": 1000, "%": 100}
QUOTATION_MARKS = '"“”'
DIRECTIVE_EXAMPLES = {
    "pause": "[pause 1.5]",
    "speed": "[speed 1.2]",
    "cast": "[cast Anna: voice linda, stack deeper, speed 1.1]",
    "pronounce": "[pronounce Siobhan = shiv awn]",
}


@dataclass(frozen=True)
class ParsedLine:
    """One line as the document has it. Its times are in seconds."""

    text: str
    speaker: str = DEFAULT_SPEAKER
    chapter: str | None = None  # the title of the chapter that this line starts
    pause: float = SENTENCE_PAUSE_SECONDS  # after the line
    speed: float = 1.0
    start: float | None = None  # only a subtitle has a start and an end
    end: float | None = None
    warning: str = ""  # why the line may differ from the document, such as a formula without a text alternative


@dataclass
class Script:
    """The lines and metadata of a document, and the results of its `cast` and `pronounce` directives."""

    lines: list[ParsedLine] = field(default_factory=list)
    cast: dict[str, dict[str, str]] = field(default_factory=dict)  # by speaker: "voice", "stack" and "speed" as text
    pronunciations: dict[str, str] = field(default_factory=dict)
    title: str = ""
    author: str = ""
    language: str | None = None  # ISO 639-1
    cover: bytes | None = field(default=None, repr=False)  # a JPEG or PNG file
    warnings: list[str] = field(default_factory=list)  # about omitted content, including each line's warning


def read_script(path: Path) -> Script:
    """Parse a text, Markdown, EPUB or subtitle file. Raises `UnusableFileError`."""
    try:
        if path.suffix.lower() in SUBTITLE_SUFFIXES:
            return _read_subtitle_script(path)
        document = read_document(path)
        return replace(
            parse_script(document.blocks, document.language),
            title=document.title,
            author=document.author,
            cover=document.cover,
            warnings=document.warnings,
        )
    except UnusableFileError:
        raise
    except Refused as error:
        raise UnusableFileError(path, str(error)) from None


def parse_script(blocks: Sequence[TextBlock], language: str | None = None) -> Script:
    """Parse `blocks`. Raises `Refused` if a directive is invalid, or the script is empty or too large."""
    return _validate_script(_ScriptParser(blocks, language).build_script())


def has_script_markup(text: str) -> bool:
    """Return whether plain `text` has directives or speaker labels."""
    return bool(DIRECTIVE_PATTERN.search(text)) or _is_dialogue(parse_plain_text(text))


def validate_pause(pause_seconds: float) -> float:
    return validate_number("pause (in seconds)", pause_seconds, 0, MAX_EXPLICIT_PAUSE_SECONDS)


class _SpeakerNames:
    """The speakers seen so far. Names are case-insensitive, and keep their first spelling."""

    def __init__(self) -> None:
        self._spellings = {DEFAULT_SPEAKER.casefold(): DEFAULT_SPEAKER}

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._spellings

    def register_name(self, name: str) -> str:
        """Add `name` if it is new, and return its first spelling."""
        return self._spellings.setdefault(name.casefold(), name)


class _ScriptParser:
    """Builds one script in two passes: the `cast` and `pronounce` directives, and then the lines."""

    def __init__(self, blocks: Sequence[TextBlock], language: str | None) -> None:
        self._blocks = blocks
        self._is_dialogue = _is_dialogue(blocks)
        self._script = Script(language=language)
        self._speakers = _SpeakerNames()
        self._speed = 1.0
        self._pending_chapter: str | None = None  # the title that the next line starts
        self._warning = ""  # of the current block
        self._has_explicit_pause = False  # whether a directive set the pause of the latest line

    def build_script(self) -> Script:
        for block in self._blocks:
            for directive in DIRECTIVE_PATTERN.finditer(block.text):
                self._apply_global_directive(directive)
        for block, chapter in zip(self._blocks, _list_chapter_titles(self._blocks), strict=True):
            self._warning = block.warning
            if chapter is not None:
                self._extend_last_pause(CHAPTER_PAUSE_SECONDS - PARAGRAPH_PAUSE_SECONDS)
                self._pending_chapter = chapter
            if block.heading_level:
                self._append_lines(block.text, DEFAULT_SPEAKER, HEADING_PAUSE_SECONDS, split_sentences=False)
            else:
                for speaker, text in self._split_utterances(block.text):
                    self._parse_turn(text, speaker)
        return self._script

    def _apply_global_directive(self, directive: re.Match[str]) -> None:
        keyword = directive["keyword"].lower()
        if keyword == "pronounce":
            word, pronunciation = _parse_pronounce_directive(directive)
            self._script.pronunciations[word] = pronunciation
        elif keyword == "cast":
            name, options = _parse_cast_directive(directive)
            self._script.cast[self._speakers.register_name(name)] = options

    def _apply_inline_directive(self, directive: re.Match[str]) -> None:
        keyword = directive["keyword"].lower()
        argument = directive["argument"].strip() or "1"
        lines = self._script.lines
        if keyword == "speed":
            self._speed = validate_speed(_parse_quantity(argument, directive))
        elif keyword == "pause" and lines:
            pause_seconds = _parse_quantity(argument, directive)
            if self._has_explicit_pause:
                pause_seconds += lines[-1].pause
            lines[-1] = replace(lines[-1], pause=validate_pause(pause_seconds))
            self._has_explicit_pause = True

    def _split_utterances(self, paragraph: str) -> list[tuple[str | None, str]]:
        """Split a paragraph at its speaker labels. The text before the first label has no speaker."""
        utterances: list[tuple[str | None, list[str]]] = [(None, [])]
        for line in paragraph.splitlines():
            label = None if DIRECTIVE_PATTERN.match(line) else SPEAKER_LABEL_PATTERN.match(line)
            if label and (self._is_dialogue or label["name"] in self._speakers):
                utterances.append((self._speakers.register_name(label["name"]), [line[label.end() :]]))
            else:
                _, utterance_lines = utterances[-1]
                utterance_lines.append(line)
        return [(speaker, "\n".join(utterance_lines)) for speaker, utterance_lines in utterances]

    def _parse_turn(self, text: str, speaker: str | None) -> None:
        offset = 0
        for directive in DIRECTIVE_PATTERN.finditer(text):
            self._append_text(text[offset : directive.start()], speaker)
            self._apply_inline_directive(directive)
            offset = directive.end()
        self._append_text(text[offset:], speaker)

    def _append_text(self, text: str, speaker: str | None) -> None:
        for paragraph, pause_seconds in split_paragraphs(text):
            if not has_words(paragraph):
                self._extend_last_pause(WORDLESS_PAUSE_SECONDS)
            elif speaker:
                is_long = len(paragraph) > MAX_TURN_CHARS
                self._append_lines(paragraph, speaker, TURN_PAUSE_SECONDS, split_sentences=is_long)
            else:
                final_pause_seconds = min(pause_seconds, PARAGRAPH_PAUSE_SECONDS)
                self._append_lines(paragraph, DEFAULT_SPEAKER, final_pause_seconds, split_sentences=True)

    def _append_lines(self, text: str, speaker: str, final_pause_seconds: float, *, split_sentences: bool) -> None:
        text = " ".join(text.split())
        fragments = [text]
        if split_sentences:
            fragments = split_unnormalized_sentences(text, MIN_LINE_CHARS, self._script.language)
        for number, fragment in enumerate(filter(has_words, fragments), 1):
            pause_seconds = final_pause_seconds if number == len(fragments) else SENTENCE_PAUSE_SECONDS
            line = ParsedLine(
                fragment, speaker, self._pending_chapter, pause_seconds, self._speed, warning=self._warning
            )
            self._script.lines.append(line)
            self._pending_chapter = None
            self._has_explicit_pause = False

    def _extend_last_pause(self, extra_seconds: float) -> None:
        lines = self._script.lines
        if lines and not self._has_explicit_pause:
            pause_seconds = min(lines[-1].pause + extra_seconds, MAX_PAUSE_SECONDS)
            lines[-1] = replace(lines[-1], pause=round(pause_seconds, 2))


def _parse_pronounce_directive(directive: re.Match[str]) -> tuple[str, str]:
    """Return the word and its pronunciation."""
    word, pronunciation = _split_argument(directive, r" ?(?:=|->|→|:) ?| as ")
    if not has_words(pronunciation):
        raise _create_syntax_error(directive)
    return word.strip(QUOTATION_MARKS), pronunciation.strip(QUOTATION_MARKS)


def _parse_cast_directive(directive: re.Match[str]) -> tuple[str, dict[str, str]]:
    """Return the speaker and their options. A value without a keyword is the voice."""
    name, options_text = _split_argument(directive, r" ?[:=] ?")
    voice, *keys_and_values = CAST_OPTION_PATTERN.split(options_text)
    options = {"voice": voice.strip()} if voice else {}
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        options[key.lower()] = value.strip()
    if "speed" in options:
        options["speed"] = str(validate_speed(_parse_quantity(options["speed"], directive)))
    return name, options


def _split_argument(directive: re.Match[str], separator_pattern: str) -> tuple[str, str]:
    """Split the argument of `directive` at the first separator. Both sides are required."""
    argument = " ".join(directive["argument"].split())
    sides = re.split(separator_pattern, argument, maxsplit=1)
    if len(sides) != 2 or not all(sides):
        raise _create_syntax_error(directive)
    return sides[0], sides[1]


def _parse_quantity(text: str, directive: re.Match[str]) -> float:
    """Convert "1,5 s", "500ms" or "110%" to seconds or a ratio."""
    match = QUANTITY_PATTERN.fullmatch(text)
    if not match:
        raise _create_syntax_error(directive)
    unit = (match["unit"] or "").lower()
    return float(match["value"].replace(",", ".")) / UNIT_DIVISORS.get(unit, 1)


def _create_syntax_error(directive: re.Match[str]) -> Refused:
    example = DIRECTIVE_EXAMPLES[directive["keyword"].lower()]
    return Refused(f"“{directive[0][:MAX_QUOTED_DIRECTIVE_CHARS]}” is not understood. Write it as in {example}")


def _is_dialogue(blocks: Sequence[TextBlock]) -> bool:
    """Return whether speaker labels start at least half of the passages. In prose, "Note: …" starts only a few."""
    passage_count = 0
    labeled_count = 0
    for block in blocks:
        if block.heading_level:
            continue
        lines = [line.strip() for line in DIRECTIVE_PATTERN.sub("", block.text).splitlines()]
        for previous_line, line in pairwise([".", *lines]):
            if not has_words(line):
                continue
            if SPEAKER_LABEL_PATTERN.match(line):
                labeled_count += 1
                passage_count += 1
            elif SENTENCE_END_PATTERN.search(previous_line):  # otherwise it continues a wrapped line
                passage_count += 1
    return labeled_count >= max(2, passage_count / 2)


def _list_chapter_titles(blocks: Sequence[TextBlock]) -> list[str | None]:
    """Return the title of the chapter that each block starts, from the table of contents, headings or pages."""
    if any(block.chapter is not None for block in blocks):
        return [block.chapter for block in blocks]
    if chapter_level := _find_chapter_level(blocks):
        return [block.text if 0 < block.heading_level <= chapter_level else None for block in blocks]
    return ["" if block.starts_page else None for block in blocks]


def _find_chapter_level(blocks: Sequence[TextBlock]) -> int:
    """Return the highest heading level that occurs twice, since a single heading above it is the title."""
    levels = [block.heading_level for block in blocks if block.heading_level]
    repeated_levels = [level for level in set(levels) if levels.count(level) > 1]
    return min(repeated_levels) if repeated_levels else max(levels, default=0)


def _read_subtitle_script(path: Path) -> Script:
    utterances, warnings = read_utterances(path)
    speakers = _SpeakerNames()
    lines = []
    for utterance in utterances:
        speaker = speakers.register_name(utterance.speaker or DEFAULT_SPEAKER)
        lines.append(ParsedLine(utterance.text, speaker, pause=0, start=utterance.start, end=utterance.end))
    return _validate_script(Script(lines, warnings=warnings))


def _validate_script(script: Script) -> Script:
    if not script.lines:
        raise Refused("There is nothing to say: the text has no words.")
    speaker_count = len({line.speaker for line in script.lines})
    if len(script.lines) > MAX_LINE_COUNT or speaker_count > MAX_SPEAKER_COUNT:
        raise Refused(
            f"A script may have up to {MAX_LINE_COUNT:,} lines and {MAX_SPEAKER_COUNT} speakers, "
            f"got {len(script.lines):,} and {speaker_count}."
        )
    return script
