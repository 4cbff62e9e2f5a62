"""The engine core: one model, its inference context, and the lock that guards them."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from timbrel.adapters.formats.loader import read_adapter
from timbrel.adapters.stack import Adapter, AdapterStack
from timbrel.core.engine_lock import EngineLock, LockHolder
from timbrel.core.generation_record import build_generation_record, validate_generation_record
from timbrel.core.model_init import create_context
from timbrel.errors import Refused, TimbrelError
from timbrel.library.adapter_files import get_adapter_name, get_file_signature
from timbrel.library.adapters import find_adapter
from timbrel.library.models import resolve_model_path
from timbrel.library.stacks import resolve_enabled_adapters
from timbrel.loader.device import DeviceConfig, resolve_device_config
from timbrel.models.context import Counters, InferenceContext
from timbrel.models.interface import SpeechModel
from timbrel.runtime.scheduler import Scheduler
from timbrel.take import Take
from timbrel.tasks.dispatch import RequestState
from timbrel.tasks.text_to_speech import TextToSpeechTask, TtsRequestState
from timbrel.types.generation_record import GenerationRecord
from timbrel.types.request import DEFAULT_MODEL, BatchRequest, Request, validate_strength
from timbrel.types.voice import SavedVoice
from timbrel.utils.lru_cache import LruCache
from timbrel.utils.paths import PathLike
from timbrel.utils.progress import NULL_MONITOR, Progress, ProgressMonitor

ADAPTER_CACHE_BYTES = 512 * 2**20
OUT_OF_MEMORY_MESSAGE = "The GPU ran out of memory. Close other programs that use it, or run on the CPU."

type AdapterSpecs = Iterable[tuple[PathLike | Adapter, float] | PathLike | Adapter]
type BatchOutput = tuple[int, Take | TimbrelError]  # a request's index, and its next chunk or its error


@dataclass(frozen=True)
class Generation:
    """A validated request. Iterating over `chunks` runs it."""

    chunks: Generator[Take]
    build_record: Callable[[], GenerationRecord]  # valid once the first chunk has been produced


class _BatchMember(NamedTuple):
    request_index: int
    state: RequestState
    stack: AdapterStack
    tts_state: TtsRequestState


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Replace `torch.OutOfMemoryError` with a `TimbrelError` that tells the user what to do."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TimbrelError(OUT_OF_MEMORY_MESSAGE) from error


class EngineCore:
    """Runs requests and swaps adapter stacks under the engine lock. `Engine` adds the user-facing methods."""

    def __init__(
        self,
        model: PathLike = DEFAULT_MODEL,
        device: str = "auto",
        dtype: str = "auto",
        *,
        plain: bool = False,
        on_progress: Callable[[Progress], None] | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        """Load `model`, a name or a path. `plain` selects the reference implementation of every stage."""
        model_path = resolve_model_path(model)
        device_config = resolve_device_config(device, dtype)
        with translate_out_of_memory():
            self._context = create_context(model_path, device_config, plain, ProgressMonitor(on_progress, stop))
        self._lock = EngineLock(self._context.swap_adapters)
        self._adapter_cache = LruCache[Adapter](ADAPTER_CACHE_BYTES, lambda adapter: adapter.nbytes)

    @property
    def model(self) -> SpeechModel:
        return self._context.model

    @property
    def placement(self) -> DeviceConfig:
        """The device and dtype in use. The dtype changes to float32 if float16 overflows."""
        return self.model.device_config

    @property
    def rate(self) -> int:
        """The model's sample rate in Hz."""
        return self.model.codec.sample_rate

    @property
    def stack(self) -> AdapterStack:
        """The stack of the latest completed swap."""
        return self._context.stack

    @property
    def counters(self) -> Counters:
        return self._context.counters

    @property
    def model_fingerprint(self) -> str:
        """Equal for all models that accept each other's adapters."""
        return self._context.targets.fingerprint

    @property
    def scheduler(self) -> Scheduler:
        """Forms the batches that callers pass to `generate_batch`."""
        return self._context.scheduler

    @property
    def busy(self) -> bool:
        """Whether the engine lock is held."""
        return self._lock.is_held

    def start_generation(
        self, request: Request | GenerationRecord, monitor: ProgressMonitor, adapters: AdapterSpecs | None = None
    ) -> Generation:
        """Validate `request` without the lock. `adapters` replace the engine's stack for this take alone."""
        record = None
        if isinstance(request, GenerationRecord):
            record = request
            request = record.request
            adapters = resolve_enabled_adapters(record.adapters)
        state = RequestState(self.model, request, monitor)
        get_stack = self._prepare_stack(state, adapters)
        if record:
            validate_generation_record(record, state, self._context, get_stack())
            state.voice_resolver.recorded_name = record.voice
        stack = AdapterStack()

        def generate_chunks() -> Generator[Take]:
            nonlocal stack
            state.read_source()
            with self._hold_lock(monitor) as holder:
                stack = get_stack()
                self._context.override_adapters(stack)
                for chunk in map(state.attach_warnings, state.generate_chunks(self._context, stack)):
                    if chunk.last:
                        break
                    yield from self._yield_chunks(holder, [chunk])
            # The lock is already released, so that nobody waits while the consumer finishes and stores the take.
            yield chunk

        return Generation(generate_chunks(), lambda: build_generation_record(state, self._context, stack))

    def generate_batch(self, requests: Sequence[BatchRequest], monitor: ProgressMonitor) -> Generator[BatchOutput]:
        """Speak several texts, batching those that share a stack.

        The outputs of a request end with its last chunk, with an error, or when it is cancelled.
        """
        with self._hold_lock(monitor) as holder:
            yield from self._yield_chunks(holder, self._generate_groups(requests, monitor))

    def load_adapter(self, path: PathLike) -> Adapter:
        """Read an adapter and validate it against the model. This changes nothing and needs no lock."""
        path = find_adapter(path)
        try:
            cache_key = (get_adapter_name(path), get_file_signature(path))
            with translate_out_of_memory():
                return self._adapter_cache.get_or_create(cache_key, lambda: read_adapter(path, self._context.targets))
        except OSError as error:
            raise Refused(f"Cannot use the adapter {path}: {error.strerror}.") from error
        except Refused as error:
            raise Refused(f"Cannot use the adapter {path}: {error}") from error

    def set_adapters(self, adapters: AdapterSpecs) -> None:
        """Replace the whole stack, or raise and leave it unchanged. An empty list restores the base weights exactly."""
        ticket = self._lock.issue_ticket()
        stack = self._load_stack(adapters)
        with translate_out_of_memory():
            self._lock.request_swap(ticket, stack)

    @contextmanager
    def locked(self, monitor: ProgressMonitor = NULL_MONITOR) -> Iterator[InferenceContext]:
        """Hold the lock and use the context directly, for its decoder, layer capture and KV cache."""
        with self._hold_lock(monitor):
            yield self._context

    @contextmanager
    def _hold_lock(self, monitor: ProgressMonitor) -> Iterator[LockHolder]:
        """Hold the lock, with the engine's own stack active on entry and on exit."""
        with self._lock.acquire(monitor) as holder:
            try:
                self._context.override_adapters(None)
                yield holder
            except torch.OutOfMemoryError as error:
                self._context.free_memory()
                raise TimbrelError(OUT_OF_MEMORY_MESSAGE) from error
            finally:
                if self._lock.reclaim_ownership(holder):  # an abandoned stream may have lost the lock
                    self._context.override_adapters(None)

    def _yield_chunks[Chunk](self, holder: LockHolder, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield `chunks`, with `holder` suspended whenever the consumer has control."""
        for chunk in chunks:
            self._lock.suspend_holder(holder)
            yield chunk
            self._lock.resume_holder(holder)

    def _generate_groups(self, requests: Sequence[BatchRequest], monitor: ProgressMonitor) -> Iterator[BatchOutput]:
        members: list[_BatchMember] = []
        for index, request in enumerate(requests):
            try:
                state = RequestState(self.model, request.request, replace(monitor, cancel_event=request.cancel_event))
                get_stack = self._prepare_stack(state, request.adapters)
                stack = get_stack()
                members.append(_BatchMember(index, state, stack, state.start_text_to_speech(self._context, stack)))
            except TimbrelError as error:
                monitor.raise_if_cancelled()
                yield index, error

        groups = self.scheduler.group_requests(members, lambda member: (member.stack, member.state.decode_options))
        for (stack, decode_options), group in groups.items():
            self._context.override_adapters(stack)
            members_by_state = {member.tts_state: member for member in group}
            task = TextToSpeechTask(self._context, list(members_by_state), decode_options, monitor)
            for tts_state, chunk in task.generate_chunks():
                member = members_by_state[tts_state]
                yield member.request_index, member.state.attach_warnings(chunk)

    def _prepare_stack(self, state: RequestState, adapters: AdapterSpecs | None) -> Callable[[], AdapterStack]:
        """Read the request's adapter files now, and return a function that builds its stack under the lock.

        The stack is `adapters`, or else the engine's, on top of the saved voice's own adapters.
        """
        request_stack = None if adapters is None else self._load_stack(adapters)
        voice = state.voice_resolver.voice
        voice_stack = AdapterStack()
        if isinstance(voice, SavedVoice) and voice.stack:
            if voice.stack_model_fingerprint == self.model_fingerprint:
                voice_stack = self._load_stack(resolve_enabled_adapters(voice.stack))
            else:
                state.warnings.append(f"{voice.name}'s adapters were made for another model, and are left out.")
        return lambda: (request_stack or self.stack).overlay_on(voice_stack)

    def _load_stack(self, adapters: AdapterSpecs) -> AdapterStack:
        if isinstance(adapters, str | os.PathLike):
            raise Refused(f"`adapters` must be a list of (path, strength) pairs, got the single path {adapters}.")
        entries = []
        for spec in adapters:
            adapter, strength = spec if isinstance(spec, tuple | list) else (spec, 1.0)
            entries.append((self._resolve_adapter(adapter), validate_strength(strength)))
        return AdapterStack(tuple(entries))

    def _resolve_adapter(self, adapter: PathLike | Adapter) -> Adapter:
        if not isinstance(adapter, Adapter):
            return self.load_adapter(adapter)
        if adapter.targets_signature != self._context.targets.signature:
            raise Refused(f"The adapter {adapter.name} was loaded for another model or device.")
        return adapter
