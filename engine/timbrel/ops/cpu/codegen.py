"""LLVM IR for the CPU kernels of quantized layers. Each `compile_*` function returns the address of native code.

A launch table is an array of int64: `LAUNCH_HEADER_FIELDS`, followed by the `KernelArgs` of each kernel call. Every
thread runs all of the calls in order, on its own range of each call's output features.
"""

from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

from llvmlite import binding, ir
from torch import Tensor

from timbrel.layers.quantized_tensor import INT16_MAX, QuantType
from timbrel.ops.cpu.ir_builder import F32, F32X8, I16, I16X16, I32, I32X8, I64, LANE_COUNT, POINTER, IrBuilder, Value

OUTPUTS_PER_TILE = 4
INT4_BLOCK_SIZE = 64  # input features per iteration of the INT4 kernel
PREFETCH_DISTANCE_BYTES = 4096
CACHE_LINE_BYTES = 64

# A block of quantized activations has four int16 vectors, followed by these two float32 vectors.
ACTIVATION_SCALE_INDEX = 4
ACTIVATION_SUM_INDEX = 5

LAUNCH_HEADER_FIELDS = ("call_count", "token_count", "partition_count")
POINTER_FIELDS = frozenset({"codes", "scales", "offsets", "lookup_table", "x", "output"})
# Arguments: the `KernelArgs`, the number of tokens, and the start and end of the range of output features.
KERNEL_SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, I64, I64, I64])


class KernelArgs(NamedTuple):
    """The arguments of one kernel call, in the order of the launch table, which holds each tensor as its address."""

    kernel_address: int
    codes: Tensor | None = None
    scales: Tensor | None = None
    offsets: Tensor | None = None
    lookup_table: Tensor | None = None
    out_features: int = 0
    in_features: int = 0
    group_size: int = 0
    x: Tensor | None = None
    x_stride: int = 0
    output: Tensor | None = None
    output_stride: int = 0
    accumulate: bool = False  # add to `output` instead of overwriting it


class MatmulIrBuilder(IrBuilder):
    """Builds a function of `KERNEL_SIGNATURE` that reads weights of `quant_type`."""

    def __init__(self, quant_type: QuantType) -> None:
        super().__init__(KERNEL_SIGNATURE)
        self.quant_type = quant_type
        args_pointer, self.token_count, self.output_start, self.output_end = self.function.args
        self.args = {
            name: self.load(POINTER if name in POINTER_FIELDS else I64, args_pointer, index)
            for index, name in enumerate(KernelArgs._fields)
        }
        self.groups_per_row = self.emit.udiv(self.args["in_features"], self.args["group_size"])
        if quant_type == QuantType.TABLE4:
            self._table_halves = [self.load(F32X8, self.args["lookup_table"], half) for half in range(2)]

    def count_code_bytes(self, code_count: Value) -> Value:
        """Return the size of `code_count` codes, which must be a multiple of 8."""
        return self.emit.mul(self.emit.lshr(code_count, I64(3)), I64(self.quant_type.bits))

    def get_row_address(self, output: Value) -> Value:
        """Return the address of the codes of one output feature."""
        return self.gep(self.args["codes"], self.emit.mul(output, self.count_code_bytes(self.args["in_features"])))

    def get_group_index(self, output: Value, group: Value) -> Value:
        """Return the index into "scales" or "offsets" of one group of one output feature."""
        return self.emit.add(self.emit.mul(output, self.groups_per_row), group)

    def splat_group_value(self, field: str, output: Value, group: Value) -> Value:
        """Load one group's entry of the "scales" or "offsets" field into every lane."""
        return self.splat(self.load(F32, self.args[field], self.get_group_index(output, group)))

    def decode_codes(self, address: Value) -> Value:
        """Load eight codes and return their float32 values, before the scale and offset."""
        emit = self.emit
        if self.quant_type == QuantType.INT4:
            high_nibbles = emit.shl(self.splat(self.load(I32, address)), I32X8(list(range(28, -1, -4))))
            return emit.sitofp(emit.ashr(high_nibbles, I32X8(28)), F32X8)
        if self.quant_type == QuantType.TABLE4:
            low_nibbles = emit.lshr(self.splat(self.load(I32, address)), I32X8(list(range(0, 32, 4))))
            low, high = (self._permute_lanes(table, emit.and_(low_nibbles, I32X8(7))) for table in self._table_halves)
            is_high_half = emit.icmp_signed("<", emit.shl(low_nibbles, I32X8(28)), I32X8(0))
            return emit.select(is_high_half, high, low)
        code_vector_type = ir.VectorType(ir.IntType(self.quant_type.bits), LANE_COUNT)
        codes = emit.sext(self.load(code_vector_type, address), I32X8)
        if self.quant_type != QuantType.FP8:
            return emit.sitofp(codes, F32X8)
        # Move the E4M3 fields to their float32 positions, then correct for the difference between the exponent biases.
        float_bits = emit.and_(emit.shl(codes, I32X8(20)), I32X8(0x87F00000 - 2**32))
        return emit.fmul(emit.bitcast(float_bits, F32X8), F32X8(2.0**120))

    def get_tile_outputs(self, tile_start: Value, output_count: int) -> list[Value]:
        """Return the output indices of a tile. A partial last tile repeats its last index."""
        return [
            self.select_minimum(self.emit.add(tile_start, I64(offset)), self.emit.sub(self.output_end, I64(1)))
            for offset in range(output_count)
        ]

    def prefetch_codes(self, tile_address: Value, row_offset: Value, row_count: int, column_count: int) -> None:
        """Prefetch as many bytes as one iteration reads. A tile's rows are contiguous, so one stream covers them."""
        stream_address = self.gep(tile_address, self.emit.mul(row_offset, I64(row_count)))
        for byte_offset in range(0, row_count * column_count * self.quant_type.bits // 8, CACHE_LINE_BYTES):
            address = self.gep(stream_address, PREFETCH_DISTANCE_BYTES + byte_offset)
            # The constants mean: for reading, maximum temporal locality, data cache.
            self.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    def clear_accumulators(self, accumulators: Sequence[Value]) -> None:
        for accumulator in accumulators:
            self.emit.store(F32X8(0), accumulator)

    def accumulate(self, accumulator: Value, left: Value, right: Value) -> None:
        """Emit `accumulator += left * right`."""
        self.emit.store(self.multiply_add(left, right, self.emit.load(accumulator)), accumulator)

    def store_outputs(self, indices: Sequence[Value], accumulators: Sequence[Value]) -> None:
        """Sum the lanes of each accumulator into "output". Loads precede all stores, because an index may repeat."""
        emit = self.emit
        addresses = [self.gep(self.args["output"], index, F32) for index in indices]
        should_accumulate = emit.icmp_signed("!=", self.args["accumulate"], I64(0))
        initial_values = [emit.select(should_accumulate, self.load(F32, address), F32(0)) for address in addresses]
        for address, initial_value, accumulator in zip(addresses, initial_values, accumulators, strict=True):
            total = self.call_intrinsic(
                "llvm.vector.reduce.fadd.v8f32", F32, initial_value, emit.load(accumulator), fastmath=("reassoc",)
            )
            emit.store(total, address)

    def _permute_lanes(self, table: Value, indices: Value) -> Value:
        """Return the lanes of `table` at `indices`."""
        if binding.get_host_cpu_features().get("avx2"):
            return self.call_intrinsic("llvm.x86.avx2.permps", F32X8, table, indices)
        values = F32X8(None)
        for lane in map(I32, range(LANE_COUNT)):
            index = self.emit.extract_element(indices, lane)
            values = self.emit.insert_element(values, self.emit.extract_element(table, index), lane)
        return values


@cache
def compile_gemv_kernel(quant_type: QuantType, has_offsets: bool, unrolled_columns: int, tokens_per_tile: int) -> int:
    """Compile `output = x @ weight.T` in float32.

    `unrolled_columns` must divide the group size. `x` and `output` must have rows for a whole number of tiles.
    """
    builder = MatmulIrBuilder(quant_type)
    emit = builder.emit
    args = builder.args
    outputs_per_tile = OUTPUTS_PER_TILE if tokens_per_tile == 1 else OUTPUTS_PER_TILE // 2
    tile = [(row, token) for row in range(outputs_per_tile) for token in range(tokens_per_tile)]
    totals = {element: builder.alloca(F32X8) for element in tile}
    group_sums = {element: builder.alloca(F32X8) for element in tile}  # of code * x, to be multiplied by the scale
    x_sums = [builder.alloca(F32X8) for _ in range(tokens_per_tile)]  # of x, to be multiplied by the offset

    def accumulate_columns(row_addresses: list[Value], x_addresses: list[Value], column: Value) -> None:
        byte_offset = builder.count_code_bytes(column)
        builder.prefetch_codes(row_addresses[0], byte_offset, outputs_per_tile, unrolled_columns)
        for vector_index in range(unrolled_columns // LANE_COUNT):
            inputs = [builder.load(F32X8, builder.gep(address, column, F32), vector_index) for address in x_addresses]
            weights = [
                builder.decode_codes(builder.gep(builder.gep(address, byte_offset), vector_index * quant_type.bits))
                for address in row_addresses
            ]
            for (row, token), group_sum in group_sums.items():
                builder.accumulate(group_sum, weights[row], inputs[token])
            for x_sum, values in zip(x_sums, inputs, strict=True):
                emit.store(emit.fadd(emit.load(x_sum), values), x_sum)

    def accumulate_group(outputs: list[Value], group: Value) -> None:
        for (row, token), total in totals.items():
            scale = builder.splat_group_value("scales", outputs[row], group)
            builder.accumulate(total, emit.load(group_sums[row, token]), scale)
            if has_offsets:
                offset = builder.splat_group_value("offsets", outputs[row], group)
                builder.accumulate(total, emit.load(x_sums[token]), offset)

    with (
        builder.loop(builder.output_start, builder.output_end, I64(outputs_per_tile)) as tile_start,
        builder.loop(I64(0), builder.token_count, I64(tokens_per_tile)) as token_start,
    ):
        outputs = builder.get_tile_outputs(tile_start, outputs_per_tile)
        tokens = [emit.add(token_start, I64(offset)) for offset in range(tokens_per_tile)]
        row_addresses = [builder.get_row_address(output) for output in outputs]
        x_addresses = [builder.gep(args["x"], emit.mul(token, args["x_stride"]), F32) for token in tokens]
        builder.clear_accumulators(list(totals.values()))
        with builder.loop(I64(0), builder.groups_per_row, I64(1)) as group:
            builder.clear_accumulators([*group_sums.values(), *x_sums])
            group_start = emit.mul(group, args["group_size"])
            group_end = emit.add(group_start, args["group_size"])
            with builder.loop(group_start, group_end, I64(unrolled_columns)) as column:
                accumulate_columns(row_addresses, x_addresses, column)
            accumulate_group(outputs, group)
        indices = [emit.add(emit.mul(tokens[token], args["output_stride"]), outputs[row]) for row, token in tile]
        builder.store_outputs(indices, list(totals.values()))
    return builder.compile()


@cache
def compile_activation_quantizer() -> int:
    """Compile the conversion of one token of `x` to the input of the INT4 kernel. Its "outputs" are blocks.

    Each block of 64 floats becomes six vectors at the same offset, with one 32-bit lane for every 8 inputs. Four
    vectors hold int16 values in the order of the packed codes. The last two hold each lane's scale and sum.
    """
    builder = MatmulIrBuilder(QuantType.INT4)
    emit = builder.emit

    def select_maximum(left: Value, right: Value) -> Value:
        return emit.select(emit.fcmp_ordered(">", left, right), left, right)

    column_start = emit.mul(builder.output_start, I64(INT4_BLOCK_SIZE))
    column_end = emit.mul(builder.output_end, I64(INT4_BLOCK_SIZE))
    with builder.loop(column_start, column_end, I64(INT4_BLOCK_SIZE)) as column:
        block = builder.load(ir.VectorType(F32, INT4_BLOCK_SIZE), builder.args["x"], column, F32)
        transposed = [builder.shuffle(block, block, range(index, INT4_BLOCK_SIZE, 8)) for index in range(8)]
        magnitudes = [builder.call_intrinsic("llvm.fabs.v8f32", F32X8, vector) for vector in transposed]
        scales = emit.fmul(reduce(select_maximum, magnitudes, F32X8(1e-30)), F32X8(1 / INT16_MAX))
        # Adding 1.5 * 2²³ leaves the nearest integer in the low bits of a float32.
        rounded = [
            emit.bitcast(emit.fadd(emit.fdiv(vector, scales), F32X8(1.5 * 2**23)), I32X8) for vector in transposed
        ]
        interleaved_lanes = [lane + offset for lane in range(LANE_COUNT) for offset in (0, LANE_COUNT)]
        quantized = [
            emit.trunc(builder.shuffle(rounded[nibble], rounded[nibble + 4], interleaved_lanes), I16X16)
            for nibble in range(4)
        ]
        sums = reduce(emit.fadd, transposed)
        scales = builder.multiply_add(sums, F32X8(0), scales)  # propagates a NaN
        for index, vector in enumerate([*quantized, scales, sums]):
            block_address = builder.gep(builder.args["output"], column, F32)
            emit.store(vector, builder.gep(block_address, index, F32X8), align=1)
    return builder.compile()


@cache
def compile_int4_gemv_kernel(has_offsets: bool, groups_per_block: int) -> int:
    """Compile `output = x @ weight.T` for one token from `compile_activation_quantizer`.

    Integer arithmetic needs half as many instructions as float32.
    """
    builder = MatmulIrBuilder(QuantType.INT4)
    emit = builder.emit
    args = builder.args
    product_type = ir.VectorType(I32, 2 * LANE_COUNT)

    def compute_integer_dot(codes: Value, x_address: Value) -> Value:
        sums = I32X8(0)
        for nibble in range(4):
            weights = emit.ashr(emit.shl(codes, I16X16(12 - 4 * nibble)), I16X16(12))
            weights = emit.sext(weights, product_type)
            products = emit.mul(weights, emit.sext(builder.load(I16X16, x_address, nibble), product_type))
            even_products = builder.shuffle(products, products, range(0, 16, 2))
            odd_products = builder.shuffle(products, products, range(1, 16, 2))
            sums = emit.add(sums, emit.add(even_products, odd_products))
        return sums

    def load_group_values(field: str, output: Value, group: Value) -> Value:
        index = builder.get_group_index(output, group)
        values = builder.load(ir.VectorType(F32, groups_per_block), args[field], index, F32)
        return builder.shuffle(values, values, [lane * groups_per_block // LANE_COUNT for lane in range(LANE_COUNT)])

    totals = [builder.alloca(F32X8) for _ in range(OUTPUTS_PER_TILE)]
    # ceil(2³² / group_size), which replaces the division in the loop with a multiplication.
    group_size_reciprocal = emit.udiv(emit.add(args["group_size"], I64(2**32 - 1)), args["group_size"])
    with builder.loop(builder.output_start, builder.output_end, I64(OUTPUTS_PER_TILE)) as tile_start:
        outputs = builder.get_tile_outputs(tile_start, OUTPUTS_PER_TILE)
        builder.clear_accumulators(totals)
        with builder.loop(I64(0), args["in_features"], I64(INT4_BLOCK_SIZE)) as column:
            tile_address = builder.get_row_address(outputs[0])
            byte_offset = builder.count_code_bytes(column)
            builder.prefetch_codes(tile_address, byte_offset, OUTPUTS_PER_TILE, INT4_BLOCK_SIZE)
            x_address = builder.gep(args["x"], column, F32)
            group = emit.lshr(emit.mul(column, group_size_reciprocal), I64(32))
            for output, total in zip(outputs, totals, strict=True):
                codes = builder.load(I16X16, builder.gep(builder.get_row_address(output), byte_offset))
                dots = emit.sitofp(compute_integer_dot(codes, x_address), F32X8)
                terms = {"scales": emit.fmul(dots, builder.load(F32X8, x_address, ACTIVATION_SCALE_INDEX))}
                if has_offsets:
                    terms["offsets"] = builder.load(F32X8, x_address, ACTIVATION_SUM_INDEX)
                for field, term in terms.items():
                    builder.accumulate(total, term, load_group_values(field, output, group))
        builder.store_outputs(outputs, totals)
    return builder.compile()


@cache
def compile_dequantize_kernel(quant_type: QuantType, has_offsets: bool, is_bfloat16: bool) -> int:
    """Compile the dequantization of a whole matrix to float32 or bfloat16."""
    builder = MatmulIrBuilder(quant_type)
    emit = builder.emit
    args = builder.args
    with (
        builder.loop(builder.output_start, builder.output_end, I64(1)) as output,
        builder.loop(I64(0), builder.groups_per_row, I64(1)) as group,
    ):
        scale = builder.splat_group_value("scales", output, group)
        group_start = emit.mul(group, args["group_size"])
        offset = builder.splat_group_value("offsets", output, group) if has_offsets else F32X8(0)
        with builder.loop(group_start, emit.add(group_start, args["group_size"]), I64(LANE_COUNT)) as column:
            address = builder.gep(builder.get_row_address(output), builder.count_code_bytes(column))
            values = builder.multiply_add(builder.decode_codes(address), scale, offset)
            if is_bfloat16:  # round to nearest, ties to even
                bits = emit.bitcast(values, I32X8)
                rounding_bias = emit.add(emit.and_(emit.lshr(bits, I32X8(16)), I32X8(1)), I32X8(0x7FFF))
                values = emit.trunc(emit.lshr(emit.add(bits, rounding_bias), I32X8(16)), ir.VectorType(I16, LANE_COUNT))
            index = emit.add(emit.mul(output, args["in_features"]), column)
            emit.store(values, builder.gep(args["output"], index, values.type.element), align=1)
    return builder.compile()


@cache
def compile_launch_callback() -> int:
    """Compile the callback for `parallel_for`, which runs every call of a launch table on a range of partitions."""
    builder = IrBuilder(ir.FunctionType(ir.VoidType(), [I64, I64, POINTER]))
    emit = builder.emit
    partition_start, partition_end, table = builder.function.args
    fields = KernelArgs._fields
    header_length = len(LAUNCH_HEADER_FIELDS)
    call_count, token_count, partition_count = (builder.load(I64, table, index) for index in range(header_length))
    with builder.loop(I64(0), call_count, I64(1)) as call_index:
        args_pointer = builder.gep(table, emit.add(emit.mul(call_index, I64(len(fields))), I64(header_length)), I64)
        out_features = builder.load(I64, args_pointer, fields.index("out_features"))
        kernel_address = builder.load(I64, args_pointer, fields.index("kernel_address"))
        kernel = emit.inttoptr(kernel_address, KERNEL_SIGNATURE.as_pointer())
        output_start = emit.udiv(emit.mul(out_features, partition_start), partition_count)
        output_end = emit.udiv(emit.mul(out_features, partition_end), partition_count)
        emit.call(kernel, [args_pointer, token_count, output_start, output_end])
    return builder.compile()
