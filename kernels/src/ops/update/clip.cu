// The norm of many tensors: one sum of squares for each block, joined in a fixed order. The sums are doubles, which
// hold the square of any float.

struct Entry {
    Extent extent;
    const void *values;
};

template <class Wide> INLINE Wide own_squares(const Entry &entry) {
    Wide total = 0;
    for_piece(entry.extent, [&](u64 at, auto width) {
        f32 values[width.VALUE];
        entry.extent.load_gradient(entry.values, at, values);
        UNROLL for (Wide value : values) total += value * value;
    });
    return total;
}

__noinline__ __device__ double wide_squares(const Entry &entry) { return own_squares<double>(entry); }

KERNEL(THREADS) square_pieces(const __grid_constant__ Table<Entry> table, double *partials) {
    const Entry &entry = table.own();
    pdl_wait();
    double total = across<THREADS>(own_squares<f32>(entry), Sum());
    // Doubles are slow on most GPUs, so they are only for a sum that has overflowed.
    if (isinf(total)) total = across<THREADS>(wide_squares(entry), Sum());
    if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

KERNEL(1024) join_pieces(const double *partials, u64 count, double limit, const f32 *factor_at, f32 *clipping, f32 *clipped) {
    double total = 0;
    pdl_wait();
    const double factor = *factor_at;
    for (u64 index = threadIdx.x; index < count; index += 1024) total += partials[index];
    total = across<1024>(total, Sum());
    if (threadIdx.x > 0) return;
    const double norm = sqrt(total) * factor, kept = isfinite(norm) ? fmin(limit / (norm + EPSILON), 1.0) : 1.0;
    *clipping = factor * kept;
    *clipped = norm * kept;
}
