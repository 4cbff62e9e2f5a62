"""Selecting the device, the dtype and the batch limits of a model."""

import shutil
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from timbrel.errors import Refused
from timbrel.types.request import DEVICES, DTYPE_NAMES, QUANTIZED_DTYPES

LARGE_GPU_BYTES = 7 * 2**30
MIN_BFLOAT16_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class DeviceConfig:
    """The device that a model runs on, and how its weights are stored there."""

    device: torch.device
    dtype: torch.dtype
    is_auto_dtype: bool = False  # whether `dtype` is only the device's fastest, which a component may override
    note: str | None = None  # why an installed GPU is not used
    quantization: str | None = None  # the type that dense weights are quantized to while loading
    offloads_asr: bool = False  # whether Whisper's weights stay in host memory between matmuls
    quantized_formats: tuple[str, ...] = ()  # of the loaded weights, most common first

    @property
    def dtype_name(self) -> str:
        """The `dtype` argument that selects this config again."""
        if self.quantization:
            return self.quantization
        return "auto" if self.is_auto_dtype else _format_dtype(self.dtype)

    @property
    def description(self) -> str:
        """A one-line summary. The history stores it, and compares it when a take is regenerated."""
        is_cuda = self.device.type == "cuda"
        device_name = torch.cuda.get_device_name(self.device) if is_cuda else self.device.type.upper()
        details = [device_name, _format_dtype(self.dtype)]
        if self.quantized_formats:
            details.append(f"{' and '.join(self.quantized_formats[:2])} weights")
        if self.offloads_asr:
            details.append("Whisper off the card")
        return " · ".join(details)

    def get_used_memory_bytes(self) -> int:
        """Return the reserved GPU memory on CUDA, and otherwise the resident size of the process."""
        if self.device.type == "cuda":
            return torch.cuda.memory_reserved(self.device)
        return psutil.Process().memory_info().rss


@dataclass(frozen=True)
class BatchLimits:
    """The maximum batch sizes on a device."""

    max_num_seqs: int  # segments in one autoregressive batch
    max_num_batched_frames: int  # frames in one audio decoding batch; a single segment may exceed it


def get_batch_limits(device: torch.device) -> BatchLimits:
    """Return the limits for `device`. They never depend on free memory, so that a seed reproduces its take."""
    if device.type != "cuda":
        return BatchLimits(max_num_seqs=8, max_num_batched_frames=0)  # decoding one segment saturates a CPU
    if torch.cuda.get_device_properties(device).total_memory > LARGE_GPU_BYTES:
        return BatchLimits(max_num_seqs=32, max_num_batched_frames=8192)
    return BatchLimits(max_num_seqs=8, max_num_batched_frames=4096)


def resolve_device_config(device: str, dtype: str) -> DeviceConfig:
    """Resolve the user's `device` and `dtype` names. Raises `Refused` if either is unknown or unavailable."""
    if device not in DEVICES:
        raise Refused(f"`device` must be one of {', '.join(DEVICES)}, got “{device}”.")
    if dtype not in DTYPE_NAMES:
        raise Refused(f"`dtype` must be one of {', '.join(DTYPE_NAMES)}, got “{dtype}”.")
    note = None
    if device in ("auto", "cuda"):
        cuda_error = get_cuda_error()
        if cuda_error and device == "cuda":
            raise Refused(f"CUDA cannot be used: {cuda_error}")
        if cuda_error and shutil.which("nvidia-smi"):
            note = f"Running on the CPU because {cuda_error}"
        device = "cpu" if cuda_error else "cuda"
    if device == "mps" and not torch.backends.mps.is_available():
        raise Refused("MPS cannot be used: it needs a Mac with Apple silicon.")
    quantization = dtype if dtype in QUANTIZED_DTYPES else None
    if quantization and device == "mps":
        raise Refused(f"MPS has no kernels for {quantization} weights. Use the CPU, or another `dtype`.")
    is_auto_dtype = dtype == "auto" or quantization is not None
    torch_dtype = _get_fastest_dtype(device) if is_auto_dtype else getattr(torch, dtype)
    return DeviceConfig(torch.device(device), torch_dtype, is_auto_dtype, note, quantization)


def get_cuda_error() -> str | None:
    """Return why CUDA cannot be used and how to fix it, or None if a test kernel runs."""
    if torch.version.cuda is None:
        return "this torch was built without CUDA. Install a CUDA build with: timbrel setup"
    if not torch.cuda.is_available():
        return f"no NVIDIA GPU with a driver for CUDA {torch.version.cuda} was found. Update the driver."
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        return f"the GPU failed a test ({str(error).splitlines()[0]}). Install a torch that supports it."
    return None


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Transfer `values` to `device`, with floating-point values as float32.

    CUDA has staged pageable memory by the time the call returns, so the copy can be non-blocking.
    """
    tensor = torch.from_numpy(values)
    if tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")


def _get_fastest_dtype(device: str) -> torch.dtype:
    if device == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability() >= MIN_BFLOAT16_CAPABILITY else torch.float16
    if device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        # Without these instructions bfloat16 is emulated, and several times slower than float32.
        return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    return torch.float32


def _format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
