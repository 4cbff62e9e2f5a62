// Matmuls of a weight matrix with up to 8 tokens, fused with the preceding RMSNorm and an epilogue. They are bound by
// memory bandwidth, so each block loads its weights into registers while earlier kernels still run.
//
// A block computes 8 output features, or 8 pairs of them, on tensor cores, and its warps split the input features. The
// order of a dot product's terms is free, so each thread reads 16 contiguous bytes of a weight row and of an input row.
//
// For a quantized layer, `weight` points to its LayerDescriptor, and the grid starts with LORA_A_BLOCK_COUNT blocks
// that multiply by `lora_a`. These never wait for another block, and blocks start in order, so the other blocks can
// wait for them without deadlock.

enum Epilogue { QKV_ROPE, SWIGLU, RESIDUAL, LOGITS };

constexpr int MAX_TOKENS = 8;
constexpr int MAX_WARPS = 20;
constexpr int LORA_A_BLOCK_COUNT = 32;

struct GemvParams {
    const half* x;
    const half* weight;
    const half* norm_weight;
    const half* bias;
    const half* cos_sin;
    void* output;
    int token_count;
    int in_features;
    int out_features;
    int head_dim;
    int rotary_head_count;
    float eps;
};

// Loads with the evict-first cache policy, for data that is read once.
INLINE uint4 load_streaming(const half* source) {
    uint4 packed;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(packed.x), "=r"(packed.y), "=r"(packed.z), "=r"(packed.w)
                 : "l"(source));
    return packed;
}

// Volatile, so that it stays ahead of `wait_for_dependencies` and frees the registers of the norm weight.
INLINE void multiply_half2(unsigned& pair, unsigned factors) {
    asm volatile("fma.rn." PTX_HALF "x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(0));
}

INLINE void multiply_half8(uint4& packed, uint4 factors) {
    multiply_half2(packed.x, factors.x);
    multiply_half2(packed.y, factors.y);
    multiply_half2(packed.z, factors.z);
    multiply_half2(packed.w, factors.w);
}

INLINE void mma_half2(float4& accumulator, unsigned first_weights, unsigned second_weights, unsigned x) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32." PTX_HALF "." PTX_HALF
        ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(accumulator.x), "+f"(accumulator.y), "+f"(accumulator.z), "+f"(accumulator.w)
        : "r"(first_weights), "r"(second_weights), "r"(x));
}

INLINE void mma_half8(float4& accumulator, uint4 first_weights, uint4 second_weights, uint4 x) {
    mma_half2(accumulator, first_weights.x, second_weights.x, x.x);
    mma_half2(accumulator, first_weights.y, second_weights.y, x.y);
    mma_half2(accumulator, first_weights.z, second_weights.z, x.z);
    mma_half2(accumulator, first_weights.w, second_weights.w, x.w);
}

// Computes lora_hidden = (x * norm_weight) @ lora_a.T, with one warp per rank.
INLINE void apply_lora_a(const GemvParams& params, const LayerDescriptor& layer) {
    const int lane = threadIdx.x % WARP_SIZE;
    const int total_rank = layer.total_rank;
    const int first_rank = threadIdx.x / WARP_SIZE * LORA_A_BLOCK_COUNT + blockIdx.x;
    if (!total_rank) return;
    const QuantizedTensor lora_a = layer.lora_a;
    if (first_rank < total_rank) {
        // 64 two-byte codes fill a cache line.
        for (int column = lane * 64; column < params.in_features; column += WARP_SIZE * 64) {
            asm volatile("prefetch.global.L2 [%0];"
                         :
                         : "l"(lora_a.codes + 2 * (i64(first_rank) * params.in_features + column)));
        }
    }
    wait_for_dependencies();

    for (int rank = first_rank; rank < total_rank; rank += blockDim.x / WARP_SIZE * LORA_A_BLOCK_COUNT) {
        float sums[MAX_TOKENS] = {};
        UNROLL_4 for (int column = lane * 8; column < params.in_features; column += WARP_SIZE * 8) {
            Float8 weights = load_adapter_values(lora_a, rank, column);
            if (params.norm_weight) {
                const Float8 norm_weights = load_float8(params.norm_weight + column);
                UNROLL for (int i = 0; i < 8; i++) weights.at[i] *= norm_weights.at[i];
            }
            UNROLL for (int token = 0; token < MAX_TOKENS; token++) {
                if (token < params.token_count) {
                    sums[token] += dot(weights, load_float8(params.x + token * params.in_features + column));
                }
            }
        }
        UNROLL for (int token = 0; token < MAX_TOKENS; token++) {
            if (token < params.token_count) {
                layer.lora_hidden[token * total_rank + rank] = to_half(warp_reduce_sum<WARP_SIZE>(sums[token]));
            }
        }
    }
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(layer.counters, 1);
}

// Loads eight ranks of one output's `lora_b` row, or zeros if these ranks belong to another shard.
INLINE uint4 load_lora_b(const ShardDescriptor& shard, int output, int rank) {
    const int shard_rank = rank - shard.rank_offset;
    return shard_rank >= 0 && shard_rank < shard.lora_b.column_count
               ? to_half8(load_adapter_values(shard.lora_b, output - shard.row_offset, shard_rank))
               : uint4{};
}

// Adds lora_hidden @ lora_b.T to `accumulator`, treating the ranks as additional input features.
INLINE void apply_lora_b(float4& accumulator, const GemvParams& params, const LayerDescriptor& layer,
                         int first_output, int second_output) {
    const int total_rank = layer.total_rank;
    const int token = threadIdx.x % WARP_SIZE / 4;
    const int warp_start = threadIdx.x / WARP_SIZE * WARP_SIZE;
    const int thread_offset = threadIdx.x % 4 * 8;
    const ShardDescriptor& first_shard = find_shard(layer, first_output);
    const ShardDescriptor& second_shard = find_shard(layer, second_output);
    uint4 first_weights = load_lora_b(first_shard, first_output, warp_start + thread_offset);
    uint4 second_weights = load_lora_b(second_shard, second_output, warp_start + thread_offset);
    if (threadIdx.x == 0) {
        while (*static_cast<volatile int*>(layer.counters) < LORA_A_BLOCK_COUNT) {}
        __threadfence();
    }
    __syncthreads();

    for (int rank_start = warp_start; rank_start < total_rank; rank_start += blockDim.x) {
        if (rank_start != warp_start) {
            first_weights = load_lora_b(first_shard, first_output, rank_start + thread_offset);
            second_weights = load_lora_b(second_shard, second_output, rank_start + thread_offset);
        }
        uint4 hidden = {};
        if (token < params.token_count && rank_start + thread_offset < total_rank) {
            const half* source = layer.lora_hidden + token * total_rank + rank_start + thread_offset;
            asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(hidden.x), "=r"(hidden.y), "=r"(hidden.z), "=r"(hidden.w)
                         : "l"(source)
                         : "memory");
        }
        mma_half8(accumulator, first_weights, second_weights, hidden);
    }
    // The last block to pass the wait resets both counters for the next launch.
    if (threadIdx.x == blockDim.x - 1 && atomicAdd(layer.counters + 1, 1) == gridDim.x - LORA_A_BLOCK_COUNT - 1) {
        layer.counters[1] = 0;
        layer.counters[0] = 0;
    }
}

// Loads this thread's chunks of one output's weights. All loads are issued before any chunk is dequantized.
template <int CHUNK_COUNT>
INLINE void load_quantized_weights(uint4 (&weights)[CHUNK_COUNT], const LayerDescriptor& layer, int output,
                                   int column, int in_features) {
    const ShardDescriptor& shard = find_shard(layer, output);
    const QuantizedTensor weight = shard.weight;
    const int row = output - shard.row_offset;
    if (weight.permutation || shard.dense_delta.codes) {
        UNROLL for (int i = 0; i < CHUNK_COUNT; i++) {
            if (column + i * 32 < in_features) {
                weights[i] = to_half8(load_values_slow_path(shard, row, column + i * 32));
            }
        }
        return;
    }
    QuantizedChunk chunks[CHUNK_COUNT];
    UNROLL for (int i = 0; i < CHUNK_COUNT; i++) {
        chunks[i] = load_chunk(weight, row, min(column + i * 32, in_features - 8));
    }
    UNROLL for (int i = 0; i < CHUNK_COUNT; i++) {
        if (column + i * 32 < in_features) weights[i] = to_half8(dequantize_chunk(weight, chunks[i]));
    }
}

template <Epilogue EPILOGUE, bool IS_QUANTIZED>
INLINE void gemv(const GemvParams& params) {
    // Every epilogue except RESIDUAL normalizes its input and computes pairs of outputs.
    constexpr bool IS_PAIRED = EPILOGUE != RESIDUAL;
    // A thread holds CHUNK_COUNT chunks of 8 input features, which are 32 features apart.
    constexpr int CHUNK_COUNT = IS_PAIRED ? 4 : 8;
    __shared__ float4 warp_sums[MAX_WARPS][WARP_SIZE];
    __shared__ float warp_square_sums[MAX_WARPS][MAX_TOKENS];
    const int warp = threadIdx.x / WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE;
    // `groupID` and `threadID_in_group` of PTX's mma fragment layout. A group loads one weight row and one token.
    const int group = lane / 4;
    const int lane_in_group = lane % 4;
    const LayerDescriptor& layer = *reinterpret_cast<const LayerDescriptor*>(params.weight);
    const int block = int(blockIdx.x) - (IS_QUANTIZED ? LORA_A_BLOCK_COUNT : 0);
    launch_dependents();
    if (IS_QUANTIZED && block < 0) return apply_lora_a(params, layer);

    // A work item is one output, or the two that the epilogue combines: a rotary pair, or gate and up.
    const int item_count = IS_PAIRED ? (params.out_features + 1) / 2 : params.out_features;
    const int item = min(block * 8 + group, item_count - 1);
    const int pair_stride = EPILOGUE == QKV_ROPE ? params.head_dim / 2 : item_count;
    const int first_output = item / pair_stride * 2 * pair_stride + item % pair_stride;
    const int second_output = min(first_output + pair_stride, params.out_features - 1);
    const int column = warp * CHUNK_COUNT * 32 + lane_in_group * 8;
    uint4 first_weights[CHUNK_COUNT] = {};
    uint4 second_weights[CHUNK_COUNT] = {};
    const bool has_lora = IS_QUANTIZED && layer.total_rank;
    if (IS_QUANTIZED) {
        load_quantized_weights(first_weights, layer, first_output, column, params.in_features);
        if (IS_PAIRED) load_quantized_weights(second_weights, layer, second_output, column, params.in_features);
    } else {
        UNROLL for (int i = 0; i < CHUNK_COUNT; i++) {
            if (column + i * 32 >= params.in_features) continue;
            first_weights[i] = load_streaming(params.weight + i64(first_output) * params.in_features + column + i * 32);
            if (IS_PAIRED) {
                second_weights[i] =
                    load_streaming(params.weight + i64(second_output) * params.in_features + column + i * 32);
            }
        }
    }
    // The norm weight is folded into the weights and the inverse RMS into the sums, so `x` needs no separate pass.
    if (IS_PAIRED) {
        UNROLL for (int i = 0; i < CHUNK_COUNT; i++) {
            if (column + i * 32 >= params.in_features) continue;
            const uint4 norm_weights = load_half8(params.norm_weight + column + i * 32);
            multiply_half8(first_weights[i], norm_weights);
            multiply_half8(second_weights[i], norm_weights);
        }
    }
    const float first_bias = params.bias ? to_float(params.bias[first_output]) : 0;
    const float second_bias = params.bias ? to_float(params.bias[second_output]) : 0;
    wait_for_dependencies();

    // Each thread of warp 0 runs the epilogue for two tokens. Its operands are loaded first, to overlap the matmul.
    half* const output = static_cast<half*>(params.output);
    half residuals[2] = {};
    half cosines[2] = {};
    half sines[2] = {};
    UNROLL for (int i = 0; i < 2; i++) {
        const int token = 2 * lane_in_group + i;
        if (warp != 0 || token >= params.token_count) continue;
        if (EPILOGUE == RESIDUAL) residuals[i] = output[token * params.out_features + first_output];
        if (EPILOGUE == QKV_ROPE) {
            const half* cos_sin = params.cos_sin + token * 2 * params.head_dim + item % pair_stride;
            cosines[i] = cos_sin[0];
            sines[i] = cos_sin[3 * pair_stride];
        }
    }

    uint4 inputs[CHUNK_COUNT] = {};
    UNROLL for (int i = 0; i < CHUNK_COUNT; i++) {
        if (group < params.token_count && column + i * 32 < params.in_features) {
            inputs[i] = load_half8(params.x + group * params.in_features + column + i * 32);
        }
    }
    float4 accumulator = {};
    float square_sum = 0;
    UNROLL for (int i = 0; i < CHUNK_COUNT; i++) {
        mma_half8(accumulator, first_weights[i], second_weights[i], inputs[i]);
        if (IS_PAIRED) square_sum += dot(to_float8(inputs[i]), to_float8(inputs[i]));
    }
    if (has_lora) apply_lora_b(accumulator, params, layer, first_output, second_output);
    warp_sums[warp][lane] = accumulator;
    if (IS_PAIRED) warp_square_sums[warp][group] = warp_reduce_sum<4>(square_sum);
    __syncthreads();
    if (warp != 0 || block * 8 + group >= item_count) return;

    // Reduce across warps.
    float first_sums[2] = {};
    float second_sums[2] = {};
    float square_sums[2] = {};
    UNROLL_4 for (int w = 0; w < blockDim.x / WARP_SIZE; w++) {
        const float4 partial_sums = warp_sums[w][lane];
        first_sums[0] += partial_sums.x;
        first_sums[1] += partial_sums.y;
        second_sums[0] += partial_sums.z;
        second_sums[1] += partial_sums.w;
        if (IS_PAIRED) {
            square_sums[0] += warp_square_sums[w][2 * lane_in_group];
            square_sums[1] += warp_square_sums[w][2 * lane_in_group + 1];
        }
    }

    UNROLL for (int i = 0; i < 2; i++) {
        const int token = 2 * lane_in_group + i;
        const int token_offset = token * params.out_features;
        if (token >= params.token_count) continue;
        const float inverse_rms = IS_PAIRED ? rsqrtf(square_sums[i] / params.in_features + params.eps) : 1;
        const float first = first_sums[i] * inverse_rms + first_bias;
        const float second = second_sums[i] * inverse_rms + second_bias;
        if (EPILOGUE == RESIDUAL) output[token_offset + first_output] = to_half(to_float(residuals[i]) + first);
        if (EPILOGUE == SWIGLU) output[token * item_count + first_output] = to_half(silu_and_mul(first, second));
        if (EPILOGUE == LOGITS) {
            static_cast<float*>(params.output)[token_offset + first_output] = first;
            static_cast<float*>(params.output)[token_offset + second_output] = second;
        }
        if (EPILOGUE == QKV_ROPE) {
            const bool is_rotary_head = item / pair_stride < params.rotary_head_count;
            const float cosine = is_rotary_head ? to_float(cosines[i]) : 1;
            const float sine = is_rotary_head ? to_float(sines[i]) : 0;
            output[token_offset + first_output] = to_half(first * cosine - second * sine);
            output[token_offset + second_output] = to_half(second * cosine + first * sine);
        }
    }
}

#define DEFINE_GEMV(name, epilogue, is_quantized)                                                                  \
    KERNEL(MAX_WARPS * WARP_SIZE)                                                                                  \
    name(const half* x, const half* weight, const half* norm_weight, const half* bias, const half* cos_sin,        \
         void* output, i64 token_count, i64 in_features, i64 out_features, i64 head_dim, i64 rotary_head_count,    \
         double eps) {                                                                                             \
        gemv<epilogue, is_quantized>({x, weight, norm_weight, bias, cos_sin, output, int(token_count),             \
                                      int(in_features), int(out_features), int(head_dim), int(rotary_head_count),  \
                                      float(eps)});                                                                \
    }

DEFINE_GEMV(gemv_qkv_rope, QKV_ROPE, false)
DEFINE_GEMV(gemv_swiglu, SWIGLU, false)
DEFINE_GEMV(gemv_residual, RESIDUAL, false)
DEFINE_GEMV(gemv_logits, LOGITS, false)
DEFINE_GEMV(quantized_gemv_qkv_rope, QKV_ROPE, true)
DEFINE_GEMV(quantized_gemv_swiglu, SWIGLU, true)
DEFINE_GEMV(quantized_gemv_residual, RESIDUAL, true)
