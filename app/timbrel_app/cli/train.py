"""`timbrel train`: train an adapter on a directory of recordings."""

__lazy_modules__ = ["signal", "timbrel.library.datasets", "timbrel.training.discovery", "timbrel.utils.formatting"]

import argparse
import math
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from timbrel.errors import Refused, Stopped
from timbrel.library.datasets import TrainingWorkspace
from timbrel.training.discovery import find_audio_files
from timbrel.training.news import (
    CONSENT_STATEMENT,
    DEFAULT_MINUTES,
    Checked,
    Sampled,
    Started,
    Ticked,
    Trained,
    TrainingEvent,
    TrainingRequest,
)
from timbrel.utils.formatting import format_duration
from timbrel.utils.paths import expand_user_path
from timbrel.utils.progress import Progress
from timbrel_app.cli.console import ProgressLine, load_engine, print_result, prompt_yes_no
from timbrel_app.cli.options import Subparsers, add_command, add_model_options, add_output_option

SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
PROGRESS_SPARKLINE_WIDTH = 12
SUMMARY_SPARKLINE_WIDTH = 60


def register_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "train", run_training, "train an adapter on recordings", [add_model_options])
    parser.add_argument(
        "recordings", type=expand_user_path, metavar="FOLDER", help="of recordings, or one long recording"
    )
    add_output_option(parser, "ADAPTER", "a new folder, or a name ending in .zip for one file")
    parser.add_argument(
        "--minutes",
        type=float,
        default=DEFAULT_MINUTES,
        metavar="N",
        help="for the whole training, a resumed one's earlier time included (default: %(default)g)",
    )
    parser.add_argument("--name", default="", help="for the adapter's card (default: the output's)")
    parser.add_argument("-y", "--yes", action="store_true", help=f"confirm without being asked: {CONSENT_STATEMENT}")


def run_training(args: argparse.Namespace) -> None:
    """Validate the arguments before the model loads, then train. Raises KeyboardInterrupt if stopped by a signal."""
    TrainingRequest(args.recordings, args.output, args.minutes, args.name).validate_arguments()
    find_audio_files(args.recordings)
    workspace = TrainingWorkspace(args.recordings)
    if not (workspace.has_consent or args.yes or prompt_yes_no(f"{CONSENT_STATEMENT} Is that so?")):
        raise Refused(f"Training needs you to confirm this, which --yes does: “{CONSENT_STATEMENT}”")
    with ProgressLine() as progress_line:
        engine = load_engine(args, progress_line)
        logger = TrainingLogger(progress_line, workspace.directory / "sample.wav")
        try:
            with _cancel_on_signal() as cancel_event:
                result = engine.train(
                    args.recordings,
                    args.output,
                    minutes=args.minutes,
                    name=args.name,
                    have_right=True,
                    on_news=logger.log_event,
                    on_progress=progress_line.update,
                    stop=cancel_event,
                )
        except Stopped:
            raise KeyboardInterrupt from None
    print_result(args, _serialize_result(result), _format_result(result))
    if not result.finished:
        raise KeyboardInterrupt


@contextmanager
def _cancel_on_signal() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set, so that training stops between steps and saves a consistent state."""
    cancel_event = threading.Event()
    previous_handlers = {}
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        previous_handlers[signal_number] = signal.signal(signal_number, lambda *_: cancel_event.set())
    try:
        yield cancel_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


class TrainingLogger:
    """Prints training events, and saves the latest audio sample to `sample_path`."""

    def __init__(self, progress_line: ProgressLine, sample_path: Path) -> None:
        self._progress_line = progress_line
        self._sample_path = sample_path
        self._evaluations: list[Checked] = []

    def log_event(self, event: TrainingEvent) -> None:
        match event:
            case Started():
                self._log_start(event)
            case Checked():
                self._evaluations.append(event)
            case Ticked():
                plots = " · ".join(_format_loss_plots(self._evaluations, PROGRESS_SPARKLINE_WIDTH))
                self._progress_line.update(Progress(f"{format_duration(event.seconds_left)} left · {plots}"))
            case Sampled():
                event.take.save(self._sample_path)
                elapsed = format_duration(event.seconds)
                self._progress_line.print_message(f"A sample after {elapsed} is in {self._sample_path}")

    def _log_start(self, event: Started) -> None:
        for clip in event.left_out:
            self._progress_line.print_message(f"Left out {clip.what}: {clip.reason}")
        action = "Resuming with" if event.resumed else "Training on"
        duration = format_duration(event.speech_seconds)
        self._progress_line.print_message(
            f"{action} {event.clips} clips, {duration} of speech; {event.held_out} are held out"
        )


def _serialize_result(result: Trained) -> dict[str, object]:
    return {
        "output": str(result.output) if result.output else None,
        "finished": result.finished,
        "seconds": result.seconds,
        "started": _serialize_start(result.started),
        "checks": [_serialize_evaluation(evaluation) for evaluation in result.checks],
    }


def _serialize_start(event: Started) -> dict[str, object]:
    return {
        "clips": event.clips,
        "held_out": event.held_out,
        "speech_seconds": event.speech_seconds,
        "left_out": [{"what": clip.what, "reason": clip.reason} for clip in event.left_out],
        "resumed": event.resumed,
    }


def _serialize_evaluation(evaluation: Checked) -> dict[str, object]:
    return {
        "part": evaluation.part,
        "seconds": evaluation.seconds,
        "steps": evaluation.steps,
        "training_loss": evaluation.training_loss,
        "held_out_loss": evaluation.held_out_loss,
    }


def _format_result(result: Trained) -> str:
    lines = [f"Held-out loss of {plot}" for plot in _format_loss_plots(result.checks, SUMMARY_SPARKLINE_WIDTH)]
    if result.output:
        lines.append(f"Wrote {result.output} after {format_duration(result.seconds)}")
    if not result.finished:
        lines.append("Stopped. The same command resumes from here.")
    return "\n".join(lines)


def _format_loss_plots(evaluations: Sequence[Checked], max_width: int) -> list[str]:
    """Return, for each model component, its first validation loss, a sparkline and its lowest loss."""
    losses_by_component: dict[str, list[float]] = {}
    for evaluation in evaluations:
        losses_by_component.setdefault(evaluation.part, []).append(evaluation.held_out_loss)
    return [
        f"{component} {losses[0]:.3f} {_format_sparkline(losses, max_width)} {min(losses):.3f}"
        for component, losses in losses_by_component.items()
    ]


def _format_sparkline(values: Sequence[float], max_width: int) -> str:
    minimum = min(values)
    value_range = (max(values) - minimum) or 1
    stride = math.ceil(len(values) / max_width)
    top_level = len(SPARKLINE_BARS) - 1
    return "".join(SPARKLINE_BARS[round(top_level * (value - minimum) / value_range)] for value in values[::stride])
