// A block takes ROWS rows of one tile. One that STAYS goes on through more rows, fetching each ahead of time, and
// then writes its part of any column sums.

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) fused_reduction(const __grid_constant__ Params p) {
    const u32 rows = p.words[ADDRESSES], part = blockIdx.x / TILES, within = threadIdx.x / LANES;
    const u32 step = gridDim.x / TILES * ROWS;
    Place at;
    Sums sums = {};
    Fetched next;
    pdl_wait();
    next.read(p, at, min(part * ROWS + within, rows - 1));
    for (u32 first = part * ROWS; first < rows; first += step, at.round++) {
        const Fetched fetched = next;
        if (STAYS && first + step < rows) next.read(p, at, min(first + step + within, rows - 1));
        if (STAYS && AHEAD && first + within + (u64)AHEAD * step < rows) hint(p, at, first + within + AHEAD * step);
        at.has_row = first + within < rows;
        evaluate(p, at, min(first + within, rows - 1), fetched, sums);
        if (!STAYS) return;
    }

    if constexpr (SUMS > 0) {
        f32 *to = (f32 *)p.words[ADDRESSES - 1] + (u64)part * SUMS * WIDTH;
        UNROLL for (int sum = 0; sum < SUMS; sum++) {
            if constexpr (ROWS > 1) {
                __shared__ f32 shared[N][THREADS];
                __syncthreads();
                EACH shared[i][threadIdx.x] = sums[sum][i];
                __syncthreads();
                if (within == 0) for (int row = 1; row < ROWS; row++) EACH sums[sum][i] += shared[i][row * LANES + at.lane];
            }
            PIECES if (within == 0 && at.has_columns(k))
                Piece<f32, true>::write(to + sum * WIDTH + at.columns[k], 1, k, AT_EACH(sums[sum][i]));
        }
    }
}
