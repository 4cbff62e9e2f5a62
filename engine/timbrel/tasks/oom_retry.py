"""Recovers from GPU out-of-memory errors by bisecting the batch."""

from collections.abc import Callable, Sequence

import torch

from timbrel.models.context import InferenceContext
from timbrel.utils.progress import ProgressMonitor


def retry_with_bisection[Item, Result](
    context: InferenceContext,
    items: Sequence[Item],
    process_batch: Callable[[Sequence[Item]], list[Result]],
    can_split: Callable[[Item], bool],
    process_split: Callable[[Item], list[Result]],
    monitor: ProgressMonitor,
) -> list[Result]:
    """Process `items` as one batch or, if memory runs out, as two halves, recursively.

    A single item that is still too large goes to `process_split` if `can_split` accepts it. Otherwise the
    `torch.OutOfMemoryError` propagates. A batch that overflows float16 is repeated in float32.
    """
    try:
        return context.retry_in_float32(lambda: process_batch(items), monitor)
    except torch.OutOfMemoryError:
        if len(items) == 1 and not can_split(items[0]):
            raise
    context.free_memory()  # outside the handler, whose traceback still references tensors
    if len(items) == 1:
        return process_split(items[0])
    middle = len(items) // 2
    results = []
    for half in (items[:middle], items[middle:]):
        results += retry_with_bisection(context, half, process_batch, can_split, process_split, monitor)
    return results
