"""Garbage collection confined to the GUI thread.

Automatic collection runs on whichever thread allocates, and freeing a Qt object on the engine thread crashes.
"""

import gc
import threading

from PySide6.QtCore import QObject, Qt, QTimer, Signal

POLL_INTERVAL_MS = 250
COLLECTION_TIMEOUT_SECONDS = 5
# A full collection visits all of torch's objects, which takes long enough for the user to notice.
YOUNG_COLLECTIONS_PER_FULL = 200


class GarbageCollectionTimer(QTimer):
    """Disables automatic garbage collection, and collects periodically on its own thread instead."""

    _full_collection_requested = Signal(object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent, interval=POLL_INTERVAL_MS)
        self.timeout.connect(self._collect_if_due)
        self._full_collection_requested.connect(self._collect_all, Qt.ConnectionType.QueuedConnection)
        gc.disable()
        self.start()

    def collect_and_wait(self) -> None:
        """Request a full collection from another thread, and wait for it. Times out if the window is closing."""
        finished_event = threading.Event()
        self._full_collection_requested.emit(finished_event)
        finished_event.wait(COLLECTION_TIMEOUT_SECONDS)

    def restore_automatic_gc(self) -> None:
        self.stop()
        gc.enable()

    def _collect_all(self, finished_event: threading.Event) -> None:
        gc.collect()
        finished_event.set()

    def _collect_if_due(self) -> None:
        allocation_count, _, young_collection_count = gc.get_count()
        if allocation_count > gc.get_threshold()[0]:
            generation = 1 if young_collection_count < YOUNG_COLLECTIONS_PER_FULL else 2
            gc.collect(generation)
