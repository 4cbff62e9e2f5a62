// Causal attention of new tokens over their slot of the KV cache, to which their keys and values are also written.
// The grid is [query heads, new tokens per slot, slots]. Eight threads share a key, 8 channels each, and keep an online
// softmax over their keys.

constexpr int MAX_HEAD_DIM = 64;
constexpr int WARP_COUNT = 16;
constexpr int KEYS_PER_LOAD = WARP_COUNT * 4;
constexpr int LOADS_IN_FLIGHT = 4;

KERNEL(WARP_COUNT * WARP_SIZE)
decode_attention(const half* qkv, half* layer_cache, const i64* start_positions, half* output, i64 slot_length,
                 i64 num_kv_heads, i64 head_dim_i64) {
    __shared__ float warp_max_scores[WARP_COUNT];
    __shared__ float warp_exp_sums[WARP_COUNT];
    __shared__ float warp_accumulators[WARP_COUNT][MAX_HEAD_DIM];
    const int head_dim = head_dim_i64;
    const int head = blockIdx.x;
    const int num_heads = gridDim.x;
    const int token = blockIdx.y;
    const int slot = blockIdx.z;
    const int warp = threadIdx.x / WARP_SIZE;
    const int channel = threadIdx.x % 8 * 8;
    const int queries_per_kv = num_heads / int(num_kv_heads);
    const int value_offset = num_kv_heads * head_dim;  // a cache entry holds its keys and then its values
    const int cache_stride = 2 * value_offset;
    const int qkv_stride = num_heads * head_dim + cache_stride;
    const int key_offset = head / queries_per_kv * head_dim + channel;
    const bool is_active = channel < head_dim;
    half* const cached_keys = layer_cache + slot * slot_length * cache_stride + key_offset;
    const half* const slot_qkv = qkv + i64(slot) * gridDim.y * qkv_stride;
    const half* const new_keys = slot_qkv + num_heads * head_dim + key_offset;
    launch_dependents();
    // The weights have evicted the KV cache from L2 since the previous token. The start position may still be stale
    // here, which only makes the prefetch less effective.
    if (gridDim.y == 1 && head % queries_per_kv == 0) {
        const int prefetch_length = min(*const_cast<const volatile i64*>(start_positions + slot), slot_length);
        for (int i = threadIdx.x; i < 2 * prefetch_length; i += blockDim.x) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(cached_keys - channel + i64(i) * value_offset));
        }
    }
    wait_for_dependencies();

    const int start_position = start_positions[slot];
    const int key_count = start_position + token + 1;
    const Float8 query = is_active ? load_float8(slot_qkv + token * qkv_stride + head * head_dim + channel) : Float8{};
    const float scale = rsqrtf(head_dim);
    float max_score = -1e30f;
    float exp_sum = 0;
    Float8 accumulator = {};
    for (int key_start = 0; key_start < key_count; key_start += KEYS_PER_LOAD * LOADS_IN_FLIGHT) {
        uint4 keys[LOADS_IN_FLIGHT] = {};
        uint4 values[LOADS_IN_FLIGHT] = {};
        UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            const int position = key_start + i * KEYS_PER_LOAD + threadIdx.x / 8;
            const half* entry = position < start_position ? cached_keys + i64(position) * cache_stride
                                                          : new_keys + (position - start_position) * qkv_stride;
            if (is_active && position < key_count) {
                keys[i] = load_half8(entry);
                values[i] = load_half8(entry + value_offset);
            }
        }

        float scores[LOADS_IN_FLIGHT];
        float new_max_score = max_score;
        UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            const int position = key_start + i * KEYS_PER_LOAD + threadIdx.x / 8;
            const float score = warp_reduce_sum<8>(dot(query, to_float8(keys[i]))) * scale;
            scores[i] = position < key_count ? score : NEGATIVE_INFINITY;
            new_max_score = fmaxf(new_max_score, scores[i]);
            if (is_active && position == key_count - 1 && head % queries_per_kv == 0) {
                store_half8(cached_keys + i64(position) * cache_stride, keys[i]);
                store_half8(cached_keys + i64(position) * cache_stride + value_offset, values[i]);
            }
        }

        // The whole warp uses one maximum, so that its partial results can be summed without rescaling.
        new_max_score = fmaxf(new_max_score, __shfl_xor_sync(FULL_WARP_MASK, new_max_score, 8));
        new_max_score = fmaxf(new_max_score, __shfl_xor_sync(FULL_WARP_MASK, new_max_score, 16));
        const float rescale_factor = __expf(max_score - new_max_score);
        max_score = new_max_score;
        exp_sum *= rescale_factor;
        UNROLL for (int c = 0; c < 8; c++) accumulator.at[c] *= rescale_factor;
        UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            const float weight = __expf(scores[i] - max_score);
            const Float8 value = to_float8(values[i]);
            exp_sum += weight;
            UNROLL for (int c = 0; c < 8; c++) accumulator.at[c] += weight * value.at[c];
        }
    }

    // Reduce within each warp.
    UNROLL for (int offset = 8; offset < WARP_SIZE; offset *= 2) {
        exp_sum += __shfl_xor_sync(FULL_WARP_MASK, exp_sum, offset);
        UNROLL for (int c = 0; c < 8; c++) {
            accumulator.at[c] += __shfl_xor_sync(FULL_WARP_MASK, accumulator.at[c], offset);
        }
    }
    if (threadIdx.x % WARP_SIZE < 8) {
        warp_max_scores[warp] = max_score;
        warp_exp_sums[warp] = exp_sum;
        UNROLL for (int c = 0; c < 8; c++) warp_accumulators[warp][channel + c] = accumulator.at[c];
    }
    __syncthreads();

    // Reduce across warps, with one thread per channel.
    if (threadIdx.x >= head_dim) return;
    exp_sum = 0;
    float weighted_sum = 0;
    UNROLL for (int w = 0; w < WARP_COUNT; w++) max_score = fmaxf(max_score, warp_max_scores[w]);
    UNROLL for (int w = 0; w < WARP_COUNT; w++) {
        const float weight = __expf(warp_max_scores[w] - max_score);
        exp_sum += weight * warp_exp_sums[w];
        weighted_sum += weight * warp_accumulators[w][threadIdx.x];
    }
    output[((i64(slot) * gridDim.y + token) * num_heads + head) * head_dim + threadIdx.x] =
        to_half(weighted_sum / exp_sum);
}
