"""A project's format on disk: a SQLite database of its settings, lines and takes, and an audio file per take."""

import hashlib
import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from timbrel.library.serialization import JsonNumber, StackEntryJson, deserialize_stack, serialize_stack
from timbrel.projects.parser import ParsedLine, Script
from timbrel.projects.schema import DEFAULT_SCRIPT_LANGUAGE, LineTake, ProjectSettings, ScriptLine, SpeakerConfig
from timbrel.types.request import DEFAULT_MODEL
from timbrel.utils.database import Database
from timbrel.utils.files import parse_json
from timbrel.utils.validation import parse_record

FORMAT_VERSION = 1
DATABASE_FILE_NAME = "project.db"
TAKES_DIRECTORY_NAME = "takes"
TABLES = (
    "TABLE IF NOT EXISTS settings (id INTEGER PRIMARY KEY, content TEXT)",
    # A line that has left the script has no number, and keeps its takes in case it comes back.
    "TABLE IF NOT EXISTS lines (id INTEGER PRIMARY KEY, number INTEGER, written TEXT, text TEXT, speaker TEXT, "
    "chapter TEXT, pause REAL, speed REAL, start REAL, end REAL, within REAL, chosen INTEGER, chosen_for TEXT, "
    "failure TEXT, failed_for TEXT)",
    "TABLE IF NOT EXISTS takes (id INTEGER PRIMARY KEY, line INTEGER, file TEXT, seconds REAL, text TEXT, voice TEXT, "
    "stack TEXT, seed INTEGER, recipe TEXT, fault TEXT, heard TEXT, differs INTEGER DEFAULT 0)",
    "INDEX IF NOT EXISTS takes_of_line ON takes (line)",
    "INDEX IF NOT EXISTS lines_in_order ON lines (number)",
)


class SpeakerConfigJson(TypedDict):
    voice: NotRequired[str]
    stack: list[StackEntryJson]
    stack_name: NotRequired[str]
    speed: NotRequired[JsonNumber]


class SettingsJson(TypedDict):
    """The content of the `settings` table."""

    title: str
    source: NotRequired[str]
    source_digest: NotRequired[str]
    declared: NotRequired[dict[str, str]]
    cast: dict[str, SpeakerConfigJson]
    pronunciations: NotRequired[dict[str, str]]
    model: NotRequired[str]
    quality: NotRequired[str | None]
    steps: NotRequired[int | None]
    seed: NotRequired[int | None]
    language: NotRequired[str]
    script_language: NotRequired[str]
    author: NotRequired[str]
    removed_line_ids: NotRequired[list[int]]
    file_digests: NotRequired[dict[str, str]]
    legacy_file_digests: NotRequired[dict[str, str]]


class ParsedLineJson(TypedDict):
    """The content of the `written` column: a line as the script has it. Each key is also an editable column."""

    text: str
    speaker: str
    chapter: str | None
    pause: JsonNumber
    speed: JsonNumber
    start: JsonNumber | None
    end: JsonNumber | None


class ProjectTransaction:
    """Reads and writes a project within one database transaction."""

    def __init__(self, connection: sqlite3.Connection, directory: Path) -> None:
        self.execute = connection.execute
        self._directory = directory

    def load_settings(self) -> ProjectSettings | None:
        """Return the settings, or None if the project has not been initialized."""
        row = self.execute("SELECT content FROM settings").fetchone()
        if row is None:
            return None
        decoded = parse_json(row["content"].encode(), self._directory / DATABASE_FILE_NAME)
        return _deserialize_settings(parse_record(SettingsJson, decoded, self._error_prefix))

    def load_settings_for_update(self) -> ProjectSettings | None:
        """Like `load_settings`, but also store the current digests of the clips and adapters."""
        stored_settings = self.load_settings()
        if stored_settings is None:
            return None
        settings = stored_settings.migrate_file_digests()
        if settings != stored_settings:
            self.save_settings(settings)
        return settings

    def save_settings(self, settings: ProjectSettings) -> None:
        content = json.dumps(_serialize_settings(settings.record_file_digests()))
        self.execute("REPLACE INTO settings VALUES (1, ?)", [content])

    def load_lines(
        self, settings: ProjectSettings, condition: str = "1", parameters: Sequence[object] = ()
    ) -> list[ScriptLine]:
        """Return the script's lines that satisfy the SQL `condition`, in order, with their takes."""
        takes_directory = self._directory / TAKES_DIRECTORY_NAME
        takes_by_line_id = defaultdict[int, list[LineTake]](list)
        takes_query = f"SELECT * FROM takes WHERE line IN (SELECT id FROM lines WHERE {condition}) ORDER BY id"
        for row in self.execute(takes_query, parameters):
            takes_by_line_id[row["line"]].append(_build_take(row, takes_directory))
        rows = self.execute(f"SELECT * FROM lines WHERE number IS NOT NULL AND {condition} ORDER BY number", parameters)
        return [_build_line(row, settings, takes_by_line_id[row["id"]]) for row in rows]

    def load_imported_lines(self, removed_line_ids: Sequence[int]) -> list[tuple[sqlite3.Row, ParsedLineJson]]:
        """Return each row that came from the script file, with its original values.

        Equal lines are in file order. Those that have left the file come last, unlike `removed_line_ids`.
        """
        query = (
            "SELECT * FROM lines WHERE written != '' "
            "ORDER BY number IS NULL AND id NOT IN (SELECT value FROM json_each(?)), id"
        )
        rows = self.execute(query, [json.dumps(removed_line_ids)]).fetchall()
        error_prefix = self._error_prefix
        return [(row, parse_record(ParsedLineJson, json.loads(row["written"]), error_prefix)) for row in rows]

    def insert_take(self, line_id: int, take: LineTake) -> int:
        """Add `take` to a line and return its id. `take.id` is ignored."""
        columns = {
            "line": line_id,
            "file": take.file.name,
            "seconds": take.duration_seconds,
            "text": take.text,
            "voice": take.voice,
            "stack": take.stack,
            "seed": take.seed,
            "recipe": take.input_digest,
            "fault": take.warning,
            "heard": take.asr_transcript,
            "differs": take.has_asr_mismatch,
        }
        return self.insert_row("takes", **columns)

    def insert_row(self, table: str, **columns: Any) -> int:
        """Insert a row and return its id."""
        names = ", ".join(columns)
        placeholders = ", ".join("?" * len(columns))
        cursor = self.execute(f"INSERT INTO {table} ({names}) VALUES ({placeholders})", list(columns.values()))
        return cursor.lastrowid or 0

    def update_row(self, table: str, row_id: int, **columns: Any) -> None:
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self.execute(f"UPDATE {table} SET {assignments} WHERE id = ?", [*columns.values(), row_id])

    @property
    def _error_prefix(self) -> str:
        return f"The project in {self._directory} is damaged"


class ProjectStore:
    """Opens transactions on the database in a project's directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._database = Database(directory / DATABASE_FILE_NAME, TABLES, FORMAT_VERSION)

    @contextmanager
    def read_transaction(self) -> Iterator[ProjectTransaction]:
        with self._database.read_transaction() as connection:
            yield ProjectTransaction(connection, self._directory)

    @contextmanager
    def write_transaction(self) -> Iterator[ProjectTransaction]:
        with self._database.write_transaction() as connection:
            yield ProjectTransaction(connection, self._directory)


def serialize_parsed_line(line: ParsedLine) -> ParsedLineJson:
    return {
        "text": line.text,
        "speaker": line.speaker,
        "chapter": line.chapter,
        "pause": line.pause,
        "speed": line.speed,
        "start": line.start,
        "end": line.end,
    }


def compute_script_digest(script: Script) -> str:
    """Return the stored `source_digest` of `script`.

    The hashed text is part of the format, including its class names: a different digest imports the script again.
    """
    lines = ", ".join(
        f"WrittenLine(text={line.text!a}, speaker={line.speaker!a}, chapter={line.chapter!a}, pause={line.pause!a}, "
        f"speed={line.speed!a}, start={line.start!a}, end={line.end!a})"
        for line in script.lines
    )
    text = f"Script(lines=[{lines}], cast={script.cast!a}, pronunciations={script.pronunciations!a})"
    return hashlib.sha256(text.encode()).hexdigest()


def _serialize_settings(settings: ProjectSettings) -> SettingsJson:
    values: SettingsJson = {
        "title": settings.title,
        "source": settings.source,
        "source_digest": settings.source_digest,
        "declared": settings.applied_directives,
        "cast": {name: _serialize_speaker_config(config) for name, config in settings.speakers.items()},
        "pronunciations": settings.pronunciations,
        "model": settings.model,
        "quality": settings.quality,
        "steps": settings.steps,
        "seed": settings.seed,
    }
    if settings.language:
        values["language"] = settings.language
    if settings.script_language != DEFAULT_SCRIPT_LANGUAGE:
        values["script_language"] = settings.script_language
    if settings.author:
        values["author"] = settings.author
    if settings.removed_line_ids:
        values["removed_line_ids"] = list(settings.removed_line_ids)
    if settings.file_digests:
        values["file_digests"] = settings.file_digests
    if settings.legacy_file_digests:
        values["legacy_file_digests"] = settings.legacy_file_digests
    return values


def _deserialize_settings(values: SettingsJson) -> ProjectSettings:
    return ProjectSettings(
        title=values["title"],
        source=values.get("source", ""),
        source_digest=values.get("source_digest", ""),
        applied_directives=values.get("declared", {}),
        speakers={name: _deserialize_speaker_config(config) for name, config in values["cast"].items()},
        pronunciations=values.get("pronunciations", {}),
        model=values.get("model", DEFAULT_MODEL),
        quality=values.get("quality"),
        steps=values.get("steps"),
        seed=cast(int, values.get("seed", 1)),  # earlier versions stored None, which is hashed like any other seed
        language=values.get("language"),
        script_language=values.get("script_language", DEFAULT_SCRIPT_LANGUAGE),
        author=values.get("author", ""),
        removed_line_ids=tuple(values.get("removed_line_ids", ())),
        file_digests=values.get("file_digests", {}),
        legacy_file_digests=values.get("legacy_file_digests", {}),
    )


def _serialize_speaker_config(config: SpeakerConfig) -> SpeakerConfigJson:
    return {
        "voice": config.voice,
        "stack": serialize_stack(replace(entry, digest="") for entry in config.stack),  # see `file_digests`
        "stack_name": config.stack_name,
        "speed": config.speed,
    }


def _deserialize_speaker_config(values: SpeakerConfigJson) -> SpeakerConfig:
    return SpeakerConfig(
        voice=values.get("voice", ""),
        stack=deserialize_stack(values["stack"]),
        stack_name=values.get("stack_name", ""),
        speed=values.get("speed", 1.0),
    )


def _build_take(row: sqlite3.Row, takes_directory: Path) -> LineTake:
    return LineTake(
        id=row["id"],
        file=takes_directory / row["file"],
        duration_seconds=row["seconds"],
        text=row["text"],
        voice=row["voice"],
        stack=row["stack"],
        seed=row["seed"],
        input_digest=row["recipe"],
        warning=row["fault"],
        asr_transcript=row["heard"],
        has_asr_mismatch=bool(row["differs"]),
    )


def _build_line(row: sqlite3.Row, settings: ProjectSettings, takes: list[LineTake]) -> ScriptLine:
    """Build a line. Its take is the one that the user chose or else the latest, among those that are up to date."""
    input_digest = settings.compute_input_digest(row["text"], row["speaker"], row["speed"], row["within"])
    selected_takes = [take for take in takes if take.id == row["chosen"] and row["chosen_for"].startswith(input_digest)]
    current_takes = selected_takes or [take for take in takes if take.input_digest.startswith(input_digest)]
    existing_takes = tuple(take for take in takes if os.path.isfile(take.file))  # noqa: PTH113 (Path.is_file can raise)
    is_take_missing = bool(current_takes) and current_takes[-1] not in existing_takes
    return ScriptLine(
        id=row["id"],
        number=row["number"],
        text=row["text"],
        speaker=row["speaker"],
        chapter=row["chapter"],
        pause=row["pause"],
        speed=row["speed"],
        start=row["start"],
        end=row["end"],
        max_duration=row["within"],
        input_digest=input_digest,
        takes=existing_takes,
        take=current_takes[-1] if current_takes and not is_take_missing else None,
        error_message=row["failure"] if row["failed_for"] == input_digest else "",
        is_take_missing=is_take_missing,
    )
