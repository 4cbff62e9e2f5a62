"""A resumable training run, from recordings to an adapter on disk, within a time budget."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch

from timbrel.adapters.export import create_adapter_card, write_adapter
from timbrel.adapters.stack import AdapterStack
from timbrel.errors import Refused, Stopped, TimbrelError
from timbrel.library.datasets import InterruptedRun, TrainingWorkspace
from timbrel.models.context import InferenceContext
from timbrel.take import Take
from timbrel.tasks.dispatch import RequestState
from timbrel.training.dataset import TrainingDataset
from timbrel.training.lora_trainer import AdapterTrainer
from timbrel.training.news import (
    CONSENT_STATEMENT,
    DEFAULT_MINUTES,
    MAX_MINUTES,
    Sampled,
    Started,
    Ticked,
    Trained,
    TrainingEvent,
    TrainingRequest,
)
from timbrel.training.preprocessing import DEADLINE_REASON, compute_dataset_digest, preprocess_dataset
from timbrel.training.trainer import has_learned
from timbrel.types.request import Request
from timbrel.utils.memory import trim_heap
from timbrel.utils.progress import ProgressMonitor

LOCK_SLICE_SECONDS = 1.0  # a take waits at most this long, plus one step
CHECKPOINT_INTERVAL_SECONDS = 10
PREPROCESSING_TIME_FRACTION = 0.5
# The time reserved for starting the program and writing the result.
MAX_OVERHEAD_SECONDS = 4
MAX_OVERHEAD_FRACTION = 0.2

PREVIEW_TEXT = "This is how I sound so far, and I am still learning."
MAX_PREVIEW_COUNT = 8
PREVIEW_TIME_FRACTION = 0.04
PREVIEW_COST_STEPS = 5  # the assumed cost of a preview until one has been timed


class TrainingJob:
    """Shares the engine with takes and swaps by holding its lock for short time slices."""

    def __init__(
        self,
        context: InferenceContext,
        hold_lock: Callable[[], AbstractContextManager[object]],
        request: TrainingRequest,
        monitor: ProgressMonitor,
    ) -> None:
        self._context = context
        self._hold_lock = hold_lock
        self._request = request
        self._monitor = monitor
        self._workspace = TrainingWorkspace(request.source)
        self._adapter_name = request.name or request.output.stem
        total_seconds = 60 * request.minutes
        self._budget_seconds = total_seconds - min(MAX_OVERHEAD_SECONDS, MAX_OVERHEAD_FRACTION * total_seconds)
        self._start_time = 0.0
        self._preview_cost_seconds = 0.0
        self._last_preview_seconds = 0.0

    @property
    def _elapsed_seconds(self) -> float:
        """The time used so far, including that of the run being resumed."""
        return time.monotonic() - self._start_time

    @property
    def _remaining_seconds(self) -> float:
        reserved_seconds = self._trainer.seconds_to_finish + self._preview_cost_seconds
        return self._budget_seconds - self._elapsed_seconds - reserved_seconds

    def run(self) -> Generator[TrainingEvent | None]:
        """Train, yielding only while the lock is released. The last event is `Trained`.

        Raises `TimbrelError` if the run ends without having learned anything.
        """
        started = yield from self._prepare_run()
        yield started
        yield from self._trainer.evaluations
        try:
            yield from self._run_training_loop()
        except Stopped:
            self._save_checkpoint()
            yield self._write_result(started, is_finished=False)
        else:
            self._require_learning()
            yield self._write_result(started, is_finished=True)

    def _prepare_run(self) -> Generator[None, None, Started]:
        """Preprocess the recordings, create the trainer, and load the checkpoint of an interrupted run."""
        request = self._request
        model = self._context.model
        request.validate_arguments()
        if not self._workspace.has_consent:
            raise Refused(f"Training needs you to confirm this first: “{CONSENT_STATEMENT}”")
        model.asr.get_whisper(self._monitor)  # a download does not count toward the budget
        self._start_time = time.monotonic()

        deadline = self._start_time + PREPROCESSING_TIME_FRACTION * self._budget_seconds
        interrupted_run = self._workspace.load_interrupted_run(request.output)
        if interrupted_run and not interrupted_run.is_fully_preprocessed:
            deadline = 0  # further clips would change the dataset, and so invalidate the checkpoint
        clips = yield from preprocess_dataset(model, request.source, self._monitor, deadline)
        dataset = TrainingDataset(model, clips, self._monitor)
        yield from dataset.load_examples()
        with self._use_base_weights():
            self._trainer: AdapterTrainer = AdapterTrainer(model, dataset.examples, self._budget_seconds)
        self._voice = dataset.select_reference_clip(self._trainer.train_examples)

        self._identity = f"{self._context.targets.fingerprint} {compute_dataset_digest(clips)}"
        checkpoint_path = self._workspace.get_checkpoint_path(request.output)
        resumed_seconds = self._trainer.load_checkpoint(checkpoint_path, self._identity)
        self._start_time -= resumed_seconds
        is_fully_preprocessed = all(clip.reason != DEADLINE_REASON for clip in clips.excluded_clips)
        self._workspace.save_interrupted_run(
            InterruptedRun(request.source, request.output, self._adapter_name, request.minutes, is_fully_preprocessed)
        )
        return Started(
            clips=len(dataset.examples),
            held_out=len(self._trainer.validation_examples),
            speech_seconds=clips.duration_seconds,
            left_out=clips.excluded_clips,
            resumed=resumed_seconds > 0,
        )

    def _run_training_loop(self) -> Generator[TrainingEvent]:
        trainer = self._trainer
        reported_count = len(trainer.evaluations)
        last_checkpoint_seconds = self._elapsed_seconds
        first_step_seconds = trainer.evaluations[0].seconds if trainer.evaluations else self._elapsed_seconds
        while not trainer.should_stop:
            remaining_seconds = self._remaining_seconds
            if remaining_seconds <= 0:
                break
            yield Ticked(remaining_seconds, self._elapsed_seconds / (self._elapsed_seconds + remaining_seconds))
            self._run_time_slice(first_step_seconds)
            yield from trainer.evaluations[reported_count:]
            reported_count = len(trainer.evaluations)
            if self._elapsed_seconds - last_checkpoint_seconds > CHECKPOINT_INTERVAL_SECONDS:
                self._save_checkpoint()
                last_checkpoint_seconds = self._elapsed_seconds
            if self._is_preview_due():
                yield self._generate_preview()
        with self._use_base_weights():
            trainer.run_final_validation(self._elapsed_seconds)
        yield from trainer.evaluations[reported_count:]
        if self._preview_cost_seconds:
            yield self._generate_preview()

    def _run_time_slice(self, first_step_seconds: float) -> None:
        with self._use_base_weights():
            deadline = time.monotonic() + LOCK_SLICE_SECONDS
            while time.monotonic() < deadline and not self._trainer.should_stop:
                remaining_seconds = self._remaining_seconds
                if remaining_seconds <= 0:
                    break
                self._monitor.raise_if_cancelled()
                training_seconds = self._elapsed_seconds - first_step_seconds
                self._trainer.step(self._elapsed_seconds, training_seconds / (training_seconds + remaining_seconds))

    @contextmanager
    def _use_base_weights(self) -> Iterator[None]:
        with self._hold_lock(), self._context.disable_adapters():
            yield

    def _is_preview_due(self) -> bool:
        if not self._preview_cost_seconds:
            estimated_cost_seconds = PREVIEW_COST_STEPS * self._trainer.max_step_seconds
            return 0 < estimated_cost_seconds < self._remaining_seconds / 4
        interval_seconds = max(
            self._budget_seconds / MAX_PREVIEW_COUNT, self._preview_cost_seconds / PREVIEW_TIME_FRACTION
        )
        is_interval_over = self._elapsed_seconds - self._last_preview_seconds > interval_seconds
        return is_interval_over and self._remaining_seconds > interval_seconds / 2

    def _generate_preview(self) -> Sampled:
        context = self._context
        start_seconds = self._elapsed_seconds
        silent_monitor = replace(self._monitor, on_progress=None)
        state = RequestState(context.model, Request(PREVIEW_TEXT, self._voice, seed=1), silent_monitor)
        with self._use_base_weights():
            adapter = context.targets.create_adapter(self._adapter_name, self._trainer.get_best_deltas())
            stack = AdapterStack(((adapter, 1.0),))
            context.override_adapters(stack)
            take = Take.concatenate(list(state.generate_chunks(context, stack)))
        self._last_preview_seconds = self._elapsed_seconds
        self._preview_cost_seconds = self._last_preview_seconds - start_seconds
        return Sampled(start_seconds, take)

    def _save_checkpoint(self) -> None:
        path = self._workspace.get_checkpoint_path(self._request.output)
        self._trainer.save_checkpoint(path, self._identity, self._elapsed_seconds)
        trim_heap()

    def _require_learning(self) -> None:
        """Raise `TimbrelError` unless the run has learned. If more time could help, leave it ready to resume."""
        request = self._request
        trainer = self._trainer
        if has_learned(trainer.evaluations):
            return
        if trainer.should_stop:
            self._workspace.delete_run(request.output)
            raise TimbrelError(
                "Training did not improve on the base model, and more time would not help. Add more recordings."
            )
        self._save_checkpoint()
        used_minutes = max(request.minutes, self._elapsed_seconds / 60)
        minutes = min(max(DEFAULT_MINUTES, math.ceil(2 * used_minutes)), MAX_MINUTES)
        # The longer run also preprocesses any clips that this one had no time for, which are worth more than its steps.
        self._workspace.save_interrupted_run(
            InterruptedRun(request.source, request.output, self._adapter_name, minutes, is_fully_preprocessed=True)
        )
        raise TimbrelError(
            f"Training was too short to learn the voice: {request.minutes:g} minutes allowed {trainer.step_count} "
            f"steps. Its state is saved. Run it again with {minutes:g} minutes or more to resume."
        )

    def _write_result(self, started: Started, is_finished: bool) -> Trained:
        output_path = self._request.output
        targets = self._context.targets
        deltas = self._trainer.get_best_deltas()
        if deltas:
            self._save_checkpoint()  # so that nothing is lost if the disk is full or the output now exists
            self._request.validate_arguments()
            description = f"A voice trained on {started.speech_seconds / 60:.1f} minutes of speech."
            card = create_adapter_card(targets, self._adapter_name, description, self._voice)
            write_adapter(output_path, deltas, card, targets, torch.float16)
        if is_finished:
            self._workspace.delete_run(output_path)
        evaluations = tuple(self._trainer.evaluations)
        return Trained(output_path if deltas else None, is_finished, self._elapsed_seconds, started, evaluations)
