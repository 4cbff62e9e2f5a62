"""Reads a table of clips and transcripts, as tools write it and as spreadsheets save it again."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from timbrel.audio import AUDIO_SUFFIXES
from timbrel.errors import Refused
from timbrel.text.files import read_text

TEXT_HEADER_PATTERN = re.compile(
    r"(?i)\s*(normali[sz]ed|raw)?[ _]?(text|transcript(ion)?|sentence|words|line|caption)s?\s*"
)

type Rows = list[list[str]]


class _ParsedTable(NamedTuple):
    delimiter: str
    rows: Rows


class _AudioIndex:
    """Finds the audio files that a cell names. A cell may give any tail of a path, with or without its suffix."""

    def __init__(self, directory: Path, audio_paths: Sequence[Path]) -> None:
        self._directory = directory
        self._paths_by_key: dict[tuple[str, ...], list[Path]] = {}
        for path in audio_paths:
            parts = _normalize_path(path.relative_to(directory).as_posix())
            for start in range(len(parts)):
                self._paths_by_key.setdefault(parts[start:], []).append(path)

    def find_paths(self, cell: str) -> list[Path]:
        """Return the files that match the longest tail of `cell`, preferring those at the same depth."""
        parts = _normalize_path(cell)
        for start in range(len(parts)):
            if matches := self._paths_by_key.get(parts[start:]):
                same_depth = [path for path in matches if len(path.relative_to(self._directory).parts) == len(parts)]
                return same_depth or matches
        return []

    def count_matches(self, rows: Rows) -> Counter[int]:
        """Return, by column, the number of cells that name an audio file."""
        match_counts = Counter[int]()
        for row in rows:
            if len(row) > 1:
                match_counts.update(column for column, cell in enumerate(row) if self.find_paths(cell))
        return match_counts


def read_metadata(table_path: Path, audio_paths: Sequence[Path]) -> tuple[dict[Path, str], list[str]]:
    """Return the transcript of each listed audio file, and the listed names that match no file."""
    index = _AudioIndex(table_path.parent, audio_paths)
    # The right dialect is the one that finds the most clips.
    candidates = _parse_dialects(read_text(table_path))
    delimiter, rows = max(candidates, key=lambda table: max(index.count_matches(table.rows).values(), default=0))
    match_counts = index.count_matches(rows)
    if not match_counts:
        if not any(cell.strip() for row in rows for cell in row):
            return {}, []
        raise Refused(
            f"{table_path} names none of the recordings beside it. Give each line a file's name, then its words."
        )

    name_column = match_counts.most_common(1)[0][0]
    rows = [row for row in rows if len(row) > max(1, name_column)]
    matched_rows = [row for row in rows if index.find_paths(row[name_column])]
    first_data_row = rows.index(matched_rows[0])
    text_column = _find_text_column(rows[:first_data_row], matched_rows, name_column)
    column_count = min(map(len, rows[max(0, first_data_row - 1) :]))

    transcripts: dict[Path, str] = {}
    for row in matched_rows:
        name = row[name_column]
        paths = index.find_paths(name)
        if len({path.with_suffix("") for path in paths}) > 1:
            raise Refused(f"{table_path}: “{name}” could be any of {len(paths)} files. Give its directory too.")
        transcript = " ".join(_join_text_cells(row, text_column, column_count, delimiter).split())
        if not transcript:
            continue
        for path in paths:
            if transcripts.setdefault(path, transcript) != transcript:
                raise Refused(f"{table_path} gives {path.name} two different transcripts. Remove one.")

    rows_with_text = [row for row in rows[first_data_row:] if text_column < len(row) and row[text_column].strip()]
    names = [row[name_column].strip() for row in rows_with_text]
    return transcripts, [name for name in names if name and not index.find_paths(name)]


def _parse_dialects(text: str) -> Iterator[_ParsedTable]:
    """Yield `text` parsed with each plausible delimiter and quoting rule, in order of preference."""

    def parse_rows(delimiter: str, **options: Any) -> Rows:
        try:
            return list(csv.reader(io.StringIO(text), delimiter=delimiter, **options))
        except csv.Error:
            return []

    for delimiter in "|\t;,":  # quotes that are not valid CSV belong to the transcript
        yield _ParsedTable(delimiter, parse_rows(delimiter, strict=True, skipinitialspace=delimiter in "|\t"))
        yield _ParsedTable(delimiter, parse_rows(delimiter, quoting=csv.QUOTE_NONE))
        yield _ParsedTable(delimiter, parse_rows(delimiter))
    for delimiter in ";,":  # a spreadsheet has split a pipe-separated table at these instead
        yield _ParsedTable("|", [delimiter.join(row).split("|") for row in parse_rows(delimiter, strict=True)])


def _normalize_path(name: str) -> tuple[str, ...]:
    """Return the case-folded parts of a path, without an audio suffix or the leading zeros that spreadsheets drop."""
    *directories, file_name = unicodedata.normalize("NFC", name.strip()).casefold().replace("\\", "/").split("/")
    stem, dot, extension = file_name.rpartition(".")
    if dot + extension in AUDIO_SUFFIXES:
        file_name = stem
    if file_name.isdigit():
        file_name = file_name.lstrip("0") or "0"
    return *directories, file_name


def _find_text_column(header_rows: Rows, data_rows: Rows, name_column: int) -> int:
    """Return the transcript column by its header, or else the first column that holds sentences."""
    for row in reversed(header_rows):
        for column, cell in enumerate(row):
            if column != name_column and TEXT_HEADER_PATTERN.fullmatch(cell):
                return column

    letter_counts = Counter[int]()
    for row in data_rows:
        for column, cell in enumerate(row):
            if column != name_column:
                letter_counts[column] += sum(map(str.isalpha, cell))

    def is_constant(column: int) -> bool:
        return len(data_rows) > 1 and len({tuple(row[column : column + 1]) for row in data_rows}) == 1

    varying_counts = {column: count for column, count in letter_counts.items() if count and not is_constant(column)}
    candidates = varying_counts or letter_counts
    max_count = max(candidates.values())
    return min(column for column, count in candidates.items() if 2 * count >= max_count)


def _join_text_cells(row: list[str], text_column: int, column_count: int, delimiter: str) -> str:
    """Return the row's transcript, rejoining the cells into which unquoted commas or semicolons split it."""
    end_column = text_column + 1
    if delimiter in ",;":
        end_column += max(0, len(row) - column_count)
        while end_column < len(row) and row[end_column].startswith(" ") and not row[text_column].startswith(" "):
            end_column += 1
    return delimiter.join(row[text_column:end_column]).rstrip(",;" if delimiter == "|" else delimiter)
