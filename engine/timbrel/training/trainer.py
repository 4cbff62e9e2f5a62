"""Divides a time budget between the trainers of several components, and checkpoints their state."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from timbrel.errors import Refused
from timbrel.loader.checkpoint import Checkpoint
from timbrel.training.component_trainer import WARMUP_STEPS, ComponentTrainer
from timbrel.training.news import Checked
from timbrel.utils.files import write_atomically
from timbrel.utils.validation import parse_record

FORMAT_VERSION = "1"
EXAMPLES_PER_VALIDATION_EXAMPLE = 10
MAX_VALIDATION_EXAMPLES = 24
MIN_STEPS_BETWEEN_EVALUATIONS = 20
MAX_EVALUATION_COUNT = 40
STEP_TIME_DECAY = 0.9
# A component has learned once it has trained past its warm-up, and its validation loss has fallen by this fraction.
MIN_STEPS = 2 * WARMUP_STEPS
MIN_LOSS_REDUCTION = 0.01


# The schema of a checkpoint's "facts" metadata. It is stored as nested JSON arrays, so field order is the format.
class _StoredCounters(NamedTuple):
    steps: int
    seconds: float
    best_loss: float
    evaluations_since_best: int


class _StoredEvaluation(NamedTuple):
    component_name: str
    seconds: float
    steps: int
    training_loss: float | None
    validation_loss: float


class _StoredProgress(NamedTuple):
    elapsed_seconds: float
    counters: list[_StoredCounters]
    evaluations: list[_StoredEvaluation]


@dataclass
class _EvaluationState:
    """What one component has done since its last evaluation."""

    training_losses: list[float] = field(default_factory=list)
    evaluated_at_seconds: float = 0.0  # of the component's own training time
    cost_seconds: float = 0.0


def has_learned(evaluations: Sequence[Checked]) -> bool:
    """Return whether some component's validation loss fell by `MIN_LOSS_REDUCTION` after at least `MIN_STEPS` steps."""
    base_losses: dict[str, float] = {}
    for evaluation in evaluations:
        base_loss = base_losses.setdefault(evaluation.part, evaluation.held_out_loss)
        if evaluation.steps >= MIN_STEPS and evaluation.held_out_loss <= (1 - MIN_LOSS_REDUCTION) * base_loss:
            return True
    return False


def split_train_validation[Item](items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return the training items, and about a tenth of `items`, evenly spaced, for validation."""
    validation_count = min(max(1, len(items) // EXAMPLES_PER_VALIDATION_EXAMPLE), MAX_VALIDATION_EXAMPLES)
    validation_indices = [(2 * index + 1) * len(items) // (2 * validation_count) for index in range(validation_count)]
    train_items = [item for index, item in enumerate(items) if index not in validation_indices]
    return train_items, [items[index] for index in validation_indices]


class Trainer[Component: ComponentTrainer]:
    """Interleaves the steps and evaluations of several components, in proportion to their time fractions."""

    def __init__(self, component_trainers: Sequence[Component], budget_seconds: float) -> None:
        self.evaluations: list[Checked] = []
        self.max_step_seconds = 0.0  # a decaying maximum
        self._component_trainers = component_trainers
        self._budget_seconds = budget_seconds
        self._evaluation_states = {trainer: _EvaluationState() for trainer in component_trainers}

    @property
    def should_stop(self) -> bool:
        return all(trainer.should_stop for trainer in self._component_trainers)

    @property
    def seconds_to_finish(self) -> float:
        """The time needed for one more step and for the final evaluations."""
        return self.max_step_seconds + sum(state.cost_seconds for state in self._evaluation_states.values())

    @property
    def step_count(self) -> int:
        return sum(trainer.steps for trainer in self._component_trainers)

    def step(self, elapsed_seconds: float, progress: float) -> None:
        """Run one step or evaluation of the component that has used the least of its time. `progress` is in [0, 1]."""
        active_trainers = [trainer for trainer in self._component_trainers if not trainer.should_stop]
        trainer = min(active_trainers, key=lambda trainer: trainer.seconds / trainer.optimizer_config.time_fraction)
        start_time = time.perf_counter()
        if self._is_evaluation_due(trainer):
            self._evaluate_component(trainer, elapsed_seconds)
        else:
            self._evaluation_states[trainer].training_losses.append(trainer.step(progress))
            self.max_step_seconds = max(STEP_TIME_DECAY * self.max_step_seconds, time.perf_counter() - start_time)
        trainer.seconds += time.perf_counter() - start_time

    def run_final_validation(self, elapsed_seconds: float) -> None:
        """Evaluate each component that has taken steps since its last evaluation, including before a resume."""
        evaluated_steps = {evaluation.part: evaluation.steps for evaluation in self.evaluations}
        for trainer in self._component_trainers:
            if trainer.steps > evaluated_steps.get(trainer.component_name, 0):
                self._evaluate_component(trainer, elapsed_seconds)

    def save_checkpoint(self, path: Path, identity: str, elapsed_seconds: float) -> None:
        """Write the state atomically. `identity` names the model and the dataset that it belongs to."""
        counters = [
            _StoredCounters(trainer.steps, trainer.seconds, trainer.best_loss, trainer.evaluations_since_best)
            for trainer in self._component_trainers
        ]
        evaluations = [
            _StoredEvaluation(event.part, event.seconds, event.steps, event.training_loss, event.held_out_loss)
            for event in self.evaluations
        ]
        progress = _StoredProgress(elapsed_seconds, counters, evaluations)
        metadata = {"format": FORMAT_VERSION, "identity": identity, "facts": json.dumps(progress)}
        tensors = {name: tensor.cpu() for name, tensor in self._get_state_dict().items()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(tensors, metadata))

    @torch.no_grad()
    def load_checkpoint(self, path: Path, identity: str) -> float:
        """Restore the state and return its elapsed seconds. Returns 0 if `path` has no matching checkpoint."""
        state_dict = self._get_state_dict()
        try:
            checkpoint = Checkpoint(path)
        except Refused:
            return 0.0
        metadata = checkpoint.metadata
        has_same_shapes = checkpoint.shapes == {name: tensor.shape for name, tensor in state_dict.items()}
        if not has_same_shapes or metadata.get("format") != FORMAT_VERSION or metadata.get("identity") != identity:
            return 0.0

        progress = parse_record(_StoredProgress, json.loads(metadata["facts"]), path)
        for name, tensor in checkpoint.iter_tensors(list(state_dict)):
            state_dict[name].copy_(tensor)
        self.evaluations = [Checked(*evaluation) for evaluation in progress.evaluations]
        for trainer, counters in zip(self._component_trainers, progress.counters, strict=True):
            trainer.steps = counters.steps
            trainer.seconds = counters.seconds
            trainer.best_loss = counters.best_loss
            trainer.evaluations_since_best = counters.evaluations_since_best
            self._evaluation_states[trainer].evaluated_at_seconds = counters.seconds
        return progress.elapsed_seconds

    def _get_state_dict(self) -> dict[str, Tensor]:
        return {name: tensor for trainer in self._component_trainers for name, tensor in trainer.state_dict().items()}

    def _is_evaluation_due(self, trainer: Component) -> bool:
        if trainer.best_loss == math.inf:  # the base model is evaluated first
            return True
        state = self._evaluation_states[trainer]
        interval_seconds = trainer.optimizer_config.time_fraction * self._budget_seconds / MAX_EVALUATION_COUNT
        is_interval_over = trainer.seconds - state.evaluated_at_seconds > interval_seconds
        return is_interval_over and len(state.training_losses) >= MIN_STEPS_BETWEEN_EVALUATIONS

    def _evaluate_component(self, trainer: Component, elapsed_seconds: float) -> None:
        start_time = time.perf_counter()
        losses = self._evaluation_states[trainer].training_losses
        training_loss = fmean(losses) if losses else None
        validation_loss = trainer.run_validation()
        self.evaluations.append(
            Checked(trainer.component_name, elapsed_seconds, trainer.steps, training_loss, validation_loss)
        )
        cost_seconds = time.perf_counter() - start_time
        self._evaluation_states[trainer] = _EvaluationState([], trainer.seconds, cost_seconds)
