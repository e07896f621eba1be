// Each block adds up all parts of a few COLUMNS of the sum at blockIdx.y, in a fixed order.

struct Outputs { void *each[SUMS]; };

KERNEL(THREADS) sum_parts(const f32 *parts, const __grid_constant__ Outputs outputs, u64 count, u64 width) {
    const u64 column = (u64)blockIdx.x * COLUMNS + threadIdx.x % COLUMNS;
    f32 total = 0;
    pdl_wait();
    if (column < width) {
#pragma unroll 4
        for (u64 part = threadIdx.x / COLUMNS; part < count; part += THREADS / COLUMNS)
            total += parts[(part * SUMS + blockIdx.y) * width + column];
    }
    UNROLL for (int gap = 16; gap >= COLUMNS; gap /= 2) total += __shfl_xor_sync(0xFFFFFFFF, total, gap);
    constexpr int GROUP = COLUMNS > 32 ? COLUMNS : 32;
    __shared__ f32 groups[THREADS / GROUP][COLUMNS];
    if (threadIdx.x % GROUP < COLUMNS) groups[threadIdx.x / GROUP][threadIdx.x % GROUP] = total;
    __syncthreads();
    if (threadIdx.x >= COLUMNS || column >= width) return;
    UNROLL for (int group = 1; group < THREADS / GROUP; group++) total += groups[group][threadIdx.x];
    STORE(outputs.each[blockIdx.y], column, total)
}
