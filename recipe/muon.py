"""The Muon optimizer (Jordan et al., 2024), which updates a matrix by its orthogonalized momentum."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
WEIGHT_DECAY = 0.05
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that one learning rate suits both methods


class Muon(torch.optim.AdamW):
    """Applies Muon to `matrices`, a subset of `parameters`, and Adam to the other parameters.

    `torch.optim.Muon` rejects convolution weights, launches kernels for each matrix separately, and computes in
    bfloat16, which is slow on most CPUs.
    """

    def __init__(self, parameters: list[Tensor], matrices: list[Tensor]) -> None:
        super().__init__(parameters, lr=0, betas=(MOMENTUM, 0.99), weight_decay=0, fused=not parameters[0].is_mps)
        self._matrices_by_shape = defaultdict[torch.Size, list[Tensor]](list)
        for matrix in matrices:
            self._matrices_by_shape[matrix.shape].append(matrix)
            self.state[matrix]["momentum"] = torch.zeros_like(matrix)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        learning_rate = self.param_groups[0]["lr"]
        for shape, matrices in self._matrices_by_shape.items():
            gradients = [matrix.grad for matrix in matrices if matrix.grad is not None]
            momenta = [self.state[matrix]["momentum"] for matrix in matrices]
            for matrix in matrices:
                matrix.grad = None  # Adam skips parameters that have no gradient
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov momentum
            updates = orthogonalize_matrices(torch.stack(gradients).flatten(2))
            torch._foreach_mul_(matrices, 1 - learning_rate * WEIGHT_DECAY)
            step_size = learning_rate * ADAM_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
            torch._foreach_sub_(matrices, updates.reshape(-1, *shape).contiguous().unbind(), alpha=step_size)
        return super().step(closure)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` [batch, rows, columns] close to 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x
