"""The request queue between the server's event loop and the engine thread."""

__lazy_modules__ = ["timbrel.engine", "timbrel.take"]

import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from timbrel.engine import Engine
from timbrel.errors import TimbrelError
from timbrel.take import Take
from timbrel.types.request import BatchRequest
from timbrel.utils.progress import ProgressMonitor
from timbrel.worker.messages import EngineTask, JobFailedEvent, JobFinishedEvent, WorkerEvent


@dataclass(eq=False)
class PendingRequest:
    """A queued or running request. `on_result` receives each chunk, or an error, on the engine thread."""

    request: BatchRequest
    on_result: Callable[[Take | TimbrelError], None]
    is_finished: bool = False


type BatchSelector = Callable[[list[PendingRequest]], list[PendingRequest]]


class Dispatcher:
    """Runs waiting requests in batches that share an adapter stack. Thread-safe.

    Each request submits one engine task. A task runs the batch that the scheduler selects when the task starts, so it
    finds nothing to do if earlier tasks have emptied the queue.
    """

    def __init__(self, submit_task: Callable[[EngineTask], None]) -> None:
        self._submit_task = submit_task
        self._lock = threading.Lock()
        self._waiting: list[PendingRequest] = []
        self._running: dict[EngineTask, list[PendingRequest]] = {}

    def submit_request(self, pending_request: PendingRequest) -> None:
        def run_next_batch(engine: Engine, monitor: ProgressMonitor) -> Iterator[None]:
            batch = self._claim_batch(task, lambda waiting: engine.scheduler.select_next_batch(waiting, _get_stack_key))
            if batch:
                for index, result in engine.generate_batch([member.request for member in batch], monitor):
                    batch[index].is_finished = isinstance(result, TimbrelError) or result.last
                    batch[index].on_result(result)
            yield

        task = EngineTask(run_next_batch, on_event=self._handle_event)
        with self._lock:
            self._waiting.append(pending_request)
        self._submit_task(task)

    def cancel_request(self, pending_request: PendingRequest) -> None:
        """Drop a request whose client has disconnected or has all its audio. A batch stops when all its requests do."""
        with self._lock:
            pending_request.request.cancel_event.set()
            if pending_request in self._waiting:
                self._waiting.remove(pending_request)
            for task, batch in self._running.items():
                if pending_request in batch and all(member.request.cancel_event.is_set() for member in batch):
                    task.cancel_event.set()

    def _claim_batch(self, task: EngineTask, select_batch: BatchSelector) -> list[PendingRequest]:
        """Move the requests that `select_batch` returns from the queue to `task`."""
        with self._lock:
            batch = select_batch(self._waiting)
            self._waiting = [request for request in self._waiting if request not in batch]
            self._running[task] = batch
        return batch

    def _handle_event(self, event: WorkerEvent) -> None:
        """Fail the unfinished requests of a task that has ended."""
        if not (isinstance(event, JobFinishedEvent | JobFailedEvent) and isinstance(event.job, EngineTask)):
            return
        task = event.job
        if task not in self._running:  # it never started, so the one request that it stands for fails
            self._claim_batch(task, lambda waiting: waiting[:1])
        with self._lock:
            batch = self._running.pop(task)
        message = event.message if isinstance(event, JobFailedEvent) else "The engine was stopped."
        for pending_request in batch:
            if not pending_request.is_finished:
                pending_request.on_result(TimbrelError(message))


def _get_stack_key(pending_request: PendingRequest) -> Hashable:
    adapters = pending_request.request.adapters
    return None if adapters is None else tuple(adapters)
