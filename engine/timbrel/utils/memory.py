"""Bounds the growth of host memory over a long text, in which every segment has tensors of new shapes."""

import ctypes
import os
import platform

SHAPE_CACHE_CAPACITY = 64


def limit_shape_caches() -> None:
    """Limit the caches of generated code in oneDNN and torch, which each hold 1,024 shapes by default.

    Both read their limit at the first matmul, so this must be called before it.
    """
    for variable_name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable_name, str(SHAPE_CACHE_CAPACITY))


def trim_heap() -> None:
    """Return free heap pages to the operating system. glibc would keep the gaps that freed tensors leave."""
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
