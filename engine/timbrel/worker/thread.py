"""The engine thread, which runs commands and emits events. Importing this does not import torch."""

import gc
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from timbrel.errors import Stopped, TimbrelError
from timbrel.library.history import History
from timbrel.utils.progress import Progress, ProgressMonitor
from timbrel.worker.messages import (
    AdapterLoadedEvent,
    AdapterRejectedEvent,
    AdapterSelection,
    AudioChunkEvent,
    EngineTask,
    JobFailedEvent,
    JobFinishedEvent,
    LoadModelCommand,
    ModelLoadedEvent,
    StackAppliedEvent,
    SynthesisJob,
    TaskOutputEvent,
    WorkerCommand,
    WorkerEvent,
)

if TYPE_CHECKING:
    from timbrel.adapters.stack import Adapter
    from timbrel.engine import Engine

logger = logging.getLogger(__name__)


class EngineWorker:
    """Owns the engine and its thread. The public methods do not block, and may be called from any thread.

    In order of priority, the thread loads a model, swaps adapters, runs a synthesis job, or runs one step of a task.
    Each job and task ends with a `JobFinishedEvent` or a `JobFailedEvent`.
    """

    def __init__(
        self,
        engine_source: "LoadModelCommand | Engine",
        on_event: Callable[[WorkerEvent], None],
        collect_garbage: Callable[[], object] = gc.collect,
    ) -> None:
        """Both callbacks are called on the engine thread. `collect_garbage` must block until the collection ends."""
        self.engine = None if isinstance(engine_source, LoadModelCommand) else engine_source
        self.thread = threading.Thread(target=self._run_command_loop, name="timbrel-engine")
        self._on_event = on_event
        self._collect_garbage = collect_garbage
        self._adapters_by_id: dict[int, Adapter] = {}
        self._close_event = threading.Event()
        self._condition = threading.Condition()  # guards the pending work below
        self._pending_load = engine_source if isinstance(engine_source, LoadModelCommand) else None
        self._pending_stack: tuple[AdapterSelection, ...] | None = None
        self._synthesis_jobs: deque[SynthesisJob] = deque()  # the first may be running
        self._task_steps: dict[EngineTask, Iterator[None]] = {}  # the newest runs first: older ones are long-running

    def load_model(self, command: LoadModelCommand) -> None:
        """Replace the model, or retry after a failed load. The stack must be set again afterwards."""
        with self._condition:
            self._pending_load = command
            self._condition.notify()

    def set_stack(self, selections: Sequence[AdapterSelection]) -> None:
        """Request an adapter swap, which supersedes any pending one."""
        with self._condition:
            self._pending_stack = tuple(selections)
            self._condition.notify()

    def submit_synthesis(self, job: SynthesisJob) -> None:
        with self._condition:
            self._synthesis_jobs.append(job)
            self._condition.notify()

    def submit_task(self, task: EngineTask) -> None:
        with self._condition:
            self._task_steps[task] = self._iter_task_steps(task)
            self._condition.notify()

    def close(self) -> None:
        """Cancel all work. The thread exits at its next token or step, after any training has saved a checkpoint."""
        with self._condition:
            self._close_event.set()
            for job in self._synthesis_jobs:
                job.cancel_event.set()
            for task in self._task_steps:
                task.cancel_event.set()
            self._condition.notify()

    def _run_command_loop(self) -> None:
        while (command := self._wait_for_command()) is not None:
            try:
                self._execute_command(command)
            except Stopped:
                pass  # closed while loading
            except TimbrelError as error:
                self._emit_failure(command, str(error))
            except Exception as error:  # the thread must survive any exception, or the window would wait forever
                logger.exception("The engine failed")
                self._emit_failure(command, f"Something went wrong in the engine: {type(error).__name__}: {error}")

    def _wait_for_command(self) -> WorkerCommand | None:
        """Block until there is work. After `close`, return only the tasks that have yet to unwind, and then None."""
        with self._condition:
            while not self._close_event.is_set():
                if self._pending_load is not None:
                    load_command = self._pending_load
                    self._pending_load = None
                    return load_command
                if self._pending_stack is not None and self.engine is not None:
                    selections = self._pending_stack
                    self._pending_stack = None
                    return selections
                if self._synthesis_jobs:
                    return self._synthesis_jobs[0]
                if self._task_steps:
                    break
                self._condition.wait()
            return next(reversed(self._task_steps), None)

    def _execute_command(self, command: WorkerCommand) -> None:
        match command:
            case LoadModelCommand():
                self._create_engine(command)
            case SynthesisJob():
                self._run_synthesis(command)
            case EngineTask():
                next(self._task_steps[command], None)
            case _:
                self._apply_stack(command)

    def _emit_failure(self, command: WorkerCommand, message: str) -> None:
        on_event = self._get_event_handler(command)
        on_event(JobFailedEvent(command, message))

    def _get_event_handler(self, command: WorkerCommand) -> Callable[[WorkerEvent], None]:
        if isinstance(command, EngineTask) and command.on_event:
            return command.on_event
        return self._on_event

    def _create_engine(self, command: LoadModelCommand) -> None:
        if self.engine is not None:
            self.engine = None
            self._adapters_by_id = {}
            self._collect_garbage()  # so that two models are never in memory at once
        self._on_event(Progress("Starting the engine"))
        from timbrel.engine import Engine  # importing torch takes a second or more, so it is done on this thread

        engine = Engine(
            command.model, command.device, command.dtype, on_progress=self._on_event, stop=self._close_event
        )
        self.engine = engine
        event = ModelLoadedEvent(
            device=engine.placement.description,
            note=engine.placement.note,
            memory_bytes=engine.placement.get_used_memory_bytes(),
            fingerprint=engine.model_fingerprint,
            supports_singing=engine.model.capabilities.trained_on_singing,
        )
        self._on_event(event)

    def _run_synthesis(self, job: SynthesisJob) -> None:
        start_time = time.perf_counter()
        was_cancelled = False
        try:
            engine = self._require_engine()
            adapters = None
            if job.stack is not None:
                adapters = [
                    (self._adapters_by_id.get(selection.adapter_id, selection.path), selection.strength)
                    for selection in job.stack
                ]
            monitor = ProgressMonitor(self._on_event, job.cancel_event)
            request = History().recipe(job.request) if isinstance(job.request, int) else job.request
            for chunk in engine.run_request(request, monitor, adapters, keep=True):
                self._on_event(AudioChunkEvent(job, chunk))
        except Stopped:
            was_cancelled = True
        finally:
            with self._condition:
                self._synthesis_jobs.popleft()
        elapsed_seconds = time.perf_counter() - start_time
        self._on_event(JobFinishedEvent(job, was_cancelled, elapsed_seconds, engine.placement.get_used_memory_bytes()))

    def _iter_task_steps(self, task: EngineTask) -> Iterator[None]:
        """Run `task`, yielding control to the command loop each time that it yields."""
        start_time = time.perf_counter()
        was_cancelled = False
        on_event = self._get_event_handler(task)
        try:
            engine = self._require_engine()
            monitor = ProgressMonitor(lambda progress: on_event(TaskOutputEvent(task, progress)), task.cancel_event)
            monitor.raise_if_cancelled()
            for output in task.function(engine, monitor):
                if output is not None:
                    on_event(TaskOutputEvent(task, output))
                yield
        except Stopped:
            was_cancelled = True
        finally:
            with self._condition:
                del self._task_steps[task]
        elapsed_seconds = time.perf_counter() - start_time
        on_event(JobFinishedEvent(task, was_cancelled, elapsed_seconds, engine.placement.get_used_memory_bytes()))

    def _apply_stack(self, selections: tuple[AdapterSelection, ...]) -> None:
        """Activate the selections that can be loaded, and release the adapters that are not among them."""
        engine = self._require_engine()
        for selection in selections:
            if selection.adapter_id not in self._adapters_by_id:
                self._load_adapter(engine, selection)
        adapters = self._adapters_by_id
        valid_selections = tuple(selection for selection in selections if selection.adapter_id in adapters)
        engine.set_adapters([(adapters[selection.adapter_id], selection.strength) for selection in valid_selections])
        self._adapters_by_id = {selection.adapter_id: adapters[selection.adapter_id] for selection in valid_selections}
        adapters.clear()  # free the others before memory use is measured
        voice_adapter = engine.stack.voice_adapter
        voice_adapter_name = voice_adapter.name if voice_adapter else None
        self._on_event(
            StackAppliedEvent(valid_selections, voice_adapter_name, engine.placement.get_used_memory_bytes())
        )

    def _load_adapter(self, engine: "Engine", selection: AdapterSelection) -> None:
        adapter_id = selection.adapter_id
        try:
            adapter = engine.load_adapter(selection.path)
        except TimbrelError as error:
            self._on_event(AdapterRejectedEvent(adapter_id, str(error)))
            return
        self._adapters_by_id[adapter_id] = adapter
        has_voice = adapter.voice is not None
        self._on_event(
            AdapterLoadedEvent(adapter_id, adapter.name, adapter.summary, adapter.notes, has_voice, adapter.digest)
        )

    def _require_engine(self) -> "Engine":
        if self.engine is None:
            raise TimbrelError("No model is loaded.")
        return self.engine
