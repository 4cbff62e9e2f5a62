"""The commands that the engine thread receives, and the events that it emits. Importing this does not import torch."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from timbrel.types.request import DEFAULT_MODEL, Request
from timbrel.utils.paths import PathLike
from timbrel.utils.progress import Progress, ProgressMonitor

if TYPE_CHECKING:
    from timbrel.engine import Engine
    from timbrel.take import Take


@dataclass(frozen=True)
class LoadModelCommand:
    """The arguments with which to construct the engine."""

    model: PathLike = DEFAULT_MODEL
    device: str = "auto"
    dtype: str = "auto"


@dataclass(frozen=True)
class AdapterSelection:
    """One adapter of a stack. Its file is read once per `adapter_id`, and may be moved or deleted afterwards."""

    adapter_id: int
    path: Path
    strength: float


@dataclass(frozen=True, eq=False)
class SynthesisJob:
    """A take to generate and store in the history."""

    request: Request | int  # or the number of a take in the history, to generate again
    stack: tuple[AdapterSelection, ...] | None = None  # overrides the active stack for this take
    cancel_event: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True, eq=False)
class EngineTask:
    """Any other work on the engine thread, as a generator function.

    Synthesis jobs and adapter swaps may run wherever it yields. Each value but None is emitted as a `TaskOutputEvent`.
    """

    function: Callable[["Engine", ProgressMonitor], Iterable[object]]
    cancel_event: threading.Event = field(default_factory=threading.Event)
    on_event: "Callable[[WorkerEvent], None] | None" = None  # receives the task's events instead of the worker's owner


@dataclass(frozen=True)
class ModelLoadedEvent:
    """The engine is ready."""

    device: str
    note: str | None  # a remark on the choice of device or dtype, for the user
    memory_bytes: int
    fingerprint: str
    supports_singing: bool


@dataclass(frozen=True)
class AdapterLoadedEvent:
    """An adapter was read, and is compatible with the model."""

    adapter_id: int
    name: str
    summary: str
    notes: tuple[str, ...]
    has_voice: bool
    digest: str  # equal for copies of one adapter


@dataclass(frozen=True)
class AdapterRejectedEvent:
    """An adapter could not be loaded. The rest of its stack is still applied."""

    adapter_id: int
    message: str


@dataclass(frozen=True)
class StackAppliedEvent:
    """A stack became active."""

    selections: tuple[AdapterSelection, ...]
    voice_adapter_name: str | None  # the adapter whose voice is used if a request has none
    memory_bytes: int


@dataclass(frozen=True)
class AudioChunkEvent:
    """A synthesis job produced audio."""

    job: SynthesisJob
    chunk: "Take"


@dataclass(frozen=True)
class TaskOutputEvent:
    """A task yielded a value or reported progress."""

    job: EngineTask
    output: object


@dataclass(frozen=True)
class JobFinishedEvent:
    """A job completed or was cancelled."""

    job: SynthesisJob | EngineTask
    was_cancelled: bool
    elapsed_seconds: float
    memory_bytes: int


@dataclass(frozen=True)
class JobFailedEvent:
    """A command raised an error. `message` is written for the user."""

    job: "WorkerCommand"
    message: str


type WorkerCommand = LoadModelCommand | SynthesisJob | EngineTask | tuple[AdapterSelection, ...]
type WorkerEvent = (
    Progress
    | ModelLoadedEvent
    | AdapterLoadedEvent
    | AdapterRejectedEvent
    | StackAppliedEvent
    | AudioChunkEvent
    | TaskOutputEvent
    | JobFinishedEvent
    | JobFailedEvent
)
