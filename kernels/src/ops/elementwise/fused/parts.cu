// Each block adds up all parts of a few COLUMNS of one of the SUMS, in a fixed order.

struct Vector {
    const f32 *parts;
    void *to;
    // `type` is 0 for f32, 1 for bf16 and 2 for f16.
    u32 first_block, type, count, width;
    u64 stride;
};

struct Arguments {
    Vector sums[SUMS];
};

KERNEL(THREADS) sum_parts(const __grid_constant__ Arguments a) {
    u32 which = 0;
    UNROLL for (u32 gap = SUMS / 2; gap > 0; gap /= 2) which += a.sums[which + gap].first_block <= blockIdx.x ? gap : 0;
    const Vector &sum = a.sums[which];
    const u32 column = (blockIdx.x - sum.first_block) * COLUMNS + threadIdx.x % COLUMNS;
    f32 total = 0;
    pdl_wait();
    if (column < sum.width) {
#pragma unroll UNROLLED
        for (u32 part = threadIdx.x / COLUMNS; part < sum.count; part += THREADS / COLUMNS)
            total += sum.parts[part * sum.stride + column];
    }
    UNROLL for (int gap = 16; gap >= COLUMNS; gap /= 2) total += __shfl_xor_sync(0xFFFFFFFF, total, gap);
    constexpr int GROUP = COLUMNS > 32 ? COLUMNS : 32;
    __shared__ f32 groups[THREADS / GROUP][COLUMNS];
    if (threadIdx.x % GROUP < COLUMNS) groups[threadIdx.x / GROUP][threadIdx.x % GROUP] = total;
    __syncthreads();
    if (threadIdx.x >= COLUMNS || column >= sum.width) return;
    UNROLL for (int group = 1; group < THREADS / GROUP; group++) total += groups[group][threadIdx.x];
    if (sum.type == 0) ((f32 *)sum.to)[column] = total;
    else if (sum.type == 1) ((bf16 *)sum.to)[column] = total;
    else ((f16 *)sum.to)[column] = total;
}
