// The operations between the matmuls of a transformer block, for many tokens. Each makes one pass over its tensor,
// with one block per token.

// One thread per eight values.
template <typename Input>
INLINE void rms_norm(const Input* x, const Input* norm_weight, half* output, int hidden_size, float eps) {
    __shared__ float warp_square_sums[WARP_SIZE];
    const int column = threadIdx.x * 8;
    const int lane = threadIdx.x % WARP_SIZE;
    const i64 offset = i64(blockIdx.x) * hidden_size + column;
    launch_dependents();
    wait_for_dependencies();
    Float8 values = {};
    Float8 norm_weights = {};
    if (column < hidden_size) {
        values = load_float8(x + offset);
        norm_weights = load_float8(norm_weight + column);
    }
    warp_square_sums[threadIdx.x / WARP_SIZE] = warp_reduce_sum<WARP_SIZE>(dot(values, values));
    __syncthreads();
    const float square_sum = warp_reduce_sum<WARP_SIZE>(lane < blockDim.x / WARP_SIZE ? warp_square_sums[lane] : 0);
    const float inverse_rms = rsqrtf(square_sum / hidden_size + eps);
    UNROLL for (int i = 0; i < 8; i++) values.at[i] *= inverse_rms * norm_weights.at[i];
    if (column < hidden_size) store_float8(output + offset, values);
}

KERNEL(1024) rms_norm_half(const half* x, const half* norm_weight, half* output, i64 hidden_size, double eps) {
    rms_norm(x, norm_weight, output, hidden_size, eps);
}

KERNEL(1024) rms_norm_float(const float* x, const float* norm_weight, half* output, i64 hidden_size, double eps) {
    rms_norm(x, norm_weight, output, hidden_size, eps);
}

// Loads four values from each of two addresses.
INLINE Float8 load_half4_pair(const half* first, const half* second) {
    const uint2 low = *reinterpret_cast<const uint2*>(first);
    const uint2 high = *reinterpret_cast<const uint2*>(second);
    return to_float8(uint4{low.x, low.y, high.x, high.y});
}

// Applies RoPE in place to the first `rotary_head_count` heads of each token. A work item is four channel pairs.
KERNEL(256) apply_rope(half* qkv, const half* cos_sin, i64 total_head_count, i64 rotary_head_count, i64 head_dim_i64) {
    const int head_dim = head_dim_i64;
    const int pair_stride = head_dim / 2;
    const int items_per_head = head_dim / 8;
    launch_dependents();
    wait_for_dependencies();
    for (int item = threadIdx.x; item < int(rotary_head_count) * items_per_head; item += blockDim.x) {
        const int channel = item % items_per_head * 4;
        half* const first = qkv + (blockIdx.x * total_head_count + item / items_per_head) * head_dim + channel;
        const half* const cosines = cos_sin + blockIdx.x * 2 * head_dim_i64 + channel;
        const Float8 pairs = load_half4_pair(first, first + pair_stride);
        const Float8 factors = load_half4_pair(cosines, cosines + 3 * pair_stride);  // four cosines, four sines
        Float8 rotated;
        UNROLL for (int i = 0; i < 4; i++) {
            rotated.at[i] = pairs.at[i] * factors.at[i] - pairs.at[i + 4] * factors.at[i + 4];
            rotated.at[i + 4] = pairs.at[i + 4] * factors.at[i] + pairs.at[i] * factors.at[i + 4];
        }
        const uint4 packed = to_half8(rotated);
        *reinterpret_cast<uint2*>(first) = {packed.x, packed.y};
        *reinterpret_cast<uint2*>(first + pair_stride) = {packed.z, packed.w};
    }
}

KERNEL(256) swiglu(const half* gate_up, half* output, i64 intermediate_size) {
    const half* const row = gate_up + blockIdx.x * 2 * intermediate_size;
    launch_dependents();
    wait_for_dependencies();
    for (int column = threadIdx.x * 8; column < intermediate_size; column += blockDim.x * 8) {
        Float8 values = load_float8(row + column);
        const Float8 up = load_float8(row + intermediate_size + column);
        UNROLL for (int i = 0; i < 8; i++) values.at[i] = silu_and_mul(values.at[i], up.at[i]);
        store_float8(output + blockIdx.x * intermediate_size + column, values);
    }
}
