// Merges an adapter stack in one launch: active = base + Σ scale · lora_b @ lora_a for every target, accumulated in
// float32 and rounded once, as `round_stochastically_` does. The grid is [blocks per target, targets].

constexpr unsigned KEPT_BITS_MASK = BFLOAT16 ? 0xffff0000u : 0xffffe000u;
constexpr float MAX_HALF = BFLOAT16 ? 3.3895313892515355e38f : 65504.0f;

struct MergeTarget {
    half* active;
    const half* base;
    i64 row_count;
    i64 column_count;
};

struct LoraFactors {
    const float* lora_b;
    const float* lora_a;
    i64 rank;  // 0 if the adapter does not modify this target
    double scale;
};

// `factor_table` is [targets, adapter_count]. `*has_overflow` is set to 1 if a merged weight is not finite.
KERNEL(TILE_THREAD_COUNT, 2)
merge(const MergeTarget* targets, const LoraFactors* factor_table, i64 adapter_count, const unsigned* dither,
      i64 dither_period, int* has_overflow) {
    __shared__ __align__(16) float lora_b_tile[RANK_TILE_SIZE][TILE_SIZE + 4];
    __shared__ __align__(16) float lora_a_tile[RANK_TILE_SIZE][TILE_SIZE];
    wait_for_dependencies();
    const MergeTarget target = targets[blockIdx.y];
    const int row_count = target.row_count;
    const int column_count = target.column_count;
    const int tiles_per_row = (column_count + TILE_SIZE - 1) / TILE_SIZE;
    const int thread_row = threadIdx.x / 16 * 8;
    const int thread_column = threadIdx.x % 16 * 8;
    for (int tile = blockIdx.x; tile / tiles_per_row * TILE_SIZE < row_count; tile += gridDim.x) {
        const int tile_row = tile / tiles_per_row * TILE_SIZE;
        const int tile_column = tile % tiles_per_row * TILE_SIZE;
        const i64 thread_offset = i64(tile_row + thread_row) * column_count + tile_column + thread_column;
        const int valid_row_count = tile_column + thread_column < column_count ? row_count - tile_row - thread_row : 0;
        Float8 accumulators[8] = {};
        UNROLL for (int r = 0; r < 8; r++) {
            if (r < valid_row_count) accumulators[r] = load_float8(target.base + thread_offset + r * column_count);
        }

        for (int adapter = 0; adapter < adapter_count; adapter++) {
            const LoraFactors factors = factor_table[blockIdx.y * adapter_count + adapter];
            const int rank = factors.rank;
            const float scale = factors.scale;
            for (int rank_start = 0; rank_start < rank; rank_start += RANK_TILE_SIZE) {
                __syncthreads();
                UNROLL for (int pass = 0; pass < TILE_SIZE * RANK_TILE_SIZE / TILE_THREAD_COUNT; pass++) {
                    const int index = pass * TILE_THREAD_COUNT + threadIdx.x;
                    const int b_row = index / RANK_TILE_SIZE;
                    const int b_rank = index % RANK_TILE_SIZE;
                    const int a_rank = index / TILE_SIZE;
                    const int a_column = index % TILE_SIZE;
                    const bool is_b_valid = tile_row + b_row < row_count && rank_start + b_rank < rank;
                    const bool is_a_valid = tile_column + a_column < column_count && rank_start + a_rank < rank;
                    lora_b_tile[b_rank][b_row] =
                        is_b_valid ? scale * __ldg(factors.lora_b + (tile_row + b_row) * rank + rank_start + b_rank)
                                   : 0;
                    lora_a_tile[a_rank][a_column] =
                        is_a_valid
                            ? __ldg(factors.lora_a + (rank_start + a_rank) * column_count + tile_column + a_column)
                            : 0;
                }
                __syncthreads();
                accumulate_lora_tile(accumulators, lora_b_tile, lora_a_tile, thread_row, thread_column);
            }
        }

        UNROLL for (int r = 0; r < 8; r++) {
            if (r >= valid_row_count) continue;
            const i64 offset = thread_offset + r * column_count;
            const unsigned* row_dither = dither + offset % dither_period;  // the table has more than one period
            UNROLL for (int c = 0; c < 8; c++) {
                float& value = accumulators[r].at[c];
                if (!(fabsf(value) <= MAX_HALF)) *has_overflow = 1;
                value = __uint_as_float((__float_as_uint(value) + __ldg(row_dither + c)) & KEPT_BITS_MASK);
            }
            store_float8(target.active + offset, accumulators[r]);
        }
    }
}
