"""Parsing one module's adapter tensors, in any format, into deltas."""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from timbrel.adapters.deltas import (
    Delta,
    DenseDelta,
    DoraDelta,
    LoHaDelta,
    LoKrDelta,
    LoraDelta,
    ReplacementDelta,
    SumDelta,
)
from timbrel.adapters.formats.config import AdapterConfig
from timbrel.adapters.formats.keys import LayerTensors
from timbrel.adapters.targets import EMBEDDING_PATH, LM_HEAD_PATH, TargetModules
from timbrel.errors import Refused
from timbrel.library.adapter_files import CONFIG_FILE_NAME

# Each naming convention of LoRA factors, with the scale to assume if the config is missing. kohya has no config.
DEFAULT_SCALE_BY_CONVENTION = {"peft": 1.0, "kohya": None, "mlx": 20.0, "embedding": 1.0}
MAGNITUDE_ROLES = ("peft_magnitude", "mlx_magnitude", "dora_scale")
TRAINING_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class ShapeMismatchError(Exception):
    """The adapter's layer is valid, but does not match the model's tensor."""


class AdapterLayerParser:
    """Parses the tensors of one module. `name` is the module's path as the adapter's config refers to it.

    Any method raises `Refused` if the tensors are inconsistent.
    """

    def __init__(self, name: str, tensors: LayerTensors, config: AdapterConfig, targets: TargetModules) -> None:
        self.assumed_scale: float | None = None  # set if a default scale was used, because the config is missing
        self._name = name
        self._config = config
        self._targets = targets
        for role, tensor in tensors.items():
            if tensor.layout != torch.strided or not (tensor.is_floating_point() or role == "alpha"):
                raise self._create_error("is not stored as floating-point numbers")
        self._tensors = {role: tensor.to(targets.device, torch.float32, copy=True) for role, tensor in tensors.items()}
        if not all(tensor.numel() and tensor.isfinite().all() for tensor in self._tensors.values()):
            raise self._create_error("is empty, or contains NaN or infinite values")

    def find_mismatch(self, path: str) -> str | None:
        """Return why the tensors cannot apply to the model's module at `path`, or None if they can."""
        try:
            list(self._iter_deltas(path))
        except ShapeMismatchError as error:
            return f"{self._name} {error}"
        return None

    def parse_deltas(self, path: str) -> dict[str, Delta]:
        """Return the deltas for the module at `path` and its other tensors. `find_mismatch` must have passed."""
        terms_by_path: dict[str, list[Delta]] = {}
        for tensor_path, delta in self._iter_deltas(path):
            if not self._is_unchanged_copy(delta, tensor_path):
                terms_by_path.setdefault(tensor_path, []).append(delta)
        weight_terms = terms_by_path.get(path)
        if weight_terms and isinstance(weight_terms[-1], LoraDelta) and path not in self._targets.embedding_paths:
            weight_terms[-1] = self._subtract_initial_weights(weight_terms[-1], path)
        deltas = {tensor_path: reduce(SumDelta, terms) for tensor_path, terms in terms_by_path.items()}

        magnitude = self._parse_magnitude(path) if path in deltas else None
        if magnitude is not None:
            deltas[path] = self._apply_dora(deltas[path], magnitude, path)
        elif self._config.use_dora and self._has_any_role("peft_b", "embedding_b"):
            raise self._create_error("has no magnitude vector, although its config sets use_dora")
        if path == EMBEDDING_PATH and path in deltas and self._has_any_role("trainable_tokens", "mlx_b"):
            deltas[LM_HEAD_PATH] = deltas[path]  # these formats also apply to a tied head
        return deltas

    def _iter_deltas(self, path: str) -> Iterator[tuple[str, Delta]]:
        """Yield `(tensor path, delta)` pairs. Raises `ShapeMismatchError` if one does not match the model."""
        bias_path = f"{path}.bias"
        for role, tensor_path in (("weight", path), ("bias", bias_path), ("gamma", f"{path}.gamma")):
            if role in self._tensors:
                yield tensor_path, ReplacementDelta(self._get_matrix(role, tensor_path))
        for role, tensor_path in (("diff", path), ("diff_b", bias_path)):
            if role in self._tensors:
                yield tensor_path, DenseDelta(self._get_matrix(role, tensor_path))
        if "trainable_tokens" in self._tensors:
            yield path, self._parse_trainable_tokens(path)
        if delta := self._parse_lora(path) or self._parse_loha() or self._parse_lokr():
            self._validate_shape(delta.shape, path)
            self._parse_magnitude(path)  # to validate it
            yield path, delta
            if "lora_bias" in self._tensors and isinstance(delta, LoraDelta):
                yield bias_path, DenseDelta(delta.scale * self._get_matrix("lora_bias", bias_path))
        elif self._has_any_role(*MAGNITUDE_ROLES, "lora_bias") or self._tensors.keys() == {"alpha"}:
            raise self._create_error("is missing its matrices")

    def _parse_lora(self, path: str) -> LoraDelta | None:
        conventions = [name for name in DEFAULT_SCALE_BY_CONVENTION if self._has_any_role(f"{name}_a", f"{name}_b")]
        if not conventions:
            return None
        if len(conventions) > 1:
            raise self._create_error("has matrices in two formats")
        [convention] = conventions
        is_mlx = convention == "mlx"
        lora_a, lora_b = self._get_factors(f"{convention}_a", f"{convention}_b", transposed=is_mlx)
        scale = self._resolve_scale(len(lora_a), DEFAULT_SCALE_BY_CONVENTION[convention])
        if convention == "embedding" or (is_mlx and path in self._targets.embedding_paths):
            # An embedding's input selects a row of its weight, so the product is transposed.
            lora_a, lora_b = lora_b.T, lora_a.T
        return LoraDelta(lora_a.contiguous(), lora_b.contiguous(), scale)

    def _parse_loha(self) -> LoHaDelta | None:
        if not any(role.startswith("hada") for role in self._tensors):
            return None
        first_a, first_b = self._get_factors("hada_w1_b", "hada_w1_a")
        second_a, second_b = self._get_factors("hada_w2_b", "hada_w2_a")
        second = LoraDelta(second_a, second_b, scale=1.0)
        if (len(first_b), first_a.shape[1]) != second.shape:
            raise self._create_error("has two LoHa products of different shapes")
        first = LoraDelta(first_a, first_b, self._resolve_lycoris_scale(len(first_a)))
        return LoHaDelta(first, second)

    def _parse_lokr(self) -> LoKrDelta | None:
        if not any(role.startswith("lokr") for role in self._tensors):
            return None
        matrices = []
        rank = None
        for role in ("lokr_w1", "lokr_w2"):
            matrix = self._tensors.get(role)
            if matrix is None or matrix.ndim < 2:
                lora_a, lora_b = self._get_factors(f"{role}_b", f"{role}_a")
                matrix = lora_b @ lora_a
                rank = len(lora_a)
            matrices.append(matrix.flatten(1).contiguous())
        outer, inner = matrices
        return LoKrDelta(outer * self._resolve_lycoris_scale(rank), inner)

    def _parse_magnitude(self, path: str) -> Tensor | None:
        """Return the DoRA magnitude as [rows, 1] or [1, columns], or None if the layer has none."""
        role = next((role for role in MAGNITUDE_ROLES if role in self._tensors), None)
        if role is None:
            return None
        magnitude = self._tensors[role]
        row_count, column_count = self._targets.active_weights[path].shape
        if role == "peft_magnitude":
            is_per_column = path in self._targets.embedding_paths
        else:
            is_per_column = magnitude.ndim == 2 and len(magnitude) == 1 and row_count > 1
        if magnitude.numel() != (column_count if is_per_column else row_count):
            raise self._create_error(
                f"has {magnitude.numel()} magnitudes for a matrix of [{row_count}, {column_count}]"
            )
        return magnitude.reshape((1, -1) if is_per_column else (-1, 1))

    def _parse_trainable_tokens(self, path: str) -> ReplacementDelta:
        embeddings = self._tensors["trainable_tokens"]
        indices = self._config.get_token_indices(self._name)
        if not (isinstance(indices, list) and all(type(index) is int for index in indices)):
            raise Refused(f"it has trainable tokens, and needs a {CONFIG_FILE_NAME} that lists their indices.")
        if embeddings.ndim != 2 or not len(embeddings) == len(indices) == len(set(indices)) or min(indices) < 0:
            raise self._create_error("does not have one row for each of its trainable tokens")
        vocab_size = len(self._targets.active_weights.get(path, ()))
        required_vocab_size = max(max(indices) + 1, vocab_size)
        self._validate_shape((required_vocab_size, embeddings.shape[1]), path)
        return ReplacementDelta(embeddings, torch.tensor(indices, device=embeddings.device))

    def _apply_dora(self, direction: Delta, magnitude: Tensor, path: str) -> DoraDelta:
        base_weight = self._targets.read_base_weight(path)
        norm_dim = 1 if magnitude.shape[1] == 1 else 0
        weight_norm = (base_weight + direction.get_delta_weight(base_weight)).norm(dim=norm_dim, keepdim=True)
        return DoraDelta(direction, magnitude / weight_norm.clamp(min=1e-30))

    def _subtract_initial_weights(self, delta: LoraDelta, path: str) -> LoraDelta:
        """Express `delta` relative to the original base weight, which doubles its rank.

        PiSSA and OLoRA subtract a low-rank projection from the base weight before training. Any other `delta` is
        returned unchanged.
        """
        if self._config.init_method not in ("pissa", "olora"):
            return delta
        weight = self._targets.read_base_weight(path).cpu().double()
        if self._config.init_method == "olora":
            basis = torch.linalg.qr(weight[:, : delta.rank]).Q
            initial_a = basis.T @ weight
            negated_initial_b = -delta.scale * basis
        elif len(weight) > weight.shape[1]:  # PiSSA's top singular vectors, from the smaller Gram matrix
            basis = torch.linalg.eigh(weight.T @ weight).eigenvectors[:, -delta.rank :]
            initial_a = basis.T
            negated_initial_b = -weight @ basis
        else:
            basis = torch.linalg.eigh(weight @ weight.T).eigenvectors[:, -delta.rank :]
            initial_a = basis.T @ weight
            negated_initial_b = -basis
        lora_a = torch.cat([delta.lora_a, initial_a.to(delta.lora_a)])
        lora_b = torch.cat([delta.scale * delta.lora_b, negated_initial_b.to(delta.lora_b)], dim=1)
        return LoraDelta(lora_a, lora_b, scale=1.0)

    def _resolve_lycoris_scale(self, rank: int | None) -> float:
        """Return the scale of a LoHa or LoKr. Only PEFT has dots in module names, and keeps alpha in a config."""
        is_peft = "." in self._name
        return self._resolve_scale(rank, default_scale=1.0 if is_peft else None)

    def _resolve_scale(self, rank: int | None, default_scale: float | None) -> float:
        """Return the scale from the layer's alpha tensor, else from the config, else `default_scale`.

        A `default_scale` of None means that the format has no config, and that a missing alpha is a scale of 1.
        """
        alpha = self._tensors.get("alpha")
        if alpha is not None:
            if alpha.numel() != 1:
                raise self._create_error("has an alpha that is not a scalar")
            if rank and not alpha.item():
                raise Refused(f"{self._name} has an alpha of 0, which means a scale of 1 to kohya and 0 to ComfyUI.")
            return alpha.item() / rank if rank else 1.0
        if default_scale is None:
            return 1.0
        scale = self._config.get_scale(self._name, rank)
        if scale is None:
            self.assumed_scale = default_scale
            return default_scale
        return scale

    def _get_factors(self, a_role: str, b_role: str, transposed: bool = False) -> tuple[Tensor, Tensor]:
        """Return factors of [rank, in_features] and [out_features, rank]. Convolution kernels are flattened."""
        lora_a = self._tensors.get(a_role)
        lora_b = self._tensors.get(b_role)
        if lora_a is None or lora_b is None:
            raise self._create_error("has only one of a pair of matrices")
        if min(lora_a.ndim, lora_b.ndim) >= 2:
            lora_a = lora_a.flatten(1).T if transposed else lora_a.flatten(1)
            lora_b = lora_b.flatten(1).T if transposed else lora_b.flatten(1)
            if lora_b.shape[1] == len(lora_a):
                return lora_a, lora_b
        raise self._create_error(
            f"has matrices of {list(lora_b.shape)} and {list(lora_a.shape)}, which cannot be multiplied"
        )

    def _get_matrix(self, role: str, path: str) -> Tensor:
        """Return the tensor with `role` as a matrix, validated against the model's tensor at `path`."""
        tensor = self._tensors[role]
        matrix = tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
        self._validate_shape((len(matrix), matrix.shape[1]), path)
        return matrix

    def _validate_shape(self, shape: tuple[int, int], path: str) -> None:
        weight = self._targets.active_weights.get(path)
        if weight is None:
            if path.endswith(".bias") and self._has_any_role("lora_bias", "diff_b"):
                raise Refused(f"it adds a bias to {self._name}, which has none. Timbrel does not support that.")
            raise ShapeMismatchError(f"has a {path.rpartition('.')[2]} that this model lacks")
        if shape != weight.shape:
            raise ShapeMismatchError(f"is for a matrix of {list(shape)}, not {list(weight.shape)}")

    def _is_unchanged_copy(self, delta: Delta, path: str) -> bool:
        """Return whether `delta` repeats the base weight. PEFT saves some frozen tensors, in its training dtype."""
        if not isinstance(delta, ReplacementDelta) or delta.row_indices is not None:
            return False
        base_weight = self._targets.read_base_weight(path)
        return any(torch.equal(delta.weight, base_weight.to(dtype).float()) for dtype in TRAINING_DTYPES)

    def _has_any_role(self, *roles: str) -> bool:
        return any(role in self._tensors for role in roles)

    def _create_error(self, reason: str) -> Refused:
        return Refused(f"it is damaged: {self._name} {reason}.")
