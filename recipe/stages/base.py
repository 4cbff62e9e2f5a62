"""The base class of the stages, which train every weight of a network on a shared train/validation split."""

import zlib
from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from recipe.data.corpus import Utterance
from recipe.muon import Muon
from timbrel.layers.basic import Embedding
from timbrel.training.component_trainer import ComponentTrainer, OptimizerConfig

FROZEN_PARAMETER_SUFFIXES = ("window", "codebook.weight")
CUDA_BATCH_MULTIPLIER = 16
MIN_MUON_DIM = 16
MAX_GRAD_NORM = 1.0
UNLIMITED_PATIENCE = 10**9  # disables early stopping
VALIDATION_MODULUS = 40  # one text in this many is held out
VALIDATION_BATCH_COUNT = 4


class Dataset(Protocol):
    """A dataset that grows while it is sampled."""

    def add_utterances(self, utterances: Sequence[Utterance], /) -> None: ...


class Stage[DatasetT: Dataset](ComponentTrainer):
    """Trains all of `network` with Muon.

    `learning_rate` is for CUDA, where batches are `CUDA_BATCH_MULTIPLIER` times as large. On other devices it is
    scaled by the square root of the batch size.
    """

    def __init__(
        self,
        component_name: str,
        network: nn.Module,
        learning_rate: float,
        train_dataset: DatasetT,
        validation_dataset: DatasetT,
        time_fraction: float = 1,
    ) -> None:
        self._network = network
        self._train_dataset = train_dataset
        self._validation_dataset = validation_dataset
        self._has_utterances = False
        parameters: list[Tensor] = [
            parameter.requires_grad_()
            for name, parameter in network.named_parameters()
            if not name.endswith(FROZEN_PARAMETER_SUFFIXES)
        ]
        self.device = parameters[0].device
        self.batch_multiplier = CUDA_BATCH_MULTIPLIER if self.device.type == "cuda" else 1
        optimizer_config = OptimizerConfig(
            learning_rate=learning_rate * (self.batch_multiplier / CUDA_BATCH_MULTIPLIER) ** 0.5,
            max_grad_norm=MAX_GRAD_NORM,
            time_fraction=time_fraction,
            patience=UNLIMITED_PATIENCE,
        )
        super().__init__(component_name, optimizer_config, parameters)

    @abstractmethod
    def compute_batch_losses(self, dataset: DatasetT, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Sample a batch from `dataset`, and return the reported loss and the loss to minimize."""

    def create_optimizer(self, parameters: list[Tensor]) -> Muon:
        """Use Muon for the weight matrices, and Adam for embeddings, vectors and narrow matrices."""
        embedding_ids: set[int] = set()
        for module in self._network.modules():
            if isinstance(module, Embedding):
                embedding_ids.update(map(id, module.parameters()))
        matrices = [
            parameter
            for parameter in parameters
            if parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_MUON_DIM and id(parameter) not in embedding_ids
        ]
        return Muon(parameters, matrices)

    def create_autocast_context(self) -> torch.autocast:
        """Return a context that computes in bfloat16 on GPUs that support it natively."""
        is_enabled = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.autocast("cuda", torch.bfloat16, enabled=is_enabled)

    @torch.no_grad()
    def remove_parametrizations(self) -> None:
        """Fold parametrizations into plain weights for export. The stage cannot be trained afterward."""
        for module in list(filter(parametrize.is_parametrized, self._network.modules())):
            parametrize.remove_parametrizations(module, "weight")

    def add_utterances(self, utterances: Sequence[Utterance]) -> None:
        """Split `utterances` between the two datasets. In the first call, a dataset that would be empty gets all."""
        train_split = [utterance for utterance in utterances if not is_validation_text(utterance.text)]
        validation_split = [utterance for utterance in utterances if is_validation_text(utterance.text)]
        for dataset, split in ((self._train_dataset, train_split), (self._validation_dataset, validation_split)):
            if split:
                dataset.add_utterances(split)
            elif utterances and not self._has_utterances:
                dataset.add_utterances(utterances)
        self._has_utterances = True

    def compute_losses(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        return self._compute_seeded_losses(self._train_dataset, rng)

    def compute_validation_loss(self) -> float:
        losses = []
        for batch_index in range(VALIDATION_BATCH_COUNT):
            rng = np.random.default_rng([0, batch_index])
            loss, _ = self._compute_seeded_losses(self._validation_dataset, rng)
            losses.append(float(loss))
        return fmean(losses)

    def _compute_seeded_losses(self, dataset: DatasetT, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        torch.manual_seed(rng.integers(2**32))
        with parametrize.cached():
            return self.compute_batch_losses(dataset, rng)


def is_validation_text(text: str) -> bool:
    """Assign `text` to a split by its hash, so that every stage and run agrees.

    The hash is Adler-32 because the texts are ordered by CRC-32.
    """
    return zlib.adler32(text.encode()) % VALIDATION_MODULUS == 0
