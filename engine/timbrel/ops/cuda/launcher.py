"""Loading compiled kernels with the CUDA driver, and launching them on torch's current stream."""

import ctypes
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from timbrel.ops.cuda.compiler import CompileTarget, KernelError, check_cuda_status

MAX_ARGUMENT_COUNT = 16
ARGUMENT_BYTES = 8
MIN_DEPENDENT_LAUNCH_CAPABILITY = 90

# Passed as a pointer, an i64, a double and a null pointer, respectively.
type Argument = Tensor | int | float | None


class Launcher:
    """Launches the kernels of `images` by name. It reuses one argument buffer, so it requires the engine lock."""

    def __init__(self, images: Sequence[bytes], target: CompileTarget) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._kernel_handles: dict[str, int] = {}
        # Libraries, unlike modules, belong to no CUDA context, so any thread can use them.
        self._libraries = [check_cuda_status(driver.cuLibraryLoadData(image, [], [], 0, [], [], 0)) for image in images]
        weakref.finalize(self, _unload_libraries, driver, self._libraries).atexit = False

        self._config = driver.CUlaunchConfig()
        self._config.blockDimY = 1
        self._config.blockDimZ = 1
        if target.capability >= MIN_DEPENDENT_LAUNCH_CAPABILITY:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            self._config.attrs = [attribute]
            self._config.numAttrs = 1

        self._argument_buffer = ctypes.create_string_buffer(ARGUMENT_BYTES * MAX_ARGUMENT_COUNT)
        buffer_address = ctypes.addressof(self._argument_buffer)
        addresses = [buffer_address + ARGUMENT_BYTES * index for index in range(MAX_ARGUMENT_COUNT)]
        self._argument_pointers = (ctypes.c_void_p * MAX_ARGUMENT_COUNT)(*addresses)
        self._device_index = torch.cuda.current_device()

    def __call__(self, name: str, grid: Sequence[int], thread_count: int, *arguments: Argument) -> None:
        """Launch kernel `name` on a `grid` of one to three dimensions, with `thread_count` threads per block."""
        struct_format = "".join(["d" if isinstance(value, float) else "q" for value in arguments])
        values = [value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in arguments]
        struct.pack_into(struct_format, self._argument_buffer, 0, *values)
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX = thread_count
        config.hStream = torch.cuda.current_stream(self._device_index).cuda_stream
        kernel = self._kernel_handles.get(name) or self._find_kernel(name)
        check_cuda_status(self._driver.cuLaunchKernelEx(config, kernel, ctypes.addressof(self._argument_pointers), 0))

    def _find_kernel(self, name: str) -> int:
        for library in self._libraries:
            status, kernel = self._driver.cuLibraryGetKernel(library, name.encode())
            if not status:
                self._kernel_handles[name] = int(kernel)
                return int(kernel)
        raise KernelError(f"No loaded library has a kernel named {name!r}.")


def _unload_libraries(driver: Any, libraries: list[Any]) -> None:
    for library in libraries:
        driver.cuLibraryUnload(library)
