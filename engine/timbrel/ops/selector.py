"""Selection of the fastest backend that works on this GPU or CPU."""

import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from timbrel.layers.quantized_linear import QuantizedMatmul
from timbrel.ops.base import Kernel
from timbrel.ops.cuda.compiler import (
    MIN_BFLOAT16_COMPUTE_CAPABILITY,
    MIN_COMPUTE_CAPABILITY,
    CompileTarget,
    compile_kernels,
)
from timbrel.ops.cuda.launcher import Launcher
from timbrel.ops.cuda.ops import MAX_HEAD_DIM, VECTOR_SIZE, FusedOps
from timbrel.ops.validation import KernelValidator, KernelWorkload

log = logging.getLogger(__name__)


def are_kernels_enabled() -> bool:
    return os.environ.get("TIMBREL_KERNELS") != "off"


def create_cpu_matmul_backend() -> QuantizedMatmul:
    """Return the JIT-compiled backend for quantized layers, or the reference one if it is disabled or unavailable."""
    try:
        from timbrel.ops.cpu.quantized_matmul import CpuQuantizedMatmul  # loads LLVM, which dense models do not need
    except (ImportError, OSError) as error:
        log.warning("Quantized layers will be slow, because their CPU kernels could not be loaded: %s", error)
        return QuantizedMatmul()
    return CpuQuantizedMatmul() if are_kernels_enabled() else QuantizedMatmul()


def get_compile_target(device: torch.device, dtype: torch.dtype) -> CompileTarget | None:
    """Return the target for `device` and `dtype`, or None if the CUDA kernels do not support them."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    target = CompileTarget(10 * major + minor, bfloat16=dtype == torch.bfloat16)
    min_capability = MIN_BFLOAT16_COMPUTE_CAPABILITY if target.bfloat16 else MIN_COMPUTE_CAPABILITY
    return target if target.capability >= min_capability else None


class KernelLoader:
    """Compiles the CUDA kernels on a background thread, starting at construction so as to overlap weight loading."""

    def __init__(self, target: CompileTarget | None) -> None:
        self._target = target
        self._images = Future[list[bytes]]()
        if target is not None:
            pool = ThreadPoolExecutor(1, "timbrel-kernels")
            self._images = pool.submit(compile_kernels, target)
            pool.shutdown(wait=False)

    def create_ops(self, workload: KernelWorkload) -> FusedOps | None:
        """Return a backend with each kernel that passes validation on `workload`, or None if none can be loaded."""
        if self._target is None:
            return None
        try:
            launcher = Launcher(self._images.result(), self._target)
        except (ImportError, OSError, RuntimeError) as error:
            log.warning("Fused kernels are disabled, because they could not be compiled or loaded: %s", error)
            return None
        enabled_kernels = frozenset(
            kernel
            for kernel in Kernel
            if _is_applicable(kernel, workload) and _validate_kernel(kernel, workload, launcher)
        )
        return FusedOps(launcher, workload.dtype, enabled_kernels)


def _is_applicable(kernel: Kernel, workload: KernelWorkload) -> bool:
    if kernel == Kernel.DECODE_ATTENTION:
        head_dim = workload.language_model.config.head_dim
        return head_dim % VECTOR_SIZE == 0 and head_dim <= MAX_HEAD_DIM
    if kernel == Kernel.QUANTIZED_GEMV:
        return workload.is_quantized
    return True


def _validate_kernel(kernel: Kernel, workload: KernelWorkload, launcher: Launcher) -> bool:
    """Return whether `kernel` runs and matches the reference backend, and log the reason if not."""
    try:
        ops = FusedOps(launcher, workload.dtype, frozenset({kernel}))
        if KernelValidator(workload).matches_reference(kernel, ops):
            return True
        log.warning("The “%s” kernel is disabled, because its output differs from the reference backend's", kernel)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        log.warning("The “%s” kernel is disabled, because it raised an error: %s", kernel, error)
    return False
