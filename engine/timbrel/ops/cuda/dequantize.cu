// Dequantizes a layer for a cuBLAS matmul with many tokens. The adapter deltas are added in float32 and the sum is
// rounded once. The grid is [column tiles, row tiles, shards].

KERNEL(TILE_THREAD_COUNT, 2) dequantize(const LayerDescriptor* layer, half* output) {
    __shared__ __align__(16) float lora_b_tile[RANK_TILE_SIZE][TILE_SIZE + 4];
    __shared__ __align__(16) float lora_a_tile[RANK_TILE_SIZE][TILE_SIZE];
    wait_for_dependencies();
    const ShardDescriptor& shard = layer->shards[blockIdx.z];
    const QuantizedTensor weight = shard.weight;
    const int row_count = shard.row_count;
    const int column_count = weight.column_count;
    const int tile_row = blockIdx.y * TILE_SIZE;
    const int tile_column = blockIdx.x * TILE_SIZE;
    const int thread_row = threadIdx.x / 16 * 8;
    const int thread_column = threadIdx.x % 16 * 8;
    const int column = min(tile_column + thread_column, column_count - 8);
    if (tile_row >= row_count) return;

    Float8 accumulators[8];
    if (weight.permutation || shard.dense_delta.codes) {
        UNROLL for (int r = 0; r < 8; r++) {
            accumulators[r] = load_values_slow_path(shard, min(tile_row + thread_row + r, row_count - 1), column);
        }
    } else {
        QuantizedChunk chunks[8];
        UNROLL for (int r = 0; r < 8; r++) {
            chunks[r] = load_chunk(weight, min(tile_row + thread_row + r, row_count - 1), column);
        }
        UNROLL for (int r = 0; r < 8; r++) accumulators[r] = dequantize_chunk(weight, chunks[r]);
    }

    for (int rank_start = 0; rank_start < shard.lora_b.column_count; rank_start += RANK_TILE_SIZE) {
        const int b_row = threadIdx.x / 2;
        const int b_rank = threadIdx.x % 2 * 8;
        const int a_rank = threadIdx.x / 16;
        const Float8 lora_b =
            load_adapter_values(shard.lora_b, min(tile_row + b_row, row_count - 1), rank_start + b_rank);
        const Float8 lora_a = load_adapter_values(layer->lora_a, shard.rank_offset + rank_start + a_rank, column);
        __syncthreads();
        UNROLL for (int i = 0; i < 8; i++) {
            lora_b_tile[b_rank + i][b_row] = lora_b.at[i];
            lora_a_tile[a_rank][thread_column + i] = lora_a.at[i];
        }
        __syncthreads();
        accumulate_lora_tile(accumulators, lora_b_tile, lora_a_tile, thread_row, thread_column);
    }

    UNROLL for (int r = 0; r < 8; r++) {
        if (tile_row + thread_row + r < row_count && tile_column + thread_column < column_count) {
            store_float8(output + (shard.row_offset + tile_row + thread_row + r) * column_count + column,
                         accumulators[r]);
        }
    }
}
