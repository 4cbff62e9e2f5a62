"""The exceptions of Timbrel's public API. Each message is written for the user."""

from collections.abc import Sequence


class TimbrelError(Exception):
    """The base class: an operation failed, and the engine remains usable."""


class Refused(TimbrelError):
    """The input is invalid. No state was changed."""


class UnusableFileError(Refused):
    """An input file cannot be read or used. `reason` is the cause alone, without the path or final punctuation."""

    def __init__(self, path: object, reason: str) -> None:
        self.path = path
        self.reason = reason.rstrip(".")
        super().__init__(f"Cannot read {path}: {self.reason}.")


class NumericOverflowError(TimbrelError):
    """A network produced infinite or NaN values."""

    def __init__(self) -> None:
        super().__init__("The model's output overflowed. Lower the adapters' strengths, or check the model's weights.")


class Stopped(TimbrelError):
    """The caller cancelled the operation."""

    def __init__(self) -> None:
        super().__init__("Stopped.")


def format_truncated_list(items: Sequence[str], max_items: int = 3) -> str:
    """Join the first `max_items` items for a message, and count the rest: "a, b, c and 2 more"."""
    text = ", ".join(items[:max_items])
    omitted_count = len(items) - max_items
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
