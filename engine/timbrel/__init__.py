"""Timbrel's speech engine. Importing it does not import torch, which is loaded on first access to `Engine`."""

import importlib
from typing import TYPE_CHECKING

from timbrel.errors import Refused, Stopped, TimbrelError
from timbrel.utils.progress import Progress

if TYPE_CHECKING:
    from timbrel.engine import Engine
    from timbrel.library.history import History
    from timbrel.models.quantized_export import quantize_model
    from timbrel.projects.project import Project
    from timbrel.tasks.text_normalization import normalize_text

__all__ = [
    "Engine",
    "History",
    "Progress",
    "Project",
    "Refused",
    "Stopped",
    "TimbrelError",
    "normalize_text",
    "quantize_model",
]
_LAZY_EXPORTS = {
    "Engine": "timbrel.engine",
    "History": "timbrel.library.history",
    "Project": "timbrel.projects.project",
    "normalize_text": "timbrel.tasks.text_normalization",
    "quantize_model": "timbrel.models.quantized_export",
}


def __getattr__(name: str) -> object:
    # Not a `lazy import`, because the engine also runs on Python 3.12.
    if name in _LAZY_EXPORTS:
        return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
