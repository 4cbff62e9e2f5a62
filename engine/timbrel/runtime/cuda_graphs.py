"""CUDA graphs: a step is captured once, then replayed over the same buffers with a single launch."""

import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

log = logging.getLogger(__name__)

type Step = Callable[[], None]


class CapturedGraph(Protocol):
    def replay(self) -> None: ...


class GraphCapturer(Protocol):
    def run_and_capture(self, step: Step) -> CapturedGraph | None:
        """Execute `step` exactly once and return its graph, or None if it cannot be captured."""


class CudaGraphCapturer:
    """Captures steps on a side stream. After a failed capture, it runs every later step eagerly."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._has_failed = False

    def run_and_capture(self, step: Step) -> CapturedGraph | None:
        if self._has_failed:
            step()
            return None
        # Capture executes nothing. This eager run is also the warm-up that capture requires on its stream.
        caller_stream = torch.cuda.current_stream()
        self._stream.wait_stream(caller_stream)
        with torch.cuda.stream(self._stream):
            step()
        caller_stream.wait_stream(self._stream)
        try:
            graph = self._capture_graph(step)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            log.warning("CUDA graphs are disabled because a capture failed", exc_info=True)
            self._has_failed = True
            return None
        self._graphs.add(graph)
        return graph

    def _capture_graph(self, step: Step) -> torch.cuda.CUDAGraph:
        # No step keeps a tensor in the memory pool between replays, so all live graphs can share one pool.
        live_graph = next(iter(self._graphs), None)
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also synchronize and empty the allocator's cache, which adds noticeable latency.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(None if live_graph is None else live_graph.pool(), capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph


def iterate_pipelined(step_count: int, device: torch.device) -> Iterator[tuple[int, bool]]:
    """Yield each step's index, and whether an earlier step is known to have completed.

    On CUDA the host stays one step ahead, so the GPU never idles and a cancellation leaves no backlog of work.
    """
    if device.type != "cuda":
        yield from ((step, step > 0) for step in range(step_count))
        return
    completion_events = torch.cuda.Event(), torch.cuda.Event()  # type: ignore[no-untyped-call]
    for step in range(step_count):
        event = completion_events[step % 2]
        event.synchronize()
        yield step, step > 1
        event.record()


class GraphRunner:
    """Captures a step on its first run and replays it afterwards.

    The step's tensors are read in place on each replay. Every other value that it reads is frozen at capture.
    """

    def __init__(self, capturer: GraphCapturer | None, on_capture: Callable[[], None]) -> None:
        self._capturer = capturer
        self._on_capture = on_capture
        self._graph: CapturedGraph | None = None

    def run(self, step: Step) -> None:
        if self._graph is not None:
            self._graph.replay()
        elif self._capturer is None:
            step()
        else:
            self._graph = self._capturer.run_and_capture(step)
            if self._graph is not None:
                self._on_capture()


class GraphFactory:
    """Creates graph runners and counts their captures. If `capturer` is None, they run their steps eagerly."""

    def __init__(self, capturer: GraphCapturer | None) -> None:
        self._capturer = capturer
        self.capture_count = 0

    @property
    def requires_static_shapes(self) -> bool:
        return self._capturer is not None

    def round_up_to_bucket(self, length: int, bucket_size: int) -> int:
        """Round `length` up to a multiple of `bucket_size` if graphs are in use, so that few graphs are needed."""
        return -(-length // bucket_size) * bucket_size if self.requires_static_shapes else length

    def create_runner(self) -> GraphRunner:
        return GraphRunner(self._capturer, self._count_capture)

    def _count_capture(self) -> None:
        self.capture_count += 1
