// For kernels that sum the rows of a tall matrix with COLUMNS columns, each of which may hold several
// values. A block takes SIDE_BY_SIDE columns, and the rows are dealt out in turn to its lanes and to the
// parts along blockIdx.y. A second kernel joins the parts.

constexpr int LANES = THREADS / SIDE_BY_SIDE;

struct Column {
    u64 index, first_row, row_step;
    // Threads past the last column repeat it and write nothing, since all must join each sum.
    bool writes;

    INLINE Column() {
        u64 own = (u64)blockIdx.x * SIDE_BY_SIDE + threadIdx.x % SIDE_BY_SIDE;
        writes = own < COLUMNS && threadIdx.x < SIDE_BY_SIDE;
        index = own < COLUMNS ? own : COLUMNS - 1;
        first_row = blockIdx.y * LANES + threadIdx.x / SIDE_BY_SIDE;
        row_step = gridDim.y * LANES;
    }
};

// Sums each value over the block's lanes in a fixed order, and gives all of them the results.
template <int N> INLINE void sum_lanes(f32 (&values)[N]) {
    constexpr int WARPS = THREADS / 32;
    __shared__ f32 sums[WARPS][N * SIDE_BY_SIDE];
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) {
        UNROLL for (int gap = 16; gap >= SIDE_BY_SIDE; gap /= 2)
            values[i] += __shfl_xor_sync(0xFFFFFFFF, values[i], gap);
        if (threadIdx.x % 32 < SIDE_BY_SIDE) sums[threadIdx.x / 32][i * SIDE_BY_SIDE + threadIdx.x % 32] = values[i];
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < N * SIDE_BY_SIDE; slot += THREADS) {
        f32 sum = sums[0][slot];
        UNROLL for (int warp = 1; warp < WARPS; warp++) sum += sums[warp][slot];
        sums[0][slot] = sum;
    }
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) values[i] = sums[0][i * SIDE_BY_SIDE + threadIdx.x % SIDE_BY_SIDE];
}
