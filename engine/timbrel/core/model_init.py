"""Loads a model and prepares an inference context that is ready for its first request."""

from pathlib import Path

import torch

from timbrel.loader.device import DeviceConfig
from timbrel.models.context import InferenceContext
from timbrel.models.registry import load_model
from timbrel.ops.selector import KernelLoader, are_kernels_enabled, get_compile_target
from timbrel.utils.memory import limit_shape_caches
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor


def create_context(
    model_path: Path,
    device_config: DeviceConfig,
    use_reference_path: bool = False,
    monitor: ProgressMonitor = NULL_MONITOR,
) -> InferenceContext:
    """Load the model at `model_path`, compiling the CUDA kernels in the background meanwhile."""
    limit_shape_caches()
    torch.cuda.empty_cache()  # so that an earlier model's memory counts as free
    use_kernels = are_kernels_enabled() and not use_reference_path
    kernel_loader = KernelLoader(get_compile_target(device_config.device, device_config.dtype) if use_kernels else None)
    model = load_model(model_path, device_config, monitor)
    context = InferenceContext(model, kernel_loader.create_ops(model.kernel_workload), use_reference_path)
    if device_config.device.type == "cuda" and not use_reference_path:
        context.runner.warm_up(monitor)
    return context
