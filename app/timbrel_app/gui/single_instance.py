"""Forwarding of paths from a second process to the running window.

Messages are files in the user's data directory, so no socket is opened. Each holds NUL-separated absolute paths.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import time_ns
from typing import override

from filelock import FileLock, Timeout
from PySide6.QtCore import QEvent, QObject, QTimer, Signal
from PySide6.QtGui import QFileOpenEvent

from timbrel.utils.files import write_atomically
from timbrel.utils.paths import get_data_directory

POLL_INTERVAL_MS = 200
PATH_SEPARATOR = b"\0"


class SingleInstanceChannel(QObject):
    """A queue of paths between processes. The process that holds the lock is the receiver."""

    path_received = Signal(Path)

    def __init__(self) -> None:
        super().__init__()
        self._directory = get_data_directory() / "inbox"
        self._lock = FileLock(self._directory / "lock", timeout=0)  # the OS releases it if its holder dies

    def try_acquire(self) -> bool:
        """Try to become the receiver. Returns False while another process holds the lock."""
        try:
            if not self._lock.is_locked:
                self._lock.acquire()
        except Timeout:
            return False
        except OSError:  # the directory is unusable, so no process can send either
            pass
        return True

    def release(self) -> None:
        self._lock.release(force=True)

    def send_paths(self, paths: Sequence[Path]) -> None:
        content = PATH_SEPARATOR.join(os.fsencode(path.absolute()) for path in paths)
        with write_atomically(self._directory / f"{time_ns()}-{os.getpid()}.paths") as temporary_path:
            temporary_path.write_bytes(content)

    def start_listening(self, application: QObject) -> None:
        """Poll for messages, and take over the lock as soon as it is free."""
        poll_timer = QTimer(self, interval=POLL_INTERVAL_MS)
        poll_timer.timeout.connect(self._receive_messages)
        poll_timer.start()
        self.try_acquire()
        if sys.platform == "darwin":  # macOS sends an event instead of starting a second process
            application.installEventFilter(self)

    @override
    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if isinstance(event, QFileOpenEvent):
            self.path_received.emit(Path(event.file()))
        return False

    def _receive_messages(self) -> None:
        if not self.try_acquire():
            return
        for message_path in sorted(self._directory.glob("*.paths")):
            with suppress(OSError):
                content = message_path.read_bytes()
                message_path.unlink()
                for encoded_path in content.split(PATH_SEPARATOR):
                    if encoded_path:
                        self.path_received.emit(Path(os.fsdecode(encoded_path)))
