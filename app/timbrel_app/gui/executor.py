"""A thread pool for slow work that needs no model, with callbacks on the GUI thread."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from PySide6.QtCore import QObject, Qt, Signal

from timbrel.errors import Stopped, TimbrelError

logger = logging.getLogger(__name__)

WORKER_COUNT = 3


class BackgroundExecutor(QObject):
    """Runs functions on worker threads. Callbacks run on the GUI thread, and are dropped after `shut_down`."""

    failed = Signal(str)
    _callback_posted = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.shutdown_event = threading.Event()
        self._pool = ThreadPoolExecutor(WORKER_COUNT, thread_name_prefix="timbrel-background")
        self._callback_posted.connect(self._run_callback, Qt.ConnectionType.QueuedConnection)

    def submit[Result](
        self,
        function: Callable[[], Result],
        on_result: Callable[[Result], object],
        on_finished: Callable[[], object] | None = None,
    ) -> None:
        """Run `function` on a worker thread.

        `on_finished` is always called, and first. Then `on_result` receives the result, or `failed` is emitted if
        `function` raised anything but `Stopped`.
        """

        def run_function() -> None:
            deliver_outcome: Callable[[], object] | None = None
            try:
                deliver_outcome = partial(on_result, function())
            except Stopped:
                pass
            except Exception as error:  # uncaught, it would leave the window waiting for `on_finished`
                if not isinstance(error, TimbrelError):
                    logger.exception("Background work failed")
                deliver_outcome = partial(self.failed.emit, str(error))
            if on_finished:
                self.post_callback(on_finished)
            if deliver_outcome:
                self.post_callback(deliver_outcome)

        if not self.shutdown_event.is_set():  # a timer may still fire after `shut_down`
            self._pool.submit(run_function)

    def post_callback(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Queue `callback(*arguments)` for the GUI thread. May be called from any thread."""
        self._callback_posted.emit(partial(callback, *arguments))

    def shut_down(self) -> None:
        """Set `shutdown_event`, and wait for the submitted functions to return."""
        self.shutdown_event.set()
        self._pool.shutdown()

    def _run_callback(self, callback: Callable[[], object]) -> None:
        if not self.shutdown_event.is_set():
            callback()
