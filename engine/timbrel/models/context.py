"""The mutable state of a loaded model. Only the holder of the engine lock may use it."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from timbrel.adapters.merge import AdapterMerger
from timbrel.adapters.stack import AdapterStack
from timbrel.adapters.targets import LM_HEAD_PATH, TargetModules
from timbrel.errors import NumericOverflowError
from timbrel.loader.device import get_batch_limits
from timbrel.models.inputs import EncodedReference, RunnerResources
from timbrel.models.interface import SpeechModel
from timbrel.models.registry import load_model
from timbrel.ops.base import Kernel, Ops
from timbrel.ops.cpu.ops import CpuOps
from timbrel.ops.selector import create_cpu_matmul_backend
from timbrel.runtime.cuda_graphs import CudaGraphCapturer, GraphCapturer, GraphFactory
from timbrel.runtime.scheduler import Scheduler
from timbrel.utils.lru_cache import LruCache
from timbrel.utils.progress import ProgressMonitor

log = logging.getLogger(__name__)

MAX_CACHED_REFERENCES = 64


@dataclass(frozen=True)
class Counters:
    """Totals of expensive operations, with which tests prove that redundant ones are skipped."""

    merges: int  # swaps that rewrote at least one matrix
    matrices_rewritten: int
    rebuilds: int  # of the decode step, after a change of layer capture
    captures: int  # of CUDA graphs
    tokens_fed: int  # prefilled prompt tokens, without those found in the prefix cache


class InferenceContext:
    """Owns the active weights, the model runner, the CUDA graphs and the caches."""

    def __init__(
        self,
        model: SpeechModel,
        ops: Ops | None = None,
        use_reference_path: bool = False,
        graph_capturer: GraphCapturer | None = None,
    ) -> None:
        """`ops` defaults to the best backend that needs no CUDA kernels, and `graph_capturer` to the device's."""
        self.use_reference_path = use_reference_path
        self.scheduler = Scheduler(get_batch_limits(model.device))
        self.stack = AdapterStack()  # as last swapped in; `merger.stack` differs from it during an override
        self.reference_cache = LruCache[EncodedReference](MAX_CACHED_REFERENCES)
        self._merge_count = 0
        self._rewritten_matrix_count = 0
        self._attach_model(model, ops, graph_capturer)

    def _attach_model(self, model: SpeechModel, ops: Ops | None, graph_capturer: GraphCapturer | None) -> None:
        """Build everything that depends on the model's weights, with no adapter active."""
        self.model = model
        use_cpu_ops = model.device.type == "cpu" and not self.use_reference_path and graph_capturer is None
        self.ops = ops or (CpuOps() if use_cpu_ops else Ops())
        self.targets = TargetModules(model)
        self._set_matmul_backend()
        self.merger = AdapterMerger(self.targets, self.ops.merge_adapters)
        self.graphs = self._create_graph_factory(graph_capturer)
        self._model_id = secrets.token_hex(8)
        resources = RunnerResources(self.ops, self.graphs, self.scheduler, self._weights_id, self.use_reference_path)
        self.runner = model.create_runner(resources)
        self.decoder = self.runner.decoder
        self.memory = self.decoder.kv_cache

    @property
    def counters(self) -> Counters:
        return Counters(
            merges=self._merge_count,
            matrices_rewritten=self._rewritten_matrix_count,
            rebuilds=self.decoder.rebuild_count,
            captures=self.graphs.capture_count,
            tokens_fed=self.decoder.prefill_token_count,
        )

    def swap_adapters(self, stack: AdapterStack) -> None:
        """Make `stack` the engine's stack."""
        self._activate_stack(stack)
        self.stack = stack

    def override_adapters(self, stack: AdapterStack | None) -> None:
        """Activate `stack` temporarily. None restores the engine's stack, bit for bit."""
        self._activate_stack(stack or self.stack)

    @contextmanager
    def disable_adapters(self) -> Iterator[None]:
        """Run the block on the base weights."""
        try:
            self.override_adapters(AdapterStack())
            yield
        finally:
            self.override_adapters(None)

    def retry_in_float32[Result](self, run_stage: Callable[[], Result], monitor: ProgressMonitor) -> Result:
        """Return `run_stage()`. If float16 overflows, reload the model in float32 for good and run it again.

        `run_stage` must look up `runner` and create its random generators on each call.
        """
        try:
            return run_stage()
        except NumericOverflowError:
            if self.model.dtype != torch.float16:
                raise
        log.warning("The model overflowed in float16, so it is reloaded in float32")
        active_stack = self.merger.stack
        self.free_memory()
        # An automatic dtype lets the memory planner quantize the weights if float32 does not fit.
        device_config = replace(self.model.device_config, dtype=torch.float32, is_auto_dtype=True)
        self._attach_model(load_model(self.model.path, device_config, monitor), ops=None, graph_capturer=None)
        self._activate_stack(active_stack)
        return run_stage()

    def free_memory(self) -> None:
        """Drop every cache that can be rebuilt."""
        self.reference_cache.clear()
        self.runner.free_memory()
        self.merger.release_unused_base_weights()
        torch.cuda.empty_cache()

    def _set_matmul_backend(self) -> None:
        needs_cpu_kernels = isinstance(self.ops, CpuOps) and self.targets.quantized_layers
        backend = create_cpu_matmul_backend() if needs_cpu_kernels else self.ops
        self.model.asr.matmul_backend = backend
        for layer in self.targets.quantized_layers:
            layer.set_backend(backend)

    def _create_graph_factory(self, capturer: GraphCapturer | None) -> GraphFactory:
        # Only the quantized kernels look up a layer's unmerged LoRA at run time. A graph of torch operations would
        # keep the tensors that it was captured with.
        if self.targets.quantized_layers and Kernel.QUANTIZED_GEMV not in self.ops.enabled_kernels:
            return GraphFactory(None)
        if capturer is None and self.model.device.type == "cuda":
            capturer = CudaGraphCapturer()
        return GraphFactory(capturer)

    def _activate_stack(self, stack: AdapterStack) -> None:
        if stack == self.merger.stack:
            return
        rewritten_paths = self.merger.merge(stack)
        if rewritten_paths:
            self._merge_count += 1
            self._rewritten_matrix_count += len(rewritten_paths)
        if LM_HEAD_PATH in rewritten_paths:
            self.decoder.refresh_lm_head()
        self.memory.reset(self._weights_id)
        self.runner.invalidate_weights()

    @property
    def _weights_id(self) -> str:
        return f"{self._model_id} {self.merger.stack.digest}"
