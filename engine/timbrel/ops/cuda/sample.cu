// Samples the next token of each slot and advances the slot: `DecodeBatch.sample_and_advance` in one kernel, with one
// block per slot. A candidate is a logit and its index packed into one integer, so candidates are unique and are
// ordered by a single comparison.

constexpr int THREAD_COUNT = 1024;
constexpr int LOGITS_PER_THREAD = 20;
constexpr int MAX_TOP_K = WARP_SIZE;

INLINE u64 pack_candidate(float logit, int index) {
    const unsigned bits = __float_as_uint(logit);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~unsigned(index);
}

INLINE float unpack_logit(u64 candidate) {
    const unsigned bits = candidate >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

struct TopKSelector {
    u64 candidates[THREAD_COUNT];
    u64 top[MAX_TOP_K];
    int candidate_count;

    INLINE void push(u64 candidate) { candidates[atomicAdd(&candidate_count, 1)] = candidate; }

    // Sorts the `k` largest candidates into `top`, clears the candidates, and returns the k-th largest.
    INLINE u64 select(int k) {
        __syncthreads();
        if (threadIdx.x < candidate_count) {
            const u64 candidate = candidates[threadIdx.x];
            int rank = 0;
            for (int i = 0; i < candidate_count; i++) rank += candidates[i] > candidate;
            if (rank < k) top[rank] = candidate;
        }
        __syncthreads();
        const u64 kth_largest = top[k - 1];
        if (threadIdx.x == 0) candidate_count = 0;
        __syncthreads();
        return kth_largest;
    }
};

KERNEL(THREAD_COUNT)
sample(const float* logits, const i64* allowed_token_ids, const bool* is_stop_token, bool* seen_mask,
       const float* uniforms, i64* sampled_ids, i64* input_ids, i64* positions, i64* end_positions,
       const i64* min_stop_positions, i64 logit_count, i64 capacity, i64 top_k, double top_p, double temperature,
       double repetition_penalty) {
    __shared__ TopKSelector selector;
    const int slot = blockIdx.x;
    const int k = top_k;
    const float penalty = repetition_penalty;
    if (threadIdx.x == 0) selector.candidate_count = 0;
    launch_dependents();
    wait_for_dependencies();
    const i64 position = positions[slot];
    if (position >= end_positions[slot]) return;
    const bool is_stop_banned = position < min_stop_positions[slot];

    float thread_logits[LOGITS_PER_THREAD];
    u64 thread_max = 0;
    UNROLL for (int i = 0; i < LOGITS_PER_THREAD; i++) {
        const int index = i * THREAD_COUNT + threadIdx.x;
        const int clamped_index = min(index, int(logit_count) - 1);
        const float logit = logits[slot * logit_count + clamped_index];
        const bool is_repeated = seen_mask[slot * logit_count + clamped_index];
        const bool is_stop = is_stop_token[clamped_index];
        thread_logits[i] = is_repeated ? (logit > 0 ? __fdividef(logit, penalty) : logit * penalty) : logit;
        if ((index != clamped_index) | (is_stop & is_stop_banned)) thread_logits[i] = NEGATIVE_INFINITY;
        thread_max = max(thread_max, pack_candidate(thread_logits[i], index));
    }
    u64 warp_max = thread_max;
    UNROLL for (int offset = WARP_SIZE / 2; offset; offset /= 2) {
        warp_max = max(warp_max, __shfl_xor_sync(FULL_WARP_MASK, warp_max, offset));
    }
    __syncthreads();

    // The k-th largest of any subset is a lower bound for the top k. Selecting among the warp maxima, then the thread
    // maxima, then all logits, each filtered by the previous bound, keeps every round short.
    if (thread_max == warp_max) selector.push(thread_max);
    u64 lower_bound = selector.select(k);
    if (thread_max >= lower_bound) selector.push(thread_max);
    lower_bound = selector.select(k);
    if (thread_max >= lower_bound) {
        UNROLL for (int i = 0; i < LOGITS_PER_THREAD; i++) {
            const u64 candidate = pack_candidate(thread_logits[i], i * THREAD_COUNT + threadIdx.x);
            if (candidate >= lower_bound) selector.push(candidate);
        }
    }
    selector.select(k);
    if (threadIdx.x >= WARP_SIZE) return;

    // Warp 0 computes the softmax, the top-p cutoff and the inverse CDF, with one lane per candidate.
    const int rank = threadIdx.x;
    float prob =
        rank < k ? expf((unpack_logit(selector.top[rank]) - unpack_logit(selector.top[0])) / float(temperature)) : 0;
    prob /= warp_reduce_sum<WARP_SIZE>(prob);
    float cumulative_prob = prob;
    UNROLL for (int offset = 1; offset < WARP_SIZE; offset *= 2) {
        const float preceding_sum = __shfl_up_sync(FULL_WARP_MASK, cumulative_prob, offset);
        if (rank >= offset) cumulative_prob += preceding_sum;
    }
    const int nucleus_size =
        max(1, __popc(__ballot_sync(FULL_WARP_MASK, prob > 0 && cumulative_prob - prob < float(top_p))));
    const float threshold =
        uniforms[slot * capacity + position] * __shfl_sync(FULL_WARP_MASK, cumulative_prob, nucleus_size - 1);
    const int sampled_rank =
        __popc(__ballot_sync(FULL_WARP_MASK, rank < nucleus_size - 1 && cumulative_prob < threshold));
    if (rank != 0) return;

    const int index = min(~unsigned(selector.top[sampled_rank]), unsigned(logit_count) - 1);
    seen_mask[slot * logit_count + index] = true;
    const i64 token_id = allowed_token_ids[index];
    input_ids[slot] = token_id;
    sampled_ids[slot * capacity + position] = token_id;
    positions[slot] = position + 1;
    if (is_stop_token[index]) end_positions[slot] = position + 1;
}
