"""Numerical self-tests of the kernels, which compare a backend with the reference on seeded inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from timbrel.adapters.deltas import Delta, DenseDelta, LoraDelta
from timbrel.adapters.merge import MergeTarget
from timbrel.adapters.stack import Adapter, ScaledAdapter
from timbrel.adapters.unmerged import build_unmerged_lora
from timbrel.layers.attention import compute_rope
from timbrel.layers.basic import Linear
from timbrel.layers.quantized_linear import QuantizedLinear
from timbrel.layers.quantized_tensor import E2M1, QuantizedTensor, quantize_int16
from timbrel.layers.qwen2 import Qwen2
from timbrel.layers.transformer import SelfAttention
from timbrel.loader.quantization.rtn import quantize
from timbrel.ops.base import Kernel, Ops
from timbrel.ops.cuda.ops import MAX_GEMV_TOKENS
from timbrel.ops.decode_batch import DecodeBatch
from timbrel.ops.kv_cache import AttentionMetadata
from timbrel.ops.sampler import DecodeRequest, SamplingParams, TokenConstraints

TOLERANCE_EPSILONS = 4  # the maximum relative L2 error, in machine epsilons of the model's dtype
PREFILL_TOKEN_COUNT = 64


@dataclass(frozen=True)
class KernelWorkload:
    """The layers and sizes of a model on which the kernels are validated."""

    language_model: Qwen2
    device: torch.device
    dtype: torch.dtype
    sampled_token_count: int
    is_quantized: bool
    # Given a backend and a seeded `randn(*shape, dtype=)`, yields the outputs of the model's other block types.
    run_other_blocks: Callable[[Ops, Callable[..., Tensor]], Iterator[Tensor]]


class KernelValidator:
    """Runs a test case per kernel. `seed` selects the input values, and also token counts, positions and ranks.

    Most sizes are deliberately not multiples of a tile, so that the kernels' bounds checks are exercised.
    """

    def __init__(self, workload: KernelWorkload, seed: int = 0) -> None:
        self._workload = workload
        self._seed = seed
        self._rng = np.random.default_rng(seed)
        self._gemv_token_count = 1 + (seed + 6) % MAX_GEMV_TOKENS

    @torch.inference_mode()
    def matches_reference(self, kernel: Kernel, ops: Ops) -> bool:
        """Return whether `ops` matches plain torch: exactly for integers, and within rounding error for floats."""
        actual_outputs = self._run_test_case(kernel, ops)
        expected_outputs = self._run_test_case(kernel, Ops())
        return all(
            self._is_close(actual, expected) for actual, expected in zip(actual_outputs, expected_outputs, strict=True)
        )

    def _run_test_case(self, kernel: Kernel, ops: Ops) -> list[Tensor]:
        test_cases = {
            Kernel.GEMV: self._run_gemv,
            Kernel.ELEMENTWISE: self._run_elementwise,
            Kernel.DECODE_ATTENTION: self._run_decode_attention,
            Kernel.SAMPLE: self._run_sample,
            Kernel.MERGE: self._run_merge,
            Kernel.QUANTIZED_GEMV: self._run_quantized_gemv,
        }
        self._rng = np.random.default_rng(self._seed)
        return [output.to("cpu", copy=True) for output in test_cases[kernel](ops)]

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        if not expected.is_floating_point():
            return torch.equal(actual, expected)
        tolerance = TOLERANCE_EPSILONS * torch.finfo(self._workload.dtype).eps
        return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())

    def _run_gemv(self, ops: Ops) -> Iterator[Tensor]:
        yield from self._run_language_model_block(ops, self._gemv_token_count)

    def _run_elementwise(self, ops: Ops) -> Iterator[Tensor]:
        yield from self._run_language_model_block(ops, PREFILL_TOKEN_COUNT)
        yield from self._workload.run_other_blocks(ops, self._sample_normal)

    def _run_language_model_block(self, ops: Ops, token_count: int) -> Iterator[Tensor]:
        model = self._workload.language_model
        block = model.blocks[-1]
        start_position = 40
        x = self._sample_normal(1, token_count, model.config.hidden_size)
        norm_weight = self._sample_normal(model.config.hidden_size)
        cos_sin = model.compute_cos_sin(start_position + token_count)[start_position:]
        yield ops.norm_qkv_rope(x, norm_weight, block.eps, block.self_attn, cos_sin)
        yield ops.norm_swiglu(x, norm_weight, block.eps, block.mlp.gate_up)
        yield ops.compute_logits(model, x[0], model.embed_tokens.weight[:999])
        for linear in (block.self_attn.o_proj, block.mlp.down_proj):
            yield ops.linear_residual(x / 8, self._sample_normal(1, token_count, linear.weight.shape[1]), linear)

    def _run_decode_attention(self, ops: Ops) -> Iterator[Tensor]:
        config = self._workload.language_model.config
        slot_length = 320
        entry_head_count = 2 * config.num_key_value_heads
        total_head_count = config.num_attention_heads + entry_head_count
        batched_decode = [0, 299 - self._seed, 65], 1
        prefill = [240], 37 + self._seed
        for start_positions, query_length in (batched_decode, prefill):
            slot_count = len(start_positions)
            layer_cache = self._sample_normal(slot_count * slot_length, entry_head_count, config.head_dim)
            qkv = self._sample_normal(1, slot_count * query_length, total_head_count, config.head_dim)
            metadata = AttentionMetadata(
                torch.tensor(start_positions, device=qkv.device),
                query_length,
                slot_length,
                key_length=slot_length,
                is_key_length_exact=False,
            )
            if not ops.enabled_kernels:  # torch's 16-bit attention may select cuDNN, which starts slowly
                layer_cache = layer_cache.float()
                qkv = qkv.float()
            yield ops.decode_attention(qkv, layer_cache, metadata)
            yield layer_cache.to(self._workload.dtype).view(torch.int16)  # as integers, to require identical bits

    def _run_sample(self, ops: Ops) -> Iterator[Tensor]:
        logit_count = self._workload.sampled_token_count
        slot_count = 4  # one stays unused
        slot_length = 16
        constraints = TokenConstraints(allowed_token_ids=range(5, logit_count + 5), stop_token_ids=[5, 6])
        batch = DecodeBatch(slot_count, slot_length, constraints, self._workload.device)
        requests = [
            DecodeRequest([7], self._rng.random(4, dtype=np.float32), min_tokens=0),
            DecodeRequest([7, 8], self._rng.random(4, dtype=np.float32), min_tokens=1),
            DecodeRequest([7, 8, 9], self._rng.random(3, dtype=np.float32), min_tokens=2),
        ]
        batch.load_requests(requests, slot_length)
        for step in range(4):
            logits = self._sample_normal(slot_count, logit_count, dtype=torch.float32)
            logits[:, 2:5] += 3  # favors the prompt tokens, so that the repetition penalty matters
            if step != 1:
                logits[1, 0] += 20  # a stop token, which is banned at step 0 and ends the request at step 2
            ops.sample_and_advance(batch, logits, SamplingParams(temperature=0.9, repetition_penalty=1.2))
        for output_ids in batch.get_output_ids(requests):
            yield torch.tensor(output_ids, dtype=torch.long)
        yield batch.end_positions

    def _run_merge(self, ops: Ops) -> Iterator[Tensor]:
        shapes = {"a": (150, 136), "b": (40, 264), "c": (8, 8)}
        targets = [
            MergeTarget(path, self._sample_normal(*shape), self._sample_normal(*shape))
            for path, shape in shapes.items()
        ]
        adapters = []
        for paths, rank in ((["a", "b"], 19 + self._seed), (["b"], 3)):
            deltas: dict[str, Delta] = {}
            for path in paths:
                out_features, in_features = shapes[path]
                lora_a = self._sample_normal(rank, in_features).float()
                lora_b = self._sample_normal(out_features, rank).float()
                deltas[path] = LoraDelta(lora_a, lora_b, 0.5)
            adapters.append(_create_scaled_adapter("".join(paths), deltas, strength=0.1 * rank - 1))
        yield torch.tensor(ops.merge_adapters(targets, adapters))
        for target in targets:
            yield target.active_weight

        # 1 + 2**-12 is exact in float32 and between two 16-bit numbers, so the dither alone decides each element.
        ones = torch.ones_like(self._sample_normal(300, 264))
        target = MergeTarget("ones", torch.empty_like(ones), ones)
        delta = LoraDelta(ones[:1].float(), ones[:, :1].float(), 2**-12)
        ops.merge_adapters([target], [_create_scaled_adapter("ones", {"ones": delta}, strength=1)])
        yield target.active_weight.view(torch.int16)

    def _run_quantized_gemv(self, ops: Ops) -> Iterator[Tensor]:
        """Run every quantization type through the quantized kernels, first without and then with an adapter."""
        hidden_size = 192
        eps = 1e-6
        token_count = self._gemv_token_count
        attention = SelfAttention(hidden_size, num_heads=4, num_kv_heads=2, bias=True)
        qkv_proj = self._create_quantized_layer(ops, attention.qkv, ["int4", "fp8", "int4_table"])
        attention.qkv = qkv_proj
        dense_gate_up = Linear(hidden_size, {"gate": 200, "up": 200})
        gate_up = self._create_quantized_layer(ops, dense_gate_up, ["int4_permuted", "int16"])
        output_proj = self._create_quantized_layer(ops, Linear(hidden_size, 100), ["int8_offset"])
        layers = qkv_proj, gate_up, output_proj
        positions = torch.arange(token_count, device=self._workload.device)
        cos_sin = compute_rope(positions, attention.head_dim, theta=1e4, dtype=self._workload.dtype)

        for has_adapter in (False, True):
            if has_adapter:
                for layer in layers:
                    self._attach_adapter(layer, rank=3 + 40 * self._seed)
            x = self._sample_normal(1, token_count, hidden_size)
            norm_weight = self._sample_normal(hidden_size)
            yield ops.norm_qkv_rope(x, norm_weight, eps, attention, cos_sin)
            yield ops.norm_swiglu(x, norm_weight, eps, gate_up)
            yield ops.linear_residual(self._sample_normal(1, token_count, len(output_proj.weight)), x, output_proj)
            for layer in layers:
                yield layer(self._sample_normal(token_count, hidden_size))
                yield layer(self._sample_normal(40, hidden_size))  # too many tokens for GEMV, so it dequantizes

    def _create_quantized_layer(self, ops: Ops, dense_layer: Linear, variants: Sequence[str]) -> QuantizedLinear:
        out_features, in_features = dense_layer.weight.shape
        shard_sizes = list(dense_layer.shard_sizes.values()) or [out_features]
        shard_weights = [
            self._create_quantized_weight(variant, shard_size, in_features)
            for variant, shard_size in zip(variants, shard_sizes, strict=True)
        ]
        layer = QuantizedLinear(dense_layer, shard_weights, self._workload.dtype)
        layer.bias = torch.nn.Parameter(self._sample_normal(out_features), requires_grad=False)
        layer.set_backend(ops)
        return layer

    def _create_quantized_weight(self, variant: str, out_features: int, in_features: int) -> QuantizedTensor:
        """Create a random weight. `variant` is a format name, with an optional suffix that adds a feature."""
        format_name, _, feature = variant.partition("_")
        values = self._sample_weight(out_features, in_features)
        permutation = torch.from_numpy(self._rng.permutation(in_features)).to(values.device, torch.int32)
        weight = quantize_int16(values) if format_name == "int16" else quantize(values, format_name)
        match feature:
            case "table":
                return replace(weight, lookup_table=E2M1.to(values.device))
            case "offset":
                return replace(weight, offsets=weight.scales / 2)
            case "permuted":
                return replace(weight, offsets=weight.scales / 2, permutation=permutation)
            case _:
                return weight

    def _attach_adapter(self, layer: QuantizedLinear, rank: int) -> None:
        """Give each shard of `layer` a LoRA delta, except the second, which gets a dense delta."""
        deltas: dict[str, Delta] = {}
        for shard, weight in enumerate(layer.shard_weights):
            out_features, in_features = weight.shape
            lora_a = self._sample_weight(rank, in_features)
            lora_b = self._sample_weight(out_features, rank)
            deltas[str(shard)] = LoraDelta(lora_a, lora_b, 2)
        if len(layer.shard_weights) > 1:
            out_features, in_features = layer.shard_weights[1].shape
            deltas["1"] = DenseDelta(self._sample_weight(out_features, in_features))
        adapter = _create_scaled_adapter("", deltas, strength=-0.4)
        layer.set_unmerged_lora(build_unmerged_lora(layer, list(deltas), [adapter]))

    def _sample_normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.from_numpy(self._rng.standard_normal(shape, dtype=np.float32))
        return values.to(self._workload.device, dtype or self._workload.dtype)

    def _sample_weight(self, out_features: int, in_features: int) -> Tensor:
        """Return a random float32 matrix that preserves the variance of its input."""
        return self._sample_normal(out_features, in_features, dtype=torch.float32).div_(in_features**0.5)


def _create_scaled_adapter(name: str, deltas: dict[str, Delta], strength: float) -> ScaledAdapter:
    return ScaledAdapter(name, strength, Adapter(name, deltas, targets_signature=0))
