"""Logs warnings and errors to rotating files."""

import logging
import re
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import override

from timbrel.utils.paths import get_data_directory

LOG_FILENAME = "timbrel.log"
MAX_LOG_BYTES = 2**20
BACKUP_COUNT = 3
MAX_REPORTED_FRAMES = 8
FRAME_PATTERN = re.compile(r'^  File ".*?([\w.]+[/\\][\w.]+\.py)", line (\d+), in ([\w<>]+)$', re.MULTILINE)


class SharedFileHandler(RotatingFileHandler):
    """A rotating handler that closes its file after each record, so that another process can rotate it."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            Path(self.baseFilename).parent.mkdir(parents=True, exist_ok=True)
            try:
                super().emit(record)
            finally:
                stream = self.stream
                self.stream = None
                if stream:
                    stream.close()

    @override
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the failure. A full disk is reported by the operation that it breaks."""


def get_log_directory() -> Path:
    return get_data_directory() / "logs"


def create_file_handler() -> logging.Handler:
    handler = SharedFileHandler(
        get_log_directory() / LOG_FILENAME,
        maxBytes=MAX_LOG_BYTES,
        backupCount=BACKUP_COUNT,
        encoding="utf-8",
        delay=True,
        errors="backslashreplace",
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    return handler


def configure_logging() -> None:
    """Send the root logger's records to the log file and to stderr."""
    handlers = [create_file_handler()]
    if logging.lastResort:
        handlers.append(logging.lastResort)
    logging.getLogger().handlers = handlers


def read_last_traceback() -> list[str]:
    """Return the innermost frames of the last logged traceback, without its message, which may quote user text."""
    try:
        log_text = (get_log_directory() / LOG_FILENAME).read_text("utf-8", "replace")
    except OSError:
        return []
    _, _, last_traceback = log_text.rpartition("Traceback (most recent")
    frames = FRAME_PATTERN.findall(last_traceback)[-MAX_REPORTED_FRAMES:]
    return [f"{filename}:{line_number} {function}" for filename, line_number, function in frames]
