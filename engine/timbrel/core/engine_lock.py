"""The engine lock: a FIFO lock on the inference context that also applies pending adapter swaps."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from timbrel.adapters.stack import AdapterStack
from timbrel.errors import TimbrelError
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor

CANCEL_POLL_SECONDS = 0.05


@dataclass(eq=False)
class LockHolder:
    """One acquisition of the lock. It follows a stream that another thread continues."""

    thread: threading.Thread = field(default_factory=threading.current_thread)
    is_suspended: bool = False  # a stream that is between two chunks

    @property
    def is_current_thread(self) -> bool:
        return self.thread is threading.current_thread()


@dataclass
class _PendingSwap:
    ticket: int
    stack: AdapterStack
    has_waiter: bool  # whether its caller blocks until it is done
    is_done: bool = False
    error: Exception | None = None


class EngineLock:
    """Applies pending swaps on release, before the next holder starts, so that takes cannot starve them.

    The lock is fair. Otherwise training, which reacquires it at once, would starve takes.
    """

    def __init__(self, apply_stack: Callable[[AdapterStack], None]) -> None:
        self._apply_stack = apply_stack
        self._condition = threading.Condition()
        self._holder: LockHolder | None = None
        self._waiters: list[LockHolder] = []
        self._pending_swaps: list[_PendingSwap] = []
        self._tickets = itertools.count(1)
        self._applied_ticket = 0

    @property
    def is_held(self) -> bool:
        return self._holder is not None

    @property
    def pending_swap_count(self) -> int:
        return len(self._pending_swaps)

    def issue_ticket(self) -> int:
        """Return the next swap's sequence number. Call it before reading files, so that I/O cannot reorder swaps."""
        with self._condition:
            return next(self._tickets)

    @contextmanager
    def acquire(self, monitor: ProgressMonitor = NULL_MONITOR) -> Iterator[LockHolder]:
        """Hold the lock. Raises `Stopped` if cancelled while waiting, and `TimbrelError` on a nested call."""
        holder = LockHolder()
        with self._condition:
            self._waiters.append(holder)
            try:
                while not self._can_acquire(holder):
                    self._condition.wait(CANCEL_POLL_SECONDS)
                    monitor.raise_if_cancelled()
            finally:
                self._waiters.remove(holder)
            if self._holder is not None and not self._holder.is_suspended:
                raise TimbrelError("The engine cannot be used from inside one of its own calls.")
            # A suspended stream of this thread loses the lock here. Otherwise the thread would deadlock on itself.
            self._holder = holder
        try:
            self._apply_pending_swaps(then_release=False)
            yield holder
        finally:
            if self.reclaim_ownership(holder):
                self._apply_pending_swaps(then_release=True)

    def suspend_holder(self, holder: LockHolder) -> None:
        """Mark that a stream has returned control to its consumer while it keeps the lock."""
        holder.is_suspended = True

    def resume_holder(self, holder: LockHolder) -> None:
        """Continue a suspended stream. Raises `TimbrelError` if it has lost the lock."""
        if not self.reclaim_ownership(holder):
            raise TimbrelError("This stream ended when its thread asked the engine for something else.")

    def reclaim_ownership(self, holder: LockHolder) -> bool:
        """Bind `holder` to the calling thread, and return whether it still holds the lock."""
        with self._condition:
            holder.thread = threading.current_thread()
            holder.is_suspended = False
            return self._holder is holder

    def request_swap(self, ticket: int, stack: AdapterStack) -> None:
        """Block until `stack` or a newer one is active. If this thread holds the lock, only queue the swap."""
        with self._condition:
            is_own_take = self._holder is not None and self._holder.is_current_thread
            swap = _PendingSwap(ticket, stack, has_waiter=not is_own_take)
            self._pending_swaps.append(swap)
            if is_own_take:
                return
            self._condition.wait_for(lambda: swap.is_done or self._holder is None)
            must_apply = not swap.is_done
            if must_apply:
                self._holder = LockHolder()
        if must_apply:
            self._apply_pending_swaps(then_release=True)
        if swap.error is not None:
            raise swap.error

    def _can_acquire(self, holder: LockHolder) -> bool:
        if self._holder is None:
            return self._waiters[0] is holder
        return self._holder.is_current_thread

    def _apply_pending_swaps(self, then_release: bool) -> None:
        """Apply the newest pending swap that succeeds, and discard the older ones."""
        unreported_error = None
        try:
            while swap := self._pop_newest_swap(release_if_empty=then_release):
                try:
                    if swap.ticket > self._applied_ticket:
                        self._apply_stack(swap.stack)
                        self._applied_ticket = swap.ticket
                except Exception as error:  # raised by its waiter or, without one, below
                    swap.error = error
                    if not swap.has_waiter:
                        unreported_error = error
                with self._condition:
                    swap.is_done = True
                    self._condition.notify_all()
        except BaseException:  # KeyboardInterrupt must not leave the lock held
            if then_release:
                self._release_lock()
            raise
        if unreported_error is not None:
            raise unreported_error

    def _pop_newest_swap(self, release_if_empty: bool) -> _PendingSwap | None:
        with self._condition:
            if self._pending_swaps:
                self._pending_swaps.sort(key=lambda swap: swap.ticket)
                return self._pending_swaps.pop()
            if release_if_empty:  # in the same critical section, so that no swap is left behind
                self._release_lock()
            return None

    def _release_lock(self) -> None:
        with self._condition:
            self._holder = None
            self._condition.notify_all()
