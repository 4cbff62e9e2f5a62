"""Console input and output that the commands share, and engine loading with a progress display."""

__lazy_modules__ = ["timbrel.engine"]

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from timbrel.engine import Engine
from timbrel.types.request import DEFAULT_MODEL
from timbrel.utils.progress import Progress
from timbrel_app.installer.runtime import require_torch


class ProgressLine:
    """A status line on stderr that is redrawn in place. If stderr is not a terminal, only downloads are logged."""

    def __init__(self) -> None:
        self._last_text = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.clear()

    def print_message(self, message: str) -> None:
        """Print `message` on a line of its own, which later updates do not overwrite."""
        self.clear()
        print(f"timbrel: {message}", file=sys.stderr, flush=True)

    def update(self, progress: Progress) -> None:
        if sys.stderr.isatty():
            self._redraw_line(progress.text)
        elif progress.is_download and progress.activity != self._last_text:
            print(f"timbrel: {progress.activity}", file=sys.stderr)
            self._last_text = progress.activity

    def clear(self) -> None:
        if sys.stderr.isatty():
            self._redraw_line("")

    def _redraw_line(self, text: str) -> None:
        padding = " " * len(self._last_text)
        print(f"\r{padding}\r{text}", end="", file=sys.stderr, flush=True)
        self._last_text = text


def print_result(args: argparse.Namespace, payload: object, text: str) -> None:
    """Print `payload` as JSON if `--json` was given, otherwise `text`."""
    print(json.dumps(payload) if args.json else text)


def print_output_path(args: argparse.Namespace) -> None:
    """Print the result of a command that only writes `--output`."""
    print_result(args, {"output": str(args.output)}, f"Wrote {args.output}")


def serialize_adapters(adapters: Iterable[tuple[Path, float]]) -> list[dict[str, object]]:
    return [{"path": str(path), "strength": strength} for path, strength in adapters]


def prompt_yes_no(question: str) -> bool:
    """Ask a yes/no `question`. Returns False without asking if stdin is not a terminal."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def sanitize_line(text: str) -> str:
    """Replace newlines and terminal control characters with spaces."""
    return "".join(char if char.isprintable() else " " for char in text)


def load_engine(args: argparse.Namespace, progress_line: ProgressLine) -> Engine:
    """Load the engine that `--model`, `--device` and `--dtype` select."""
    require_torch()
    return Engine(args.model or DEFAULT_MODEL, args.device, args.dtype, on_progress=progress_line.update)
