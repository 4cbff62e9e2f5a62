"""The LoRA training objectives of the AR model and the flow model."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from timbrel.layers.qwen2 import Qwen2
from timbrel.models.inputs import LoraTrainingConfig, TrainingExample
from timbrel.models.vevo2.batch_samplers import ArBatchSampler, FlowBatchSampler
from timbrel.models.vevo2.config import Vevo2Config
from timbrel.models.vevo2.flow import FlowMatchingModel
from timbrel.models.vevo2.losses import compute_ar_loss, compute_flow_loss, compute_kl_divergence
from timbrel.models.vevo2.tokenizer import Vevo2Tokenizer

LORA_CONFIGS = {
    "AR": LoraTrainingConfig(
        target_pattern=r"_proj$",
        rank=8,
        base_learning_rate=0.15,
        max_grad_norm=1.0,
        time_fraction=0.2,
        validation_batch_count=4,
        patience=4,
        divergence_weight=1,  # keeps the AR model from learning the tokenizer's errors
    ),
    "flow": LoraTrainingConfig(
        target_pattern=r"_proj$|(?:mel|mel_out|cond)_mlp",
        rank=32,
        base_learning_rate=0.5,
        max_grad_norm=0.2,
        time_fraction=0.8,
        validation_batch_count=4,
        patience=12,
    ),
}


class ArObjective:
    """Implements `TrainingObjective` with next-token cross-entropy."""

    def __init__(self, ar: Qwen2, config: Vevo2Config, vocabulary: Vevo2Tokenizer, dtype: torch.dtype) -> None:
        self.module = ar if ar.lm_head_weight.dtype == dtype else copy.deepcopy(ar).to(dtype)
        self.hidden_size = config.ar.hidden_size
        self._config = config
        self._vocabulary = vocabulary
        self._allowed_token_ids = torch.tensor(vocabulary.allowed_token_ids, device=ar.lm_head_weight.device)

    def create_sampler(self, examples: Sequence[TrainingExample]) -> ArBatchSampler:
        return ArBatchSampler(self._config, self._vocabulary, examples)

    def compute_loss(self, module: Any, batch: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        return compute_ar_loss(module, *batch)

    def compute_divergence(self, predictions: Tensor, base_predictions: Tensor) -> Tensor:
        """Return the KL divergence over the tokens that may be sampled."""
        logits = predictions.index_select(1, self._allowed_token_ids)
        base_logits = base_predictions.index_select(1, self._allowed_token_ids)
        return compute_kl_divergence(logits, base_logits)


class FlowObjective:
    """Implements `TrainingObjective` with the flow-matching loss."""

    def __init__(self, flow: FlowMatchingModel, config: Vevo2Config) -> None:
        self.module = flow
        self.hidden_size = config.flow.hidden_size
        self._config = config

    def create_sampler(self, examples: Sequence[TrainingExample]) -> FlowBatchSampler:
        return FlowBatchSampler(self._config, examples)

    def compute_loss(self, module: Any, batch: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        return compute_flow_loss(module, *batch)

    def compute_divergence(self, predictions: Tensor, base_predictions: Tensor) -> Tensor:
        """Return the mean absolute difference of the velocities."""
        return F.l1_loss(predictions, base_predictions)
