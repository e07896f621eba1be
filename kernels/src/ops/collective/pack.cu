// Fills a bucket from many gradients. An entry's extent is its whole slot, of which the gradient gives the start.

struct Entry {
    Extent extent;
    const void *gradient;
    u64 given;
    T *slot;
};

KERNEL(THREADS) pack(const __grid_constant__ Table<Entry> table, const f32 *factor_at) {
    const Entry &entry = table.own();
    const f32 factor = *factor_at;
    const u64 given = factor == 0.0f ? 0 : entry.given;
    for_piece(entry.extent, [&](u64 at, auto width) {
        constexpr int N = width.VALUE;
        f32 values[N] = {};
        if (at + N <= given) {
            entry.extent.load_gradient(entry.gradient, at, values);
        } else {
            UNROLL for (int i = 0; i < N; i++) {
                f32 one[1] = {};
                if (at + i < given) entry.extent.load_gradient(entry.gradient, at + i, one);
                values[i] = one[0];
            }
        }
        UNROLL for (f32 &value : values) value *= factor;
        store(entry.slot + at, values);
    });
}
