"""Trains LoRA factors on each trainable component of a model."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from timbrel.adapters.deltas import LoraDelta
from timbrel.layers.basic import Network
from timbrel.models.inputs import LoraTrainingConfig, TrainingBatch, TrainingExample
from timbrel.models.interface import BatchSampler, SpeechModel
from timbrel.training.component_trainer import ComponentTrainer, OptimizerConfig
from timbrel.training.lora import LoraModel
from timbrel.training.trainer import Trainer, split_train_validation

FLOAT16_LOSS_SCALE = 1024.0  # keeps small gradients from underflowing


class LoraComponentTrainer(ComponentTrainer):
    """Trains the LoRA factors of one component with the objective that its model family provides."""

    def __init__(
        self,
        model: SpeechModel,
        component_name: str,
        config: LoraTrainingConfig,
        train_examples: Sequence[TrainingExample],
        validation_examples: Sequence[TrainingExample],
    ) -> None:
        self._device = model.device
        self._divergence_weight = config.divergence_weight
        self._objective = model.create_training_objective(component_name)
        self._lora = LoraModel(self._objective.module, config.target_pattern, config.rank, seed=0)
        self._train_samplers = self._create_samplers(train_examples)
        rng = np.random.default_rng(0)
        validation_samplers = islice(cycle(self._create_samplers(validation_examples)), config.validation_batch_count)
        self._validation_batches = [(strength, sampler.sample_batch(rng)) for strength, sampler in validation_samplers]

        learning_rate = config.base_learning_rate / self._objective.hidden_size
        optimizer_config = OptimizerConfig(learning_rate, config.max_grad_norm, config.time_fraction, config.patience)
        loss_scale = FLOAT16_LOSS_SCALE if model.dtype == torch.float16 else 1.0
        super().__init__(component_name, optimizer_config, self._lora.factors, loss_scale)

    def compute_losses(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        strength, sampler = self._train_samplers[self.steps % len(self._train_samplers)]
        batch = sampler.sample_batch(rng)
        if not self._divergence_weight:
            loss, _ = self._run_forward(self._lora.get_scaled_module(strength), batch)
            return loss, loss
        _, base_predictions = self._run_forward(self._objective.module, batch)
        loss, predictions = self._run_forward(self._lora.get_scaled_module(strength), batch)
        divergence = self._objective.compute_divergence(predictions, base_predictions)
        return loss, loss + self._divergence_weight * divergence

    def compute_validation_loss(self) -> float:
        losses = []
        for strength, batch in self._validation_batches:
            loss, _ = self._run_forward(self._lora.get_scaled_module(strength), batch)
            losses.append(float(loss))
        return fmean(losses)

    def get_best_deltas(self) -> dict[str, LoraDelta]:
        """Return the deltas with the lowest validation loss, or {} if the base model still has that."""
        deltas = self._lora.build_deltas(self._best_parameters)
        return {path: delta for path, delta in deltas.items() if delta.has_effect}

    def _create_samplers(self, examples: Sequence[TrainingExample]) -> list[tuple[float, BatchSampler]]:
        """Return one sampler for each adapter strength among `examples`, in ascending order."""
        samplers = []
        for strength in sorted({example.strength for example in examples}):
            group = [example for example in examples if example.strength == strength]
            samplers.append((strength, self._objective.create_sampler(group)))
        return samplers

    def _run_forward(self, module: Network, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        device_batch = tuple(None if tensor is None else tensor.to(self._device) for tensor in batch)
        return self._objective.compute_loss(module, device_batch)


class AdapterTrainer(Trainer[LoraComponentTrainer]):
    """Trains one adapter. Construction, steps and validation require the engine lock, with adapters disabled."""

    def __init__(
        self,
        model: SpeechModel,
        examples: Sequence[TrainingExample],
        budget_seconds: float,
        configs: Mapping[str, LoraTrainingConfig] | None = None,
    ) -> None:
        """`configs` selects the components to train, by name. It defaults to the model's own."""
        self.train_examples, self.validation_examples = split_train_validation(examples)
        component_trainers = [
            LoraComponentTrainer(model, component_name, config, self.train_examples, self.validation_examples)
            for component_name, config in (configs or model.lora_configs).items()
        ]
        super().__init__(component_trainers, budget_seconds)

    def get_best_deltas(self) -> dict[str, LoraDelta]:
        deltas = {}
        for trainer in self._component_trainers:
            deltas.update(trainer.get_best_deltas())
        return deltas
