"""Adds takes to the history as their chunks stream past."""

import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from timbrel.audio import Samples
from timbrel.audio.writer import open_audio_writer
from timbrel.errors import TimbrelError
from timbrel.library.history_store import HistoryStore, InputFiles
from timbrel.take import Take
from timbrel.types.generation_record import GenerationRecord
from timbrel.types.request import Request
from timbrel.utils.database import replace_surrogates
from timbrel.utils.files import sanitize_file_stem, write_atomically
from timbrel.utils.paths import expand_user_path

MAX_TITLE_CHARS = 300
INSERT_TAKE = (
    "INSERT INTO takes (made, file, seconds, route, title, voice, stack, seed, inputs, words, recipe) "
    "VALUES (:made, :file, :seconds, :route, :title, :voice, :stack, :seed, :inputs, :words, :recipe)"
)


class HistoryWriter:
    """Stores takes in the history. It uses no model state, so it needs no engine lock."""

    def __init__(self) -> None:
        self._store = HistoryStore()

    def record_stream(self, chunks: Iterable[Take], build_record: Callable[[], GenerationRecord]) -> Iterator[Take]:
        """Yield `chunks`, writing each to disk, and add the take to the history when its last chunk arrives.

        `build_record` is called once, after the first chunk has been generated. The last chunk carries the take's
        `number` or, if the take could not be stored, a warning. A stream that ends early leaves nothing behind.
        """
        write_samples: Callable[[Samples], None] | None = None
        failure_message = None
        duration_seconds = 0.0
        with ExitStack() as open_files:
            for chunk in chunks:
                if failure_message is None:
                    try:
                        if write_samples is None:
                            record = build_record()
                            audio_path = self._choose_audio_path(record.request)
                            audio_writer = open_audio_writer(audio_path, chunk.audio_format, {})
                            write_samples = open_files.enter_context(audio_writer)
                        write_samples(chunk.samples)
                        duration_seconds += chunk.seconds
                        if chunk.last:
                            open_files.close()
                            chunk = replace(chunk, number=self._insert_take(record, audio_path, duration_seconds))
                    except (TimbrelError, OSError, RuntimeError) as error:  # libsndfile raises RuntimeError
                        failure_message = f"This take is not in the history. {error}"
                        with suppress(Exception):  # free the disk space without waiting for the stream to end
                            open_files.__exit__(type(error), error, None)
                            audio_path.unlink()
                if failure_message and chunk.last:
                    chunk = replace(chunk, warnings=(*chunk.warnings, failure_message))
                yield chunk

    def _choose_audio_path(self, request: Request) -> Path:
        self._store.takes_directory.mkdir(parents=True, exist_ok=True)
        return self._store.takes_directory / f"{sanitize_file_stem(_build_title(request))}-{secrets.token_hex(4)}.wav"

    def _insert_take(self, record: GenerationRecord, audio_path: Path, duration_seconds: float) -> int:
        """Store the take's input files and its row, and return its number."""
        request = record.request
        record_json, input_files = self._store.serialize_record(record)
        title = replace_surrogates(_build_title(request))
        search_text = f"{title} {request.text} {record.voice} {record.stack_description} {request.route} {request.seed}"
        row = {
            "made": time.time(),
            "file": audio_path.name,
            "seconds": duration_seconds,
            "route": request.route,
            "title": title,
            "voice": replace_surrogates(record.voice),
            "stack": replace_surrogates(record.stack_description),
            "seed": request.seed,
            "inputs": " ".join(input_files),
            "words": replace_surrogates(search_text.casefold()),
            "recipe": record_json,
        }
        # The write lock stops another process from deleting the inputs before the row refers to them.
        with self._store.database.write_transaction() as connection:
            self._store_input_files(input_files)
            return connection.execute(INSERT_TAKE, row).lastrowid or 0

    def _store_input_files(self, input_files: InputFiles) -> None:
        for digest, content in input_files.items():
            path = self._store.inputs_directory / digest
            if path.exists():
                continue
            with write_atomically(path) as temporary_path:
                if isinstance(content, Path):
                    shutil.copyfile(content, temporary_path)
                else:
                    temporary_path.write_bytes(content)


def _build_title(request: Request) -> str:
    """Return the start of the text or, if there is none, the name of the source file."""
    return " ".join(request.text[:MAX_TITLE_CHARS].split()) or expand_user_path(request.source or "").name
