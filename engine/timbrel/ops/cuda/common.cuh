// Types and helpers shared by every kernel. No CUDA header is included, because users have no CUDA toolkit.
// The BFLOAT16 macro selects whether `half` is bfloat16 or float16.

typedef unsigned short half;
typedef unsigned long long u64;
typedef long long i64;

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")
#define FULL_WARP_MASK 0xffffffffu
#define NEGATIVE_INFINITY __uint_as_float(0xff800000u)

constexpr int WARP_SIZE = 32;

#if BFLOAT16
#define PTX_HALF "bf16"
INLINE float to_float(half value) { return __uint_as_float(unsigned(value) << 16); }
#else
#define PTX_HALF "f16"
INLINE float to_float(half value) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
    return result;
}
#endif

INLINE half to_half(float value) {
    half result;
    asm("cvt.rn." PTX_HALF ".f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
}

INLINE unsigned to_half2(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn." PTX_HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return to_half(low) | unsigned(to_half(high)) << 16;
#endif
}

// Eight consecutive values. As `half`, they are one 16-byte access, which is held in a uint4.
struct Float8 {
    float at[8];
};

INLINE Float8 to_float8(uint4 packed) {
    const unsigned pairs[4] = {packed.x, packed.y, packed.z, packed.w};
    Float8 result;
    UNROLL for (int i = 0; i < 8; i++) result.at[i] = to_float(half(pairs[i / 2] >> (i % 2 * 16)));
    return result;
}

INLINE uint4 to_half8(const Float8& vector) {
    const float* v = vector.at;
    return {to_half2(v[0], v[1]), to_half2(v[2], v[3]), to_half2(v[4], v[5]), to_half2(v[6], v[7])};
}

INLINE uint4 load_half8(const half* source) { return *reinterpret_cast<const uint4*>(source); }
INLINE void store_half8(half* destination, uint4 packed) { *reinterpret_cast<uint4*>(destination) = packed; }
INLINE Float8 load_float8(const half* source) { return to_float8(load_half8(source)); }
INLINE void store_float8(half* destination, const Float8& vector) { store_half8(destination, to_half8(vector)); }

INLINE Float8 load_float8(const float* source) {
    const float4 low = reinterpret_cast<const float4*>(source)[0];
    const float4 high = reinterpret_cast<const float4*>(source)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

INLINE float dot(const Float8& a, const Float8& b) {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; i++) sum += a.at[i] * b.at[i];
    return sum;
}

// Sums `value` over each aligned group of LANE_COUNT lanes. Every lane of the group receives the sum.
template <int LANE_COUNT>
INLINE float warp_reduce_sum(float value) {
    UNROLL for (int offset = LANE_COUNT / 2; offset; offset /= 2) {
        value += __shfl_xor_sync(FULL_WARP_MASK, value, offset);
    }
    return value;
}

// Tiling for adding lora_b @ lora_a to a matrix: a block of 256 threads computes a TILE_SIZE × TILE_SIZE tile, and
// each thread 8 × 8 elements of it. The factors pass through shared memory, RANK_TILE_SIZE ranks at a time.
constexpr int TILE_SIZE = 128;
constexpr int RANK_TILE_SIZE = 16;
constexpr int TILE_THREAD_COUNT = 256;

INLINE void accumulate_lora_tile(Float8 (&accumulators)[8], const float (*lora_b_tile)[TILE_SIZE + 4],
                                 const float (*lora_a_tile)[TILE_SIZE], int row, int column) {
    UNROLL_4 for (int rank = 0; rank < RANK_TILE_SIZE; rank++) {
        const Float8 lora_b = load_float8(&lora_b_tile[rank][row]);
        const Float8 lora_a = load_float8(&lora_a_tile[rank][column]);
        UNROLL for (int r = 0; r < 8; r++) {
            UNROLL for (int c = 0; c < 8; c++) accumulators[r].at[c] += lora_b.at[r] * lora_a.at[c];
        }
    }
}

INLINE float silu_and_mul(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

// Programmatic dependent launch: from compute capability 9.0, a kernel may start while earlier kernels still run.
// Every thread must reach `wait_for_dependencies`, and before that may read only memory that no kernel writes.
INLINE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_dependencies() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
