// Running sums, LANES elements of a row at a time, by doubling steps in shared memory.

KERNEL(THREADS) cumulative_sum(const T *in, T *out, u64 rows, u64 width, u32 reverse) {
    __shared__ Total sums[THREADS];
    const Row row(rows);
    Total carried = 0;
    for (u64 first = 0; first < width; first += LANES) {
        const u64 column = first + row.lane, at = row.index * width + (reverse ? width - 1 - column : column);
        Total sum = column < width ? in[at] : 0;
        for (u32 gap = 1; gap <= LANES; gap *= 2) {
            __syncthreads();
            sums[threadIdx.x] = sum;
            __syncthreads();
            if (row.lane >= gap) sum += sums[threadIdx.x - gap];
        }
        if (column < width && row.is_real) out[at] = carried + sum;
        carried += sums[threadIdx.x - row.lane + LANES - 1];
    }
}
