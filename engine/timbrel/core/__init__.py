"""The engine core: the lock, adapter swaps, model start-up and request execution."""
