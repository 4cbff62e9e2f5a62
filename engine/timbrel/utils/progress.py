"""Progress reporting and cooperative cancellation for long operations."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from timbrel.errors import Stopped


@dataclass(frozen=True)
class Progress:
    """One progress report."""

    activity: str
    fraction: float | None = None  # in [0, 1]; None if indeterminate
    is_download: bool = False

    @property
    def text(self) -> str:
        if self.fraction is None:
            return f"{self.activity}…"
        return f"{self.activity} {self.fraction:.0%}"


@dataclass(frozen=True)
class ProgressMonitor:
    """The progress callback and the cancellation event of one operation. Both are optional."""

    on_progress: Callable[[Progress], None] | None = None
    cancel_event: threading.Event | None = None

    def raise_if_cancelled(self) -> None:
        if self.cancel_event is not None and self.cancel_event.is_set():
            raise Stopped

    def report_progress(self, activity: str, fraction: float | None = None, *, is_download: bool = False) -> None:
        """Call `on_progress` on the current thread, then raise `Stopped` if the operation is cancelled."""
        if self.on_progress is not None:
            self.on_progress(Progress(activity, fraction, is_download))
        self.raise_if_cancelled()


NULL_MONITOR = ProgressMonitor()
