"""Compilation of the CUDA kernels with NVRTC, which needs no GPU, and the on-disk cache of the images."""

import contextlib
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timbrel.errors import Refused
from timbrel.utils.files import write_atomically
from timbrel.utils.paths import get_data_directory

SOURCE_DIRECTORY = Path(__file__).parent
SOURCE_PATHS = tuple(sorted(SOURCE_DIRECTORY.glob("*.cu")))
HEADER_NAMES = ("common.cuh", "quantized.cuh")  # prepended to every source
MIN_COMPUTE_CAPABILITY = 75
MIN_BFLOAT16_COMPUTE_CAPABILITY = 80
CHECKSUM_BYTES = 32


class KernelError(RuntimeError):
    """A kernel could not be compiled, loaded or launched."""


@dataclass(frozen=True)
class CompileTarget:
    """The GPU architecture and 16-bit dtype to compile for."""

    capability: int  # 86 for compute capability 8.6
    bfloat16: bool  # if False, float16
    emit_ptx: bool = False  # the driver can compile PTX for any newer GPU

    @property
    def options(self) -> list[bytes]:
        architecture = f"{'compute' if self.emit_ptx else 'sm'}_{self.capability}"
        return [f"-arch={architecture}".encode(), f"-DBFLOAT16={self.bfloat16:d}".encode(), b"-std=c++17"]


def compile_kernels(target: CompileTarget) -> list[bytes]:
    """Return a cubin or PTX image for each of `SOURCE_PATHS`, from the cache where possible."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda source_path: _load_or_compile(source_path, target), SOURCE_PATHS))


def check_cuda_status(result: tuple[Any, ...]) -> Any:
    """Unwrap the `(status, value)` or `(status,)` of a cuda.bindings call. Raises `KernelError` on failure."""
    if result[0]:
        raise KernelError(result[0].name)
    return result[-1]


def _load_or_compile(source_path: Path, target: CompileTarget) -> bytes:
    from cuda.bindings import nvrtc

    headers = b"".join((SOURCE_DIRECTORY / name).read_bytes() for name in HEADER_NAMES)
    source = headers + b"#line 1\n" + source_path.read_bytes()
    cache_key = hashlib.sha256(repr((source, target, nvrtc.nvrtcVersion()[1:])).encode()).digest()
    dtype_name = "bfloat16" if target.bfloat16 else "float16"
    cache_path = get_data_directory() / "kernels" / f"{source_path.stem}-{target.capability}-{dtype_name}"

    # A cache file starts with a checksum of both the key and the image, so a stale or corrupt file is a cache miss.
    with contextlib.suppress(OSError):
        content = cache_path.read_bytes()
        image = content[CHECKSUM_BYTES:]
        if content[:CHECKSUM_BYTES] == hashlib.sha256(cache_key + image).digest():
            return image

    image = _compile_source(source_path.name, source, target)
    # A full or read-only disk only means compiling again at the next start.
    with contextlib.suppress(Refused), write_atomically(cache_path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(cache_key + image).digest() + image)
    return image


def _compile_source(file_name: str, source: bytes, target: CompileTarget) -> bytes:
    from cuda.bindings import nvrtc

    program = check_cuda_status(nvrtc.nvrtcCreateProgram(source, file_name.encode(), 0, [], []))

    def read_output(get_size: Any, get_content: Any) -> bytes:
        buffer = bytes(check_cuda_status(get_size(program)))
        check_cuda_status(get_content(program, buffer))
        return buffer

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(target.options), target.options)
        if status:
            compiler_log = read_output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise KernelError(compiler_log.decode(errors="replace"))
        if target.emit_ptx:
            return read_output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return read_output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
