"""Polling for a condition that another thread or process makes true."""

import time
from collections.abc import Callable

DEFAULT_TIMEOUT_SECONDS = 120.0
POLL_INTERVAL_SECONDS = 0.005


def wait_until[Result](
    condition: Callable[[], Result],
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    *,
    interval_seconds: float = POLL_INTERVAL_SECONDS,
    sleep: Callable[[float], object] = time.sleep,
) -> Result:
    """Poll `condition` until it returns a truthy value, and return that value.

    `sleep` is called with `interval_seconds` between polls; pass a function that also runs an event loop if the
    condition depends on one. Raises `TimeoutError` after `timeout_seconds`.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout_seconds
    while True:
        if result := condition():
            return result
        if time.monotonic() >= deadline:
            raise TimeoutError(f"`condition` returned {result!r} after {timeout_seconds:g} s")
        sleep(interval_seconds)
