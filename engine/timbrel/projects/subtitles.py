"""Reads SRT and WebVTT subtitles, and writes SRT."""

import html
import logging
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from timbrel.errors import Refused
from timbrel.text.files import read_text
from timbrel.text.segmentation import (
    TextSegment,
    clean_text,
    count_characters,
    split_segment,
    split_unnormalized_sentences,
)
from timbrel.utils.files import write_atomically

logger = logging.getLogger(__name__)

MAX_CUE_END_SECONDS = 24 * 3600
MAX_ROW_CHARS = 42
MAX_CUE_CHARS = 2 * MAX_ROW_CHARS
WRAP_MARGIN_CHARS = 8  # added to half a cue's length, so that it wraps into two balanced rows
MISSING_TIMES_MESSAGE = "each subtitle needs a line of times such as 00:00:01,000 --> 00:00:03,500."
TIMESTAMP = r"(?:(\d{1,9}):)?([0-5]?\d):([0-5]?\d)(?:[.,:](\d{1,3})\d*)?"
TIMING_PATTERN = re.compile(rf"{TIMESTAMP} *--?> *{TIMESTAMP}(?:\s.*)?")
MALFORMED_TIMING_PATTERN = re.compile(r"-?\d+:\d\S{0,20} *-->.*|\S{0,20} *--> *\d+:\d\d\S*")
VOICE_TAG_PATTERN = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>|</v>")
LINE_BREAK_PATTERN = re.compile(r"(?i:<br ?/?>)|\\N")
# Ruby annotations, inline timestamps, and SubStation or MicroDVD style codes.
UNSPOKEN_MARKUP_PATTERN = re.compile(r"<rt\b[^<>]*>[^<]*|<\d+:[\d:.]+>|\{(?:\\|[A-Za-z]:)[^{}]*\}")
TAG_PATTERN = re.compile(r"<(?P<slash>/?)(?P<name>[A-Za-z]\w*+)(?P<attributes>[^<>]*)>")
FORMATTING_TAGS = frozenset("b i u s c v em strong font span lang ruby".split())
# pysubs2 reads braces as styles and a backslash as an escape, and SRT reads angle brackets as tags.
MARKUP_SUBSTITUTIONS = str.maketrans("{}\\<>", "()/‹›")


@dataclass(frozen=True)
class Cue:
    """One subtitle. Its times are in seconds."""

    start: float
    end: float
    text: str
    voices: tuple[str, ...] = ()  # the WebVTT voice of each row of `text`, if any row has one


def read_cues(path: Path, on_warning: Callable[[str], None] = logger.warning) -> list[Cue]:
    """Return the cues of a subtitle file by start time, without their markup.

    If the content is invalid, raises `Refused` with the reason alone, to which the caller adds the path.
    """
    import webvtt

    text = clean_text(read_text(path))
    has_header = text.lstrip().startswith("WEBVTT")
    is_webvtt = has_header or path.suffix.lower() == ".vtt"
    lines = _normalize_lines(text.split("\n"), is_webvtt)
    first_line_index = next((index for index, line in enumerate(lines) if line), 0)
    header_lines = ["WEBVTT", ""] if is_webvtt and not has_header else []
    content = "\n".join([*header_lines, *lines[first_line_index:]])
    try:
        track = webvtt.from_string(content, format="vtt" if is_webvtt else "srt")
    except webvtt.WebVTTError as error:
        raise Refused(MISSING_TIMES_MESSAGE) from error
    if not track.captions:
        raise Refused(MISSING_TIMES_MESSAGE)
    for issue in track.parse_issues:
        has_text = not all(line.isdecimal() or "-->" in line for line in issue.lines)
        if has_text and not issue.lines[0].startswith(("STYLE", "REGION")):
            line_number = issue.line + first_line_index - len(header_lines)
            on_warning(f"The text at line {line_number} has no valid times, and is skipped.")
    cues = []
    for number, caption in enumerate(track.captions, 1):
        start_seconds = caption.start_in_milliseconds / 1000
        end_seconds = caption.end_in_milliseconds / 1000
        if not start_seconds <= end_seconds <= MAX_CUE_END_SECONDS:
            max_hours = MAX_CUE_END_SECONDS // 3600
            raise Refused(f"subtitle {number} must end after it starts, and within {max_hours} hours.")
        # webvtt-py escapes the SRT tags and entities that it does not convert.
        payload = caption.raw_text if is_webvtt else html.unescape(caption.raw_text)
        cues.append(Cue(start_seconds, end_seconds, *_parse_payload(payload)))
    return sorted(cues, key=lambda cue: cue.start)


def split_cue(cue: Cue) -> Iterator[Cue]:
    """Split `cue` into cues of at most two rows, which divide its duration by their character counts."""
    sentences = [cue.text]
    if count_characters(cue.text) > MAX_CUE_CHARS:
        sentences = split_unnormalized_sentences(cue.text, MAX_ROW_CHARS)
    fragments = []
    for sentence in sentences:
        fragments += [segment.text for segment in split_segment(TextSegment(sentence, 0), MAX_CUE_CHARS)]
    seconds_per_char = (cue.end - cue.start) / sum(map(count_characters, fragments))
    start_seconds = cue.start
    for fragment in fragments:
        end_seconds = start_seconds + seconds_per_char * count_characters(fragment)
        row_width = MAX_ROW_CHARS if len(fragment) <= MAX_ROW_CHARS else len(fragment) // 2 + WRAP_MARGIN_CHARS
        yield Cue(start_seconds, end_seconds, textwrap.fill(fragment, row_width, break_long_words=False))
        start_seconds = end_seconds


def write_cues(path: Path, cues: Sequence[Cue]) -> None:
    """Write an SRT file atomically, replacing the characters that would be read as markup."""
    import pysubs2

    events = pysubs2.SSAFile()
    for cue in cues:
        text = cue.text.translate(MARKUP_SUBSTITUTIONS).replace("\n", r"\N")
        events.append(pysubs2.SSAEvent(round(1000 * cue.start), round(1000 * cue.end), text))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(events.to_string("srt"), encoding="utf-8")


def _normalize_lines(raw_lines: Sequence[str], is_webvtt: bool) -> list[str]:
    """Rewrite timing lines in standard form, and blank out stray cue numbers. Raises `Refused` for invalid times."""
    lines = [line.strip() for line in raw_lines]
    timings = [TIMING_PATTERN.fullmatch(line) for line in (*lines, "", "")]
    normalized_lines = []
    for index, (line, next_line) in enumerate(zip(lines, [*lines[1:], ""], strict=True)):
        follows_timing = bool(timings[index - 1])
        if timing := timings[index]:
            times = [_format_timestamp(timing.groups("0")[offset : offset + 4]) for offset in (0, 4)]
            line = " --> ".join(times).replace(".", "." if is_webvtt else ",")
            if not is_webvtt and not (index and lines[index - 1].isdecimal() and not timings[index - 2]):
                line = f"\n0\n{line}"  # webvtt-py requires a cue number
        elif MALFORMED_TIMING_PATTERN.fullmatch(line):
            if not is_webvtt:  # WebVTT specifies that such a cue is skipped
                raise Refused(f"line {index + 1} is invalid: {MISSING_TIMES_MESSAGE}")
        elif line.isdecimal() and timings[index + 1] and not follows_timing:
            line = "" if is_webvtt else line
        elif line.isdecimal() and not is_webvtt and index and not lines[index - 1]:
            if next_line:
                raise Refused(f"line {index + 2} is invalid: {MISSING_TIMES_MESSAGE}")
            line = line if timings[index - 2] and not timings[index + 2] else ""
        elif not line and follows_timing and not (timings[index + 1] or timings[index + 2]):
            # YouTube starts a cue with a row of one space, which does not end the cue.
            line = raw_lines[index]
        elif is_webvtt:
            line = line.replace("-->", "--&gt;")
        normalized_lines.append(line)
    return normalized_lines


def _format_timestamp(fields: Sequence[str]) -> str:
    hours, minutes, seconds, fraction = fields
    return f"{hours:0>2}:{minutes:0>2}:{seconds:0>2}.{fraction:0<3}"


def _parse_payload(payload: str) -> tuple[str, tuple[str, ...]]:
    """Return the text of a cue and the voice of each row. A voice span starts a row."""
    payload = UNSPOKEN_MARKUP_PATTERN.sub("", LINE_BREAK_PATTERN.sub("\n", payload)).replace(r"\h", " ")
    closed_tags = {tag["name"].lower() for tag in TAG_PATTERN.finditer(payload) if tag["slash"]}
    markup_tags = FORMATTING_TAGS | closed_tags

    def replace_tag(tag: re.Match[str]) -> str:
        """Keep angle brackets that are text, as in "x <y and z> 3"."""
        return "" if tag["name"].lower() in markup_tags or "=" in tag["attributes"] else tag[0]

    rows = []
    voices = []
    spans = ["", *VOICE_TAG_PATTERN.split(payload)]
    for voice, span in zip(spans[::2], spans[1::2], strict=True):
        for row in clean_text(html.unescape(TAG_PATTERN.sub(replace_tag, span))).splitlines():
            if row.strip():
                rows.append(" ".join(row.split()))
                voices.append(" ".join(html.unescape(voice or "").split()))
    return "\n".join(rows), tuple(voices) if any(voices) else ()
