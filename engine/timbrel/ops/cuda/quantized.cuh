// Descriptors of quantized layers, and dequantization. descriptors.py writes these structs, field for field, at fixed
// addresses, so a captured graph reads the deltas of whichever adapter stack is active.

enum QuantType { INT4, TABLE4, INT8, FP8, INT16 };  // the values of `QuantType` in layers/quantized_tensor.py

struct QuantizedTensor {
    const unsigned char* codes;  // null if the tensor is absent
    const float* scales;
    const float* offsets;
    const float* lookup_table;
    const int* permutation;
    i64 quant_type;
    i64 column_count;
    i64 groups_per_row;
    i64 group_size_reciprocal;  // ceil(2³² / group_size)
};

struct ShardDescriptor {
    QuantizedTensor weight;
    QuantizedTensor dense_delta;
    QuantizedTensor lora_b;
    i64 rank_offset;
    i64 row_offset;
    i64 row_count;
};

struct LayerDescriptor {
    QuantizedTensor lora_a;
    i64 total_rank;
    half* lora_hidden;          // x @ lora_a.T, [8, total_rank]
    int* counters;              // finished blocks: [0] of those that write `lora_hidden`, [1] of those that read it
    ShardDescriptor shards[3];  // the `row_offset` of an unused shard exceeds every row index
};

INLINE const ShardDescriptor& find_shard(const LayerDescriptor& layer, int output) {
    return layer.shards[(output >= layer.shards[1].row_offset) + (output >= layer.shards[2].row_offset)];
}

// The codes of eight consecutive values, with the scale and offset of their group.
struct QuantizedChunk {
    uint4 codes;
    float scale;
    float offset;
};

INLINE QuantizedChunk load_chunk(const QuantizedTensor& tensor, int row, int column) {
    const int index = row * int(tensor.column_count) + column;
    const int group = row * int(tensor.groups_per_row) + __umulhi(column, unsigned(tensor.group_size_reciprocal));
    QuantizedChunk chunk = {};
    if (tensor.quant_type <= TABLE4) {
        chunk.codes.x = __ldg(reinterpret_cast<const unsigned*>(tensor.codes) + index / 8);
    } else if (tensor.quant_type == INT16) {
        chunk.codes = __ldg(reinterpret_cast<const uint4*>(tensor.codes) + index / 8);
    } else {
        const uint2 bytes = __ldg(reinterpret_cast<const uint2*>(tensor.codes) + index / 8);
        chunk.codes.x = bytes.x;
        chunk.codes.y = bytes.y;
    }
    chunk.scale = __ldg(tensor.scales + group);
    if (tensor.offsets) chunk.offset = __ldg(tensor.offsets + group);
    return chunk;
}

// Converts the signed integer in the low BITS bits of `field`. Inserting it into the mantissa of 2²³ is faster than
// the conversion instruction.
template <int BITS>
INLINE float int_to_float(unsigned field) {
    constexpr unsigned SIGN_BIT = 1u << (BITS - 1);
    return __uint_as_float((field & (2 * SIGN_BIT - 1)) ^ (0x4b000000u | SIGN_BIT)) - (0x1p23f + SIGN_BIT);
}

// Moves the E4M3 fields to their float32 positions, then corrects for the difference between the exponent biases.
INLINE float fp8_to_float(unsigned byte) { return __uint_as_float((int(byte << 24) >> 4) & 0x87f00000u) * 0x1p120f; }

INLINE Float8 dequantize_chunk(const QuantizedTensor& tensor, const QuantizedChunk& chunk) {
    const unsigned words[4] = {chunk.codes.x, chunk.codes.y, chunk.codes.z, chunk.codes.w};
    Float8 values;
    if (tensor.quant_type == INT4) {
        UNROLL for (int i = 0; i < 8; i++) values.at[i] = int_to_float<4>(words[0] >> (4 * i));
    } else if (tensor.quant_type == TABLE4) {
        UNROLL for (int i = 0; i < 8; i++) values.at[i] = __ldg(tensor.lookup_table + ((words[0] >> (4 * i)) & 15));
    } else if (tensor.quant_type == INT8) {
        UNROLL for (int i = 0; i < 8; i++) values.at[i] = int_to_float<8>(words[i / 4] >> (i % 4 * 8));
    } else if (tensor.quant_type == FP8) {
        UNROLL for (int i = 0; i < 8; i++) values.at[i] = fp8_to_float(words[i / 4] >> (i % 4 * 8));
    } else {
        UNROLL for (int i = 0; i < 8; i++) values.at[i] = int_to_float<16>(words[i / 2] >> (i % 2 * 16));
    }
    UNROLL for (int i = 0; i < 8; i++) values.at[i] = values.at[i] * chunk.scale + chunk.offset;
    return values;
}

// Loads eight values of an adapter tensor. These are always INT16 with one scale per row, so no branch remains.
INLINE Float8 load_adapter_values(const QuantizedTensor& adapter, int row, int column) {
    const QuantizedTensor tensor = {
        adapter.codes, adapter.scales, nullptr, nullptr, nullptr, INT16, adapter.column_count, 1, 0};
    return dequantize_chunk(tensor, load_chunk(tensor, row, column));
}

// Loads eight values of a shard that has permuted columns or a dense delta. Both are rare, so it is not inlined.
__device__ __noinline__ Float8 load_values_slow_path(const ShardDescriptor& shard, int row, int column) {
    const QuantizedTensor weight = shard.weight;
    Float8 values = {};
    if (!weight.permutation) {
        values = dequantize_chunk(weight, load_chunk(weight, row, column));
    } else {
        NO_UNROLL for (int i = 0; i < 8; i++) {
            const int stored_column = weight.permutation[column + i];
            values.at[i] = dequantize_chunk(weight, load_chunk(weight, row, stored_column & ~7)).at[stored_column & 7];
        }
    }
    if (shard.dense_delta.codes) {
        const Float8 delta = load_adapter_values(shard.dense_delta, row, column);
        UNROLL for (int i = 0; i < 8; i++) values.at[i] += delta.at[i];
    }
    return values;
}
