"""The request for a training run, and the events that it emits. This module does not import torch."""

import numbers
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from timbrel.errors import Refused
from timbrel.library.adapter_metadata import read_card
from timbrel.library.datasets import ExcludedClip, TrainingWorkspace
from timbrel.utils.files import require_absent, require_writable

if TYPE_CHECKING:
    from timbrel.take import Take

DEFAULT_MINUTES = 5.0
MIN_MINUTES = 0.1
MAX_MINUTES = 24 * 60
CONSENT_STATEMENT = "I have the right to use this voice: it is my own, or its owner has agreed."


@dataclass(frozen=True)
class TrainingRequest:
    """The arguments of one training run."""

    source: Path
    output: Path
    minutes: float = DEFAULT_MINUTES
    name: str = ""  # of the adapter; if empty, the stem of `output`

    def validate_arguments(self) -> None:
        """Raise `Refused` for an invalid argument. `output` may exist only as the result of an interrupted run."""
        if not (isinstance(self.minutes, numbers.Real) and MIN_MINUTES <= self.minutes <= MAX_MINUTES):
            raise Refused(f"`minutes` must be from {MIN_MINUTES:g} to {MAX_MINUTES}, got {self.minutes!r}.")
        if not self.source.exists():
            raise Refused(f"There is no directory {self.source}.")
        is_resuming = TrainingWorkspace(self.source).load_interrupted_run(self.output) and read_card(self.output)
        if not is_resuming:
            require_absent(self.output)
        require_writable(self.output)


@dataclass(frozen=True)
class Started:
    """The dataset is ready, and training begins."""

    clips: int
    held_out: int  # clips used for validation
    speech_seconds: float
    left_out: tuple[ExcludedClip, ...]
    resumed: bool


@dataclass(frozen=True)
class Checked:
    """One component was evaluated on the validation clips."""

    part: str  # the component's name
    seconds: float
    steps: int
    training_loss: float | None  # the mean since the previous evaluation
    held_out_loss: float


@dataclass(frozen=True)
class Ticked:
    """A progress update, about once a second."""

    seconds_left: float
    fraction: float


@dataclass(frozen=True)
class Sampled:
    """A take made with the best adapter so far."""

    seconds: float
    take: "Take"


@dataclass(frozen=True)
class Trained:
    """The result of a run."""

    output: Path | None  # None if it was cancelled before it improved on the base model
    finished: bool
    seconds: float
    started: Started
    checks: tuple[Checked, ...]


type TrainingEvent = Started | Checked | Ticked | Sampled | Trained
