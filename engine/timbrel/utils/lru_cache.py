"""A thread-safe least-recently-used cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable


class LruCache[Value]:
    """Evicts the least recently used values once the sum of their sizes exceeds `capacity`."""

    def __init__(self, capacity: int, get_size: Callable[[Value], int] = lambda _: 1) -> None:
        self._capacity = capacity
        self._get_size = get_size
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._values)

    def get_or_create(self, key: Hashable, create_value: Callable[[], Value]) -> Value:
        """Return the value cached under `key`. On a miss, call `create_value` without holding the lock."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = create_value()
        with self._lock:
            self._values[key] = value
            while sum(map(self._get_size, self._values.values())) > self._capacity:
                self._values.popitem(last=False)
        return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
