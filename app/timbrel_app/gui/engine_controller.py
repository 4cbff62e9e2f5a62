"""The GUI thread's interface to the engine worker: methods submit jobs, and signals report their events."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QObject, Qt, Signal

from timbrel.errors import Refused
from timbrel.types.request import Request
from timbrel.utils.paths import PathLike
from timbrel.utils.progress import Progress, ProgressMonitor
from timbrel.worker import messages
from timbrel.worker.messages import AdapterSelection, EngineTask, SynthesisJob
from timbrel.worker.thread import EngineWorker

if TYPE_CHECKING:
    from timbrel.engine import Engine

EDIT_PREROLL_SECONDS = 2  # playback of an edit starts this long before the first change
PRIMARY_TRACK = 0
COMPARISON_TRACK = 1


@dataclass(frozen=True)
class TaskCallbacks:
    """Callbacks for one engine task. Both run on the GUI thread."""

    on_output: Callable[[object], None]
    on_finished: Callable[[str | None], None]  # receives the error message if the task failed


def create_task(function: Callable[[Engine, ProgressMonitor], object]) -> EngineTask:
    """Wrap `function` in a single-step engine task whose only output is the function's result."""

    def iter_outputs(engine: Engine, monitor: ProgressMonitor) -> Iterator[object]:
        yield function(engine, monitor)

    return EngineTask(iter_outputs)


class EngineController(QObject):
    """Owns the engine worker and tracks its jobs. It holds no widget: views connect to its signals."""

    busy_changed = Signal()  # a synthesis or foreground task started or ended
    cancelled = Signal()  # the user cancelled everything except training

    message_posted = Signal(str)  # an error or warning
    messages_expired = Signal()  # a new request makes the earlier messages obsolete
    progress_reported = Signal(Progress)
    progress_ended = Signal()  # a foreground task ended
    status_reported = Signal(str)
    memory_measured = Signal(object)  # bytes in use; Qt's int has only 32 bits
    speed_measured = Signal(float, float)  # audio seconds, elapsed seconds

    model_changed = Signal(str, str)  # the previous model, and the one that has started loading
    model_loaded = Signal(messages.ModelLoadedEvent)
    model_load_failed = Signal()

    adapter_loaded = Signal(messages.AdapterLoadedEvent)
    adapter_rejected = Signal(messages.AdapterRejectedEvent)
    stack_applied = Signal(messages.StackAppliedEvent)
    stack_rejected = Signal()

    take_started = Signal(object)  # the first chunk
    comparison_started = Signal(object, str)  # the first chunk, and the name of the compared stack
    take_extended = Signal(object, int)  # a later chunk, and its track index
    take_ended = Signal()
    take_cancelled = Signal()
    take_saved = Signal()  # a take was added to the history
    seek_requested = Signal(float)  # a sample index in the current take

    _event_received = Signal(object)

    def __init__(self, load_command: messages.LoadModelCommand, collect_garbage: Callable[[], None]) -> None:
        """`collect_garbage` is called on the engine thread after a model is unloaded, and must block until done."""
        super().__init__()
        self.worker = EngineWorker(load_command, self._event_received.emit, collect_garbage)
        self.active_stack: tuple[AdapterSelection, ...] = ()
        self.model_fingerprint = ""  # empty until a model is loaded
        self._load_command = load_command
        self._load_error: str | None = None
        self._requested_stack: tuple[AdapterSelection, ...] = ()
        self._last_take_strengths: list[tuple[int, float]] = []
        self._track_index_by_job: dict[SynthesisJob, int] = {}  # the jobs that have not ended or been cancelled
        self._audio_seconds_by_job: dict[SynthesisJob, float] = {}
        self._comparison_name = ""
        self._edit_summary: str | None = None
        self._callbacks_by_task: dict[EngineTask, TaskCallbacks] = {}
        self._foreground_tasks: set[EngineTask] = set()
        self._event_received.connect(self._handle_event, Qt.ConnectionType.QueuedConnection)

    @property
    def model(self) -> str:
        return os.fspath(self._load_command.model)

    @property
    def is_synthesizing(self) -> bool:
        return bool(self._track_index_by_job)

    @property
    def has_foreground_tasks(self) -> bool:
        return bool(self._foreground_tasks)

    @property
    def stack_differs_from_take(self) -> bool:
        """Whether any adapter's strength has changed since the last take started or was cancelled."""
        return self._get_nonzero_strengths() != self._last_take_strengths

    def load_model(self, model: PathLike, device: str | None = None) -> None:
        """Cancel the current work and load `model`, on the current device unless `device` is given."""
        self.cancel_foreground_work()
        self._load_error = None
        self.messages_expired.emit()
        previous_model = self.model
        self._load_command = replace(self._load_command, model=model, device=device or self._load_command.device)
        self.worker.load_model(self._load_command)
        self.model_changed.emit(previous_model, self.model)

    def set_stack(self, stack: tuple[AdapterSelection, ...]) -> None:
        """Request `stack` for all later takes. It supersedes any stack that has not been applied yet."""
        self._requested_stack = stack
        self.worker.set_stack(stack)

    def generate_take(
        self,
        build_request: Callable[[], Request],
        comparison_stack: tuple[AdapterSelection, ...] | None = None,
        comparison_name: str = "",
    ) -> None:
        """Cancel the current take and synthesize a new one; with `comparison_stack`, also under that stack.

        If no model could be loaded or `build_request` raises `Refused`, only post the error message.
        """
        self.messages_expired.emit()
        if self._load_error:
            self.message_posted.emit(self._load_error)
            return
        try:
            request = build_request()
        except Refused as error:
            self.message_posted.emit(str(error))
            return
        jobs = {PRIMARY_TRACK: SynthesisJob(request)}
        if comparison_stack is not None:
            jobs[COMPARISON_TRACK] = SynthesisJob(request, comparison_stack)
        self._comparison_name = comparison_name
        self._submit_synthesis(jobs)

    def reproduce_take(self, take_number: int) -> None:
        """Reproduce the take that has `take_number` in the history."""
        self.messages_expired.emit()
        self._submit_synthesis({PRIMARY_TRACK: SynthesisJob(take_number)})

    def cancel_foreground_work(self) -> None:
        """Cancel the current take and all foreground tasks. Other tasks, such as training, continue."""
        for task in self._foreground_tasks:
            task.cancel_event.set()
        self.cancel_take()
        self.cancelled.emit()

    def cancel_take(self) -> None:
        """Cancel the current take's synthesis and playback."""
        for job in self._track_index_by_job:
            job.cancel_event.set()
        self._track_index_by_job = {}
        self._last_take_strengths = self._get_nonzero_strengths()
        self.take_cancelled.emit()
        self.take_ended.emit()
        self.busy_changed.emit()

    def submit_task(self, task: EngineTask, callbacks: TaskCallbacks) -> EngineTask:
        """Queue `task` on the engine thread and return it. Its progress, outputs and end go to `callbacks`."""
        self._callbacks_by_task[task] = callbacks
        self.worker.submit_task(task)
        return task

    def submit_foreground_task(
        self, task: EngineTask, on_result: Callable[[Any], object], on_finished: Callable[[], None] | None = None
    ) -> EngineTask:
        """Queue a task that the user's Stop cancels, and whose progress and errors are reported through signals."""

        def handle_output(output: object) -> None:
            if isinstance(output, Progress):
                self.progress_reported.emit(output)
            else:
                on_result(output)

        def handle_end(error_message: str | None) -> None:
            self.progress_ended.emit()
            if error_message:
                self.message_posted.emit(error_message)
            self._foreground_tasks.discard(task)
            if on_finished:
                on_finished()
            self.busy_changed.emit()

        self._foreground_tasks.add(task)
        self.busy_changed.emit()
        return self.submit_task(task, TaskCallbacks(handle_output, handle_end))

    def _submit_synthesis(self, jobs_by_track_index: dict[int, SynthesisJob]) -> None:
        self.cancel_take()
        self._edit_summary = None
        for track_index, job in jobs_by_track_index.items():
            self._track_index_by_job[job] = track_index
            self.worker.submit_synthesis(job)
        self.busy_changed.emit()

    def _get_nonzero_strengths(self) -> list[tuple[int, float]]:
        return sorted(
            (selection.adapter_id, selection.strength) for selection in self._requested_stack if selection.strength
        )

    def _handle_event(self, event: messages.WorkerEvent) -> None:
        match event:
            case Progress():
                self.progress_reported.emit(event)
            case messages.ModelLoadedEvent():
                self._handle_model_loaded(event)
            case messages.AdapterLoadedEvent():
                self.adapter_loaded.emit(event)
            case messages.AdapterRejectedEvent():
                self.adapter_rejected.emit(event)
            case messages.StackAppliedEvent():
                self.active_stack = event.selections
                self.stack_applied.emit(event)
                self.memory_measured.emit(event.memory_bytes)
            case messages.AudioChunkEvent() if event.job in self._track_index_by_job:
                self._handle_chunk(event)
            case messages.TaskOutputEvent(task, output):
                self._callbacks_by_task[task].on_output(output)
            case messages.JobFinishedEvent():
                self._handle_job_finished(event)
            case messages.JobFailedEvent():
                self._handle_job_failed(event)

    def _handle_model_loaded(self, event: messages.ModelLoadedEvent) -> None:
        self.model_fingerprint = event.fingerprint
        self.model_loaded.emit(event)
        self.memory_measured.emit(event.memory_bytes)
        self.status_reported.emit("Ready")
        if event.note:
            self.message_posted.emit(event.note)

    def _handle_chunk(self, event: messages.AudioChunkEvent) -> None:
        job = event.job
        chunk = event.chunk
        track_index = self._track_index_by_job[job]
        if job in self._audio_seconds_by_job:
            self.take_extended.emit(chunk, track_index)
        elif track_index == COMPARISON_TRACK:
            self.comparison_started.emit(chunk, self._comparison_name)
        else:
            self.take_started.emit(chunk)
        if job not in self._track_index_by_job:  # a receiver could not store the chunk, and cancelled the take
            return

        self._audio_seconds_by_job[job] = self._audio_seconds_by_job.get(job, 0) + chunk.seconds
        for warning in chunk.warnings:
            self.message_posted.emit(warning)
        if chunk.changes and self._edit_summary is None:
            first_change = chunk.changes[0]
            self._edit_summary = f"Changed “{first_change.old}”"
            self.seek_requested.emit((first_change.start - EDIT_PREROLL_SECONDS) * chunk.rate)
        if chunk.number:
            self.take_saved.emit()

    def _handle_job_finished(self, event: messages.JobFinishedEvent) -> None:
        self.memory_measured.emit(event.memory_bytes)
        job = event.job
        if isinstance(job, EngineTask):
            self._callbacks_by_task.pop(job).on_finished(None)
        elif event.was_cancelled:
            self._end_synthesis(job, "Stopped")
        else:
            if job in self._audio_seconds_by_job:
                self.speed_measured.emit(self._audio_seconds_by_job[job], event.elapsed_seconds)
            self._end_synthesis(job, self._edit_summary or "Ready")

    def _handle_job_failed(self, event: messages.JobFailedEvent) -> None:
        match event.job:
            case messages.LoadModelCommand():
                self._load_error = event.message
                self.model_load_failed.emit()
                self.status_reported.emit("No model")
            case SynthesisJob() as job:
                if self._track_index_by_job.get(job) == PRIMARY_TRACK:
                    self.cancel_take()  # a comparison is pointless without the primary take
                self._end_synthesis(job, "No model" if self._load_error else "Ready")
            case EngineTask() as task:
                self._callbacks_by_task.pop(task).on_finished(self._load_error or event.message)
                return
            case _:
                self.stack_rejected.emit()
        self.message_posted.emit(self._load_error or event.message)

    def _end_synthesis(self, job: SynthesisJob, status: str) -> None:
        self._audio_seconds_by_job.pop(job, None)
        if self._track_index_by_job.pop(job, None) is not None:
            self.take_ended.emit()
        if not self._track_index_by_job:
            self.status_reported.emit(status)
            self.busy_changed.emit()
