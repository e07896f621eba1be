// Each block adds up all parts of some columns of one sum, in a fixed order. ACROSS threads side by side take V columns
// each, and load BATCH parts before they add any.

struct Vector {
    const f32 *parts;
    void *to;
    // `type` is 0 for f32, 1 for bf16 and 2 for f16.
    u32 type, count, width;
    u64 stride;
};

KERNEL(THREADS) sum_parts(const __grid_constant__ Jobs<Vector> jobs) {
    constexpr int COLUMNS = ACROSS * V, DOWN = THREADS / ACROSS;
    u32 block;
    const Vector &sum = jobs.own(block);
    const u32 left = block * COLUMNS, within = threadIdx.x % ACROSS * V;
    const u32 count = left + within < sum.width ? sum.count : 0;
    f32 totals[V] = {};
    pdl_wait();
    _Pragma("unroll 1") for (u32 first = threadIdx.x / ACROSS; first < count; first += BATCH * DOWN) {
        f32 parts[BATCH][V] = {};
        UNROLL for (int i = 0; i < BATCH; i++)
            if (first + i * DOWN < count) load<PASSING>(sum.parts + (first + i * DOWN) * sum.stride + left + within, parts[i]);
        UNROLL for (const auto &part : parts) UNROLL for (int i = 0; i < V; i++) totals[i] += part[i];
    }
    __shared__ f32 warps[THREADS / 32][COLUMNS];
    UNROLL for (int i = 0; i < V; i++) {
        UNROLL for (int gap = 16; gap >= ACROSS; gap /= 2) totals[i] += __shfl_xor_sync(0xFFFFFFFF, totals[i], gap);
        if (threadIdx.x % 32 < ACROSS) warps[threadIdx.x / 32][within + i] = totals[i];
    }
    __syncthreads();
    const u32 column = left + threadIdx.x;
    if (threadIdx.x >= COLUMNS || column >= sum.width) return;
    f32 total = 0;
    UNROLL for (const auto &warp : warps) total += warp[threadIdx.x];
    if (sum.type == 0) ((f32 *)sum.to)[column] = total;
    else if (sum.type == 1) ((bf16 *)sum.to)[column] = total;
    else ((f16 *)sum.to)[column] = total;
}
