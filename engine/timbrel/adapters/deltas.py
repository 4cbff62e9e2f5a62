"""Weight deltas: what an adapter adds to one tensor at strength 1.

All weights are float32, and the target tensor is viewed as a matrix of [out_features, in_features].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

BFLOAT16_EPS = 2**-7


@dataclass(frozen=True, eq=False)
class Delta:
    """The change to one tensor. Each subclass is one parametrization of it."""

    # Enters adapter digests, which the history stores. It must never change, nor may the order of `_get_operands`.
    digest_tag: ClassVar[str]
    format_name: ClassVar[str] = "whole tensors"  # shown in an adapter's summary

    @property
    def tensors(self) -> list[Tensor]:
        return [item for item in self.iter_digest_items() if isinstance(item, Tensor)]

    @property
    def has_effect(self) -> bool:
        """False if the delta is known to be zero, as in an adapter that was saved untrained."""
        return all(tensor.any() for tensor in self.tensors)

    def get_delta_weight(self, base_weight: Tensor) -> Tensor:
        """Return the dense matrix to add to `base_weight`, which is the base model's tensor in float32."""
        raise NotImplementedError

    def iter_digest_items(self) -> Iterator[Tensor | str]:
        """Yield the tags, tensors and scalars that identify the delta, in the order in which they are hashed."""
        yield self.digest_tag
        for operand in self._get_operands():
            if isinstance(operand, Delta):
                yield from operand.iter_digest_items()
            else:
                yield operand if isinstance(operand, Tensor) else repr(operand)

    def _get_operands(self) -> tuple["Delta | Tensor | float | None", ...]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class LoraDelta(Delta):
    """The low-rank product `scale * lora_b @ lora_a`."""

    digest_tag = "LowRank"
    format_name = "LoRA"

    lora_a: Tensor  # [rank, in_features]
    lora_b: Tensor  # [out_features, rank]
    scale: float

    @property
    def rank(self) -> int:
        return len(self.lora_a)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lora_b), self.lora_a.shape[1]

    @property
    def has_effect(self) -> bool:
        return bool(self.scale) and super().has_effect

    def get_delta_weight(self, base_weight: Tensor) -> Tensor:
        return (self.scale * self.lora_b) @ self.lora_a

    def _get_operands(self) -> tuple[Tensor, Tensor, float]:
        return self.lora_a, self.lora_b, self.scale


@dataclass(frozen=True, eq=False)
class LoHaDelta(Delta):
    """The Hadamard product of two low-rank products."""

    digest_tag = "Hadamard"
    format_name = "LoHa"

    first: LoraDelta
    second: LoraDelta

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    @property
    def has_effect(self) -> bool:
        return self.first.has_effect and self.second.has_effect

    def get_delta_weight(self, base_weight: Tensor) -> Tensor:
        return self.first.get_delta_weight(base_weight) * self.second.get_delta_weight(base_weight)

    def _get_operands(self) -> tuple[Delta, Delta]:
        return self.first, self.second


@dataclass(frozen=True, eq=False)
class LoKrDelta(Delta):
    """The Kronecker product of two matrices. `outer` includes the adapter's scale."""

    digest_tag = "Kronecker"
    format_name = "LoKr"

    outer: Tensor
    inner: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outer) * len(self.inner), self.outer.shape[1] * self.inner.shape[1]

    def get_delta_weight(self, base_weight: Tensor) -> Tensor:
        return torch.kron(self.outer, self.inner)

    def _get_operands(self) -> tuple[Tensor, Tensor]:
        return self.outer, self.inner


@dataclass(frozen=True, eq=False)
class DenseDelta(Delta):
    """A full-rank additive delta."""

    digest_tag = "Difference"

    delta_weight: Tensor

    def get_delta_weight(self, base_weight: Tensor) -> Tensor:
        return self.delta_weight

    def _get_operands(self) -> tuple[Tensor]:
        return (self.delta_weight,)


@dataclass(frozen=True, eq=False)
class ReplacementDelta(Delta):
    """New values for the entire tensor (PEFT's `modules_to_save`), or for the rows at `row_indices`."""

    digest_tag = "Replacement"

    weight: Tensor
    row_indices: Tensor | None = None

    @property
    def has_effect(self) -> bool:
        return True

    def get_delta_weight(self, base_weight: Tensor) -> Tensor:
        if self.row_indices is None:
            return self.weight - base_weight
        row_deltas = self.weight - base_weight[self.row_indices]
        return torch.zeros_like(base_weight).index_copy_(0, self.row_indices, row_deltas)

    def _get_operands(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.row_indices


@dataclass(frozen=True, eq=False)
class SumDelta(Delta):
    """The sum of two deltas on the same tensor."""

    digest_tag = "Sum"

    first: Delta
    second: Delta

    @property
    def has_effect(self) -> bool:
        return self.first.has_effect or self.second.has_effect

    def get_delta_weight(self, base_weight: Tensor) -> Tensor:
        return self.first.get_delta_weight(base_weight) + self.second.get_delta_weight(base_weight)

    def _get_operands(self) -> tuple[Delta, Delta]:
        return self.first, self.second


@dataclass(frozen=True, eq=False)
class DoraDelta(Delta):
    """A DoRA update. The rescaling is part of the delta, so that strength 0 gives the base model."""

    digest_tag = "Rescaled"
    format_name = "DoRA"

    direction: Delta
    norm_scale: Tensor  # per row or per column: the trained magnitude divided by the norm of base + direction

    @property
    def has_effect(self) -> bool:
        return self.direction.has_effect or bool((self.norm_scale - 1).abs().max() > BFLOAT16_EPS)

    def get_delta_weight(self, base_weight: Tensor) -> Tensor:
        return self.norm_scale * (base_weight + self.direction.get_delta_weight(base_weight)) - base_weight

    def _get_operands(self) -> tuple[Delta, Tensor]:
        return self.direction, self.norm_scale


def concatenate_lora(terms: Sequence[tuple[float, LoraDelta]]) -> tuple[Tensor, Tensor]:
    """Return the `(lora_a, lora_b)` whose product is the sum of the `(strength, delta)` terms."""
    lora_a = torch.cat([delta.lora_a for _, delta in terms])
    lora_b = torch.cat([delta.lora_b * (strength * delta.scale) for strength, delta in terms], dim=1)
    return lora_a, lora_b
