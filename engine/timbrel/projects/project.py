"""A script with its speakers and takes, saved on every change. Importing this does not import torch."""

import contextlib
import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from timbrel.errors import Refused, TimbrelError
from timbrel.library.content_digests import require_unchanged_adapters
from timbrel.library.stacks import validate_name
from timbrel.projects import DEFAULT_LOUDNESS_LUFS
from timbrel.projects.documents import parse_plain_text
from timbrel.projects.parser import ParsedLine, Script, parse_script, read_script, validate_pause
from timbrel.projects.schema import LineTake, ProjectSettings, ScriptLine, resolve_stack_entries
from timbrel.projects.store import (
    DATABASE_FILE_NAME,
    TAKES_DIRECTORY_NAME,
    ProjectStore,
    ProjectTransaction,
    compute_script_digest,
    serialize_parsed_line,
)
from timbrel.projects.sync import assign_default_voices, sync_script, to_voice_reference
from timbrel.text.language import detect_language
from timbrel.text.segmentation import has_words
from timbrel.types.request import (
    Request,
    validate_language,
    validate_quality,
    validate_seed,
    validate_speed,
    validate_steps,
)
from timbrel.types.stack import StackEntry
from timbrel.utils.database import replace_surrogates
from timbrel.utils.files import get_directory_size, sanitize_file_stem
from timbrel.utils.paths import PathLike, expand_user_path, get_data_directory
from timbrel.utils.progress import Progress, ProgressMonitor

MAX_PRONUNCIATION_COUNT = 5000
DEFAULT_TITLE_WORD_COUNT = 5


class Project:
    """A handle to a project's directory, safe across threads and processes. Lines and takes are numbered from 1."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.takes_directory = directory / TAKES_DIRECTORY_NAME
        self.warnings: list[str] = []  # from reading the script, if this handle was opened from one
        self._store = ProjectStore(directory)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Open a project's directory, or the project of a script file, which is created or updated from the file."""
        path = expand_user_path(path).absolute()
        if path.is_dir():
            if not (path / DATABASE_FILE_NAME).is_file():
                raise Refused(f"{path} is not a Timbrel project.")
            project = cls(path)
            project._record_file_digests()
            return project
        script = read_script(path)
        source_path = path.resolve()
        return cls._import_script(script, replace_surrogates(path.stem), os.fsencode(source_path), str(source_path))

    @classmethod
    def of_text(cls, text: str, title: str = "") -> Self:
        """Open or create the project of `text`. The same text and title give the same project."""
        text = replace_surrogates(Request(text).text)
        script = parse_script(parse_plain_text(text))
        title = title or " ".join(script.lines[0].text.split()[:DEFAULT_TITLE_WORD_COUNT])
        return cls._import_script(script, title, text.encode(), source="")

    @property
    def settings(self) -> ProjectSettings:
        with self._open_transaction() as (_, settings):
            return settings

    @property
    def lines(self) -> list[ScriptLine]:
        with self._open_transaction() as (transaction, settings):
            return transaction.load_lines(settings)

    def get_line(self, number: int) -> ScriptLine:
        with self._open_transaction() as (transaction, settings):
            return _load_line(transaction, settings, number)

    def get_lines_by_id(self, line_ids: Sequence[int]) -> list[ScriptLine]:
        """Return the lines with these ids that are still in the script, in script order."""
        with self._open_transaction() as (transaction, settings):
            condition = "id IN (SELECT value FROM json_each(?))"
            return transaction.load_lines(settings, condition, [str(list(line_ids))])

    def get_size_bytes(self) -> int:
        return get_directory_size(self.directory)

    def cast(
        self,
        speaker: str,
        *,
        voice: PathLike | None = None,
        stack: str | Sequence[StackEntry] | None = None,
        speed: float | None = None,
        stack_name: str = "",
    ) -> None:
        """Change a speaker's settings. An omitted argument leaves its setting unchanged.

        A string `stack` names a saved stack or one adapter, and "" means none. `stack_name` labels a list of entries.
        """
        changes: dict[str, Any] = {}
        if speed is not None:
            changes["speed"] = validate_speed(speed)
        if voice is not None:
            changes["voice"] = to_voice_reference(os.fspath(voice)) if voice else ""
        if isinstance(stack, str):
            changes["stack"] = resolve_stack_entries(stack) if stack else ()
            changes["stack_name"] = stack
        elif stack is not None:
            require_unchanged_adapters(stack, f"the stack “{stack_name}”")
            changes["stack"] = tuple(stack)
            changes["stack_name"] = stack_name
        with self._open_transaction(write=True) as (transaction, settings):
            name = _find_speaker(settings, speaker)
            if not name:
                raise Refused(f"The script has no speaker “{speaker}”. It has: {', '.join(settings.speakers)}.")
            config = replace(settings.speakers[name], **changes)
            transaction.save_settings(replace(settings, speakers=settings.speakers | {name: config}))

    def pronounce(self, written: str, spoken: str) -> None:
        """Pronounce `written` as `spoken`. An empty `spoken` removes the entry."""
        pronunciations = dict(self.settings.pronunciations)
        pronunciations.pop(written, None)  # the updated entry goes last
        pronunciations[written] = spoken
        self.set_pronunciations(pronunciations)

    def set_pronunciations(self, pronunciations: Mapping[str, str]) -> None:
        """Replace all pronunciations. Blank entries are dropped."""
        entries = {
            " ".join(word.split()): pronunciation.strip()
            for word, pronunciation in pronunciations.items()
            if word.strip() and pronunciation.strip()
        }
        if len(entries) > MAX_PRONUNCIATION_COUNT:
            raise Refused(f"A project may have up to {MAX_PRONUNCIATION_COUNT:,} pronunciations, got {len(entries):,}.")
        self.configure(pronunciations=entries)

    def configure(self, **changes: Any) -> None:
        """Set `quality`, `steps`, `seed` or `language`. A `language` of None selects the script's own."""
        if "seed" in changes and changes["seed"] is None:
            raise Refused("A project's seed must be an integer, got None.")
        validate_language(changes.get("language"))
        with self._open_transaction(write=True) as (transaction, old_settings):
            settings = replace(old_settings, **changes)
            if settings != old_settings:
                validate_seed(settings.seed)
                validate_steps(settings.steps)
                validate_quality(settings.quality)
                transaction.save_settings(settings)

    def change_line(
        self,
        number: int,
        *,
        text: str | None = None,
        speaker: str | None = None,
        pause: float | None = None,
        speed: float | None = None,
    ) -> None:
        """Edit a line. An omitted argument leaves its value unchanged, and a new `speaker` gets a default voice."""
        columns: dict[str, object] = {}
        if text is not None:
            columns["text"] = _validate_line_text(text)
        if pause is not None:
            columns["pause"] = validate_pause(pause)
        if speed is not None:
            columns["speed"] = validate_speed(speed)
        with self._open_transaction(write=True) as (transaction, settings):
            if speaker is not None:
                name = _find_speaker(settings, speaker) or validate_name("A speaker's", speaker)
                columns["speaker"] = name
                transaction.save_settings(replace(settings, speakers=assign_default_voices(settings.speakers, [name])))
            line = _load_line(transaction, settings, number)
            if columns:
                transaction.update_row("lines", line.id, **columns)

    def add_line(self, after: int, text: str) -> None:
        """Insert a line after line `after`, with the same speaker, pause and speed."""
        with self._open_transaction(write=True) as (transaction, settings):
            previous_line = _load_line(transaction, settings, after)
            if previous_line.start is not None:
                raise Refused("A subtitle needs its times. Add it to the file, and open that again.")
            line = ParsedLine(
                _validate_line_text(text), previous_line.speaker, pause=previous_line.pause, speed=previous_line.speed
            )
            transaction.execute("UPDATE lines SET number = number + 1 WHERE number > ?", [after])
            transaction.insert_row("lines", number=after + 1, written="", **serialize_parsed_line(line))

    def remove_line(self, number: int) -> None:
        """Remove a line from the script. If it starts a chapter, the next line inherits the title."""
        with self._open_transaction(write=True) as (transaction, settings):
            line = _load_line(transaction, settings, number)
            if not transaction.execute("SELECT 1 FROM lines WHERE number = 2").fetchone():
                raise Refused("A script needs at least one line.")
            transaction.update_row("lines", line.id, number=None)
            transaction.save_settings(replace(settings, removed_line_ids=(*settings.removed_line_ids, line.id)))
            transaction.execute("UPDATE lines SET number = number - 1 WHERE number > ?", [number])
            transaction.execute(
                "UPDATE lines SET chapter = ? WHERE number = ? AND chapter IS NULL", [line.chapter, number]
            )

    def choose_take(self, number: int, take: int) -> None:
        """Select any of a line's takes, even an outdated one, until the line changes again."""
        with self._open_transaction(write=True) as (transaction, settings):
            line = _load_line(transaction, settings, number)
            if not 1 <= take <= len(line.takes):
                raise Refused(f"Line {number} has no take {take}.")
            transaction.update_row("lines", line.id, chosen=line.takes[take - 1].id, chosen_for=line.input_digest)

    def export(
        self,
        output: PathLike,
        *,
        split: str | None = None,
        kind: str = "wav",
        loudness: float = DEFAULT_LOUDNESS_LUFS,
        subtitles: bool = False,
        on_progress: Callable[[Progress], None] | None = None,
        stop: threading.Event | None = None,
    ) -> list[Path]:
        """Write the project at `loudness` LUFS, and return the paths of the files.

        `output` is one audio file or, if `split` is "chapter" or "line", a directory of files in the format `kind`.
        A line whose text the model cannot read is skipped.
        """
        from timbrel.projects.export import ProjectExporter  # imports numpy

        exporter = ProjectExporter(
            self.directory.name,
            self.settings,
            self.lines,
            expand_user_path(output),
            split=split,
            file_format=kind,
            loudness_lufs=loudness,
            write_subtitles=subtitles,
            monitor=ProgressMonitor(on_progress, stop),
        )
        return exporter.run()

    def discard_unused_takes(self) -> int:
        """Delete every take but each line's selected one or, failing that, its latest. Returns the number deleted."""
        with self._open_transaction(write=True) as (transaction, settings):
            lines = transaction.load_lines(settings)
            retained_ids = [(line.take or line.takes[-1]).id for line in lines if line.takes]
            statement = "DELETE FROM takes WHERE id NOT IN (SELECT value FROM json_each(?)) RETURNING file"
            file_names = [row["file"] for row in transaction.execute(statement, [str(retained_ids)])]
        for file_name in file_names:
            (self.takes_directory / Path(file_name).name).unlink(missing_ok=True)
        return len(file_names)

    def remove(self) -> None:
        """Delete the project and its takes, but not the script file."""
        (self.directory / DATABASE_FILE_NAME).unlink(missing_ok=True)
        shutil.rmtree(self.takes_directory, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.directory.rmdir()

    def record_take(self, line: ScriptLine, take: LineTake) -> None:
        """Add `take` to `line`, and select it."""
        with self._open_transaction(write=True) as (transaction, _):
            take_id = transaction.insert_take(line.id, take)
            transaction.update_row("lines", line.id, chosen=take_id, chosen_for=take.input_digest)

    def record_failures(self, error_messages: Mapping[ScriptLine, str]) -> None:
        """Store each line's error message until the line changes. An empty message clears the error."""
        with self._open_transaction(write=True) as (transaction, _):
            for line, message in error_messages.items():
                failure = replace_surrogates(message)
                transaction.update_row("lines", line.id, failure=failure, failed_for=line.input_digest)

    def record_verification(self, take: LineTake, asr_transcript: str, has_mismatch: bool) -> None:
        with self._open_transaction(write=True) as (transaction, _):
            transaction.update_row("takes", take.id, heard=asr_transcript, differs=has_mismatch)

    @classmethod
    def _import_script(cls, script: Script, title: str, identity: bytes, source: str) -> Self:
        """Create or update the project that `title` and `identity` determine."""
        directory_name = f"{sanitize_file_stem(title)}-{hashlib.sha256(identity).hexdigest()[:8]}"
        project = cls(get_data_directory() / "projects" / directory_name)
        digest = compute_script_digest(script)
        language = script.language or detect_language(" ".join(line.text for line in script.lines))
        project.warnings = list(script.warnings)
        is_new = not project.directory.exists()
        try:
            with project._store.write_transaction() as transaction:
                stored_settings = transaction.load_settings_for_update()
                settings = stored_settings or ProjectSettings(script.title or title, source)
                settings = replace(settings, author=script.author, script_language=language)
                if settings.source_digest != digest:
                    sync_script(transaction, replace(settings, source_digest=digest), script)
                elif settings != stored_settings:
                    transaction.save_settings(settings)
        except TimbrelError:
            if is_new:
                project.remove()
            raise
        return project

    def _record_file_digests(self) -> None:
        """Store the current digests of the clips and adapters, unless the project is read-only."""
        with contextlib.suppress(TimbrelError):
            settings = self.settings
            if settings.record_file_digests() != settings:
                with self._store.write_transaction() as transaction:
                    transaction.load_settings_for_update()

    @contextlib.contextmanager
    def _open_transaction(self, *, write: bool = False) -> Iterator[tuple[ProjectTransaction, ProjectSettings]]:
        """Yield a transaction and the current settings. Raises `Refused` if the project has been deleted."""
        removed_error = Refused(f"The project {self.directory.name} has been removed.")
        if not (self.directory / DATABASE_FILE_NAME).exists():  # a transaction would create it
            raise removed_error
        begin_transaction = self._store.write_transaction if write else self._store.read_transaction
        with begin_transaction() as transaction:
            settings = transaction.load_settings_for_update() if write else transaction.load_settings()
            if settings is None:
                raise removed_error
            yield transaction, settings


def list_projects() -> list[Project]:
    """List the projects, most recently changed first. An unreadable one is skipped and left unmodified."""
    modification_times = {}
    for database_path in (get_data_directory() / "projects").glob(f"*/{DATABASE_FILE_NAME}"):
        project = Project(database_path.parent)
        with contextlib.suppress(TimbrelError, OSError):
            if project.settings:
                modification_times[project] = database_path.stat().st_mtime
    return sorted(modification_times, key=lambda project: modification_times[project], reverse=True)


def _load_line(transaction: ProjectTransaction, settings: ProjectSettings, number: int) -> ScriptLine:
    # Bound as text, because an integer beyond 64 bits would raise OverflowError.
    lines = transaction.load_lines(settings, "number = ?", [str(number)])
    if not lines:
        raise Refused(f"The script has no line {number}.")
    return lines[0]


def _find_speaker(settings: ProjectSettings, speaker: str) -> str | None:
    folded_name = speaker.strip().casefold()
    return next((name for name in settings.speakers if name.casefold() == folded_name), None)


def _validate_line_text(text: str) -> str:
    """Return `text` on one line. Raises `Refused` if it is too long or has no words."""
    line_text = replace_surrogates(" ".join(Request(text).text.split()))
    if not has_words(line_text):
        raise Refused("There is nothing to say: the line has no words.")
    return line_text
