"""The CPU backend of quantized layers, which runs the JIT-compiled kernels on torch's thread pool."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from timbrel.layers.quantized_linear import QuantizedLinear, QuantizedMatmul
from timbrel.layers.quantized_tensor import QuantizedTensor, QuantType
from timbrel.layers.torch_private import load_parallel_for
from timbrel.ops.cpu.codegen import (
    INT4_BLOCK_SIZE,
    KernelArgs,
    compile_activation_quantizer,
    compile_dequantize_kernel,
    compile_gemv_kernel,
    compile_int4_gemv_kernel,
    compile_launch_callback,
)

MAX_GEMV_TOKENS = 16
TOKENS_PER_TILE = 4
PARTITION_COUNT = 2**20  # the range of `parallel_for`, which the callback scales to each call's output features
MIN_MULTIPLICATIONS_PER_THREAD = 60_000


class ParallelLaunch:
    """A prepared `parallel_for` over a sequence of kernel calls."""

    def __init__(self, calls: Sequence[KernelArgs], token_count: int) -> None:
        self._calls = calls  # keeps their tensors alive
        words = [len(calls), token_count, PARTITION_COUNT]
        for call in calls:
            words += [value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in call]
        self._table = (ctypes.c_int64 * len(words))(*words)
        multiplication_count = token_count * sum(call.out_features * call.in_features for call in calls)
        grain_size = PARTITION_COUNT * MIN_MULTIPLICATIONS_PER_THREAD // max(1, multiplication_count)
        self._grain_size = max(1, min(PARTITION_COUNT, grain_size))
        self._parallel_for = load_parallel_for()
        self._callback_address = compile_launch_callback()
        self._table_address = ctypes.addressof(self._table)

    def run(self) -> None:
        self._parallel_for(0, PARTITION_COUNT, self._grain_size, self._callback_address, self._table_address)


class GemvPlan:
    """The prepared matmul of one layer with `token_count` tokens.

    `get_buffer(name, column_count)` returns a scratch buffer, which layers of the same size share. The first launch
    computes the LoRA hidden states and the quantized activations, and the second launch reads them.
    """

    def __init__(self, layer: QuantizedLinear, token_count: int, get_buffer: Callable[[str, int], Tensor]) -> None:
        self._token_count = token_count
        lora = layer.unmerged_lora
        out_features, in_features = layer.weight.shape
        x = get_buffer("input", in_features)
        output = get_buffer("output", out_features)
        lora_hidden = get_buffer("lora_hidden", lora.lora_a.shape[0] if lora.lora_a else 0)
        self._input = x[:token_count]
        self._output = output[:token_count]
        self._permuted_inputs: list[tuple[Tensor, Tensor]] = []  # column order and destination

        input_calls: dict[str, KernelArgs] = {}  # keyed so that shards with the same input share a call
        if lora.lora_a:
            input_calls["lora_a"] = self._build_gemv_call(lora.lora_a, x, lora_hidden)
        output_calls = []
        row_offset = 0
        for shard, (weight, shard_lora) in enumerate(zip(layer.shard_weights, lora.shards, strict=True)):
            input_name = "input" if weight.permutation is None else f"permuted_input_{shard}"
            shard_input = get_buffer(input_name, in_features)
            shard_output = output[:, row_offset:]
            if weight.permutation is not None:
                self._permuted_inputs.append((weight.permutation.argsort(), shard_input[:token_count]))

            if token_count == 1 and _supports_int4_kernel(weight):
                quantized_input = get_buffer(f"quantized_{input_name}", in_features)
                input_calls[input_name] = _build_activation_quantizer_call(shard_input, quantized_input)
                output_calls.append(_build_int4_gemv_call(weight, quantized_input, shard_output))
            else:
                output_calls.append(self._build_gemv_call(weight, shard_input, shard_output))

            if shard_lora.lora_b:
                shard_hidden = lora_hidden[:, shard_lora.rank_offset :]
                output_calls.append(
                    self._build_gemv_call(shard_lora.lora_b, shard_hidden, shard_output, accumulate=True)
                )
            if shard_lora.dense_delta:
                output_calls.append(self._build_gemv_call(shard_lora.dense_delta, x, shard_output, accumulate=True))
            row_offset += weight.shape[0]

        call_lists = list(input_calls.values()), output_calls
        self._launches = [ParallelLaunch(calls, token_count) for calls in call_lists if calls]

    def __call__(self, x: Tensor) -> Tensor:
        self._input.copy_(x)
        for column_order, permuted_input in self._permuted_inputs:
            torch.index_select(self._input, 1, column_order, out=permuted_input)
        for launch in self._launches:
            launch.run()
        return self._output.to(x.dtype, copy=True)

    def _build_gemv_call(
        self, weight: QuantizedTensor, x: Tensor, output: Tensor, accumulate: bool = False
    ) -> KernelArgs:
        is_single_token = self._token_count == 1
        kernel_address = compile_gemv_kernel(
            weight.quant_type,
            has_offsets=weight.offsets is not None,
            unrolled_columns=math.gcd(weight.group_size, 32 if is_single_token else 16),
            tokens_per_tile=1 if is_single_token else TOKENS_PER_TILE,
        )
        call = _build_call(kernel_address, weight, output)
        return call._replace(x=x, x_stride=x.stride(0), output_stride=output.stride(0), accumulate=accumulate)


class CpuQuantizedMatmul(QuantizedMatmul):
    """Uses GEMV kernels for up to `MAX_GEMV_TOKENS` tokens, and otherwise dequantizes for torch's matmul.

    The scratch buffers are shared, so only the holder of the engine lock may call `matmul`.
    """

    def __init__(self) -> None:
        self._plans = weakref.WeakKeyDictionary[QuantizedLinear, dict[int, GemvPlan]]()  # by layer and token count
        self._buffers = weakref.WeakValueDictionary[tuple[str, int], Tensor]()

    def prepare_layer(self, layer: QuantizedLinear) -> None:
        self._plans[layer] = {}

    def dequantize(self, weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
        is_bfloat16 = dtype == torch.bfloat16
        output = torch.empty(weight.shape, dtype=torch.bfloat16 if is_bfloat16 else torch.float32)
        kernel_address = compile_dequantize_kernel(weight.quant_type, weight.offsets is not None, is_bfloat16)
        ParallelLaunch([_build_call(kernel_address, weight, output)], token_count=1).run()
        if weight.permutation is not None:
            output = output.index_select(1, weight.permutation)
        return output.to(dtype)

    def matmul(self, layer: QuantizedLinear, x: Tensor) -> Tensor:
        token_count = x.shape[0]
        if token_count > MAX_GEMV_TOKENS or x.requires_grad:
            return super().matmul(layer, x)
        plans = self._plans[layer]
        if token_count not in plans:
            plans[token_count] = GemvPlan(layer, token_count, self._get_buffer)
        return plans[token_count](x)

    def _get_buffer(self, name: str, column_count: int) -> Tensor:
        with torch.inference_mode(False):  # training writes to the buffers too
            return self._buffers.setdefault((name, column_count), torch.zeros(MAX_GEMV_TOKENS, column_count))


def _supports_int4_kernel(weight: QuantizedTensor) -> bool:
    """Return whether `weight` is INT4, with rows and groups that align with the kernel's blocks."""
    group_size = weight.group_size
    are_groups_aligned = group_size % INT4_BLOCK_SIZE == 0 or INT4_BLOCK_SIZE % group_size == 0
    return weight.quant_type == QuantType.INT4 and weight.shape[1] % INT4_BLOCK_SIZE == 0 and are_groups_aligned


def _build_activation_quantizer_call(x: Tensor, output: Tensor) -> KernelArgs:
    return KernelArgs(
        compile_activation_quantizer(),
        out_features=x.shape[1] // INT4_BLOCK_SIZE,
        in_features=INT4_BLOCK_SIZE,
        group_size=1,  # unused, but every kernel divides by it
        x=x,
        output=output,
    )


def _build_int4_gemv_call(weight: QuantizedTensor, quantized_input: Tensor, output: Tensor) -> KernelArgs:
    groups_per_block = max(1, INT4_BLOCK_SIZE // weight.group_size)
    kernel_address = compile_int4_gemv_kernel(weight.offsets is not None, groups_per_block)
    return _build_call(kernel_address, weight, output)._replace(x=quantized_input)


def _build_call(kernel_address: int, weight: QuantizedTensor, output: Tensor) -> KernelArgs:
    out_features, in_features = weight.shape
    return KernelArgs(
        kernel_address,
        codes=weight.codes,
        scales=weight.scales,
        offsets=weight.offsets,
        lookup_table=weight.lookup_table,
        out_features=out_features,
        in_features=in_features,
        group_size=weight.group_size,
        output=output,
    )
