"""A parametrization that shares embedding parameters between content codes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from recipe.codes import NUM_PHONE_IDS, NUM_PITCH_CLASSES, PHONES, compute_pitch_basis
from timbrel.layers.basic import Embedding

PITCH_HARMONIC_COUNT = NUM_PITCH_CLASSES // 2


class FactorizedEmbedding(nn.Module):
    """Adds phone, phone ID and pitch embeddings to each content code's row, so that rare codes are trained too.

    Checkpoints store parameters by index, so the order in which they are created must not change.
    """

    def __init__(self, weight: Tensor, first_code_row: int) -> None:
        super().__init__()
        embedding_dim = weight.shape[1]
        self.phone_embeddings = nn.Parameter(weight.new_zeros(len(PHONES), embedding_dim))
        self.phone_id_embeddings = nn.Parameter(weight.new_zeros(NUM_PHONE_IDS, embedding_dim))
        self.pitch_coefficients = nn.Parameter(weight.new_zeros(NUM_PITCH_CLASSES, embedding_dim))
        harmonics = torch.arange(1, PITCH_HARMONIC_COUNT + 1).repeat(2)
        self._pitch_basis = (compute_pitch_basis(PITCH_HARMONIC_COUNT) / harmonics).to(weight)
        self._first_code_row = first_code_row

    def forward(self, weight: Tensor) -> Tensor:
        phone_id_rows = self.phone_embeddings.repeat_interleave(2, dim=0) + self.phone_id_embeddings
        code_rows = (phone_id_rows[:, None] + self._pitch_basis @ self.pitch_coefficients).flatten(0, 1)
        trailing_row_count = len(weight) - self._first_code_row - len(code_rows)
        return weight + F.pad(code_rows, (0, 0, self._first_code_row, trailing_row_count))


def factorize_embedding(embedding: Embedding, first_code_row: int) -> None:
    """Parametrize `embedding`, whose content codes start at `first_code_row`, with a `FactorizedEmbedding`."""
    parametrize.register_parametrization(embedding, "weight", FactorizedEmbedding(embedding.weight, first_code_row))
