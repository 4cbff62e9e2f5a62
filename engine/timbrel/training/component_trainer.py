"""Optimizer steps, validation and early stopping for the parameters of one component."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from timbrel.layers.torch_private import foreach_copy_

WARMUP_STEPS = 10
MIN_LEARNING_RATE_FACTOR = 0.02
# Without cuDNN, which builds a new plan for each shape, and so for each batch.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimization settings of one component."""

    learning_rate: float
    max_grad_norm: float
    time_fraction: float  # of the whole run's time budget
    patience: int  # evaluations without improvement before early stopping


class ComponentTrainer(ABC):
    """Trains `parameters`, and keeps a copy of the values with the lowest validation loss."""

    def __init__(
        self, component_name: str, optimizer_config: OptimizerConfig, parameters: list[Tensor], loss_scale: float = 1.0
    ) -> None:
        self.component_name = component_name
        self.optimizer_config = optimizer_config
        self.steps = 0
        self.seconds = 0.0
        self.best_loss = math.inf
        self.evaluations_since_best = 0
        self._parameters = parameters
        self._best_parameters = [torch.zeros_like(parameter) for parameter in parameters]
        self._loss_scale = loss_scale
        self._optimizer = self.create_optimizer(parameters)
        # A step at learning rate 0 allocates the optimizer state, which a checkpoint is copied into.
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        self._optimizer.step()

    @property
    def should_stop(self) -> bool:
        return self.evaluations_since_best >= self.optimizer_config.patience

    def create_optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        """Return an optimizer with learning rate 0. `step` sets the rate."""
        return torch.optim.AdamW(parameters, lr=0, betas=(0.9, 0.99), fused=not parameters[0].is_mps)

    @abstractmethod
    def compute_losses(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Sample a batch, and return the loss to report and the objective to minimize."""

    @abstractmethod
    def compute_validation_loss(self) -> float: ...

    def step(self, progress: float) -> float:
        """Take one optimizer step and return its loss. The learning rate decays as `progress` goes from 0 to 1."""
        config = self.optimizer_config
        self._optimizer.zero_grad()
        with torch.enable_grad(), sdpa_kernel(ATTENTION_BACKENDS):
            loss, objective = self.compute_losses(np.random.default_rng([1, self.steps]))
            (objective * self._loss_scale).backward()  # type: ignore[no-untyped-call]
        self.steps += 1
        # Adam is invariant to the loss scale, so only the clipping threshold needs to account for it.
        max_grad_norm = config.max_grad_norm * self._loss_scale
        grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters, max_grad_norm, foreach=True)
        if grad_norm.isfinite():
            warmup_factor = min(1, self.steps / WARMUP_STEPS)
            decay_factor = max(MIN_LEARNING_RATE_FACTOR, 1 - progress)
            self._optimizer.param_groups[0]["lr"] = config.learning_rate * warmup_factor * decay_factor
            self._optimizer.step()
        else:
            self._loss_scale = max(1.0, self._loss_scale / 2)
        return float(loss.detach())

    @torch.no_grad()
    def run_validation(self) -> float:
        """Return the validation loss, and keep the parameters if it is the lowest so far."""
        with sdpa_kernel(ATTENTION_BACKENDS):
            loss = self.compute_validation_loss()
        self.evaluations_since_best += 1
        if loss < self.best_loss:
            self.best_loss = loss
            self.evaluations_since_best = 0
            foreach_copy_(self._best_parameters, self._parameters)
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        """Return views of the parameters, their best values and their optimizer state. The keys are a stored format."""
        state_dict = {}
        for index, (parameter, best_parameter) in enumerate(zip(self._parameters, self._best_parameters, strict=True)):
            tensors = {"factor": parameter, "best": best_parameter} | self._optimizer.state[parameter]
            for name, tensor in tensors.items():
                state_dict[f"{self.component_name}.{index}.{name}"] = tensor.detach()
        return state_dict
