// For kernels in which LANES of a block's THREADS work on each row.

struct Row {
    u64 index;
    u32 lane;
    // Threads past the last row repeat it and write nothing, since all must join each reduction.
    bool is_real;

    INLINE Row(u64 rows) {
        u64 own = (u64)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
        is_real = own < rows;
        index = is_real ? own : rows - 1;
        lane = threadIdx.x % LANES;
    }
};
