// Bitonic sort. A stage merges pairs of sorted spans into spans of `span` keys, which rise and fall by
// turns; those of a whole row all rise. Each step of a stage orders the keys that are `gap` apart.

INLINE u64 lower_of_pair(u64 pair, u64 gap) { return 2 * pair - (pair & (gap - 1)); }

INLINE void order(u64 *lower, u64 gap, u64 position, u64 span, u64 row_len) {
    const bool rising = span == row_len || (position & span) == 0;
    const u64 a = lower[0], b = lower[gap];
    if ((a > b) == rising) lower[0] = b, lower[gap] = a;
}

// The steps of the stages from `first_span` to `last_span` whose gaps lie within a tile.
KERNEL(TILE / 2) sort_in_tiles(u64 *keys, u64 total, u64 row_len, u64 first_span, u64 last_span) {
    __shared__ u64 tile[TILE];
    const u64 start = (u64)blockIdx.x * TILE;
    for (u32 at = threadIdx.x; at < TILE; at += TILE / 2) tile[at] = start + at < total ? keys[start + at] : 0;
    for (u64 span = first_span; span <= last_span; span *= 2) {
        for (u32 gap = Min()(span, (u64)TILE) / 2; gap > 0; gap /= 2) {
            __syncthreads();
            const u32 lower = lower_of_pair(threadIdx.x, gap);
            order(tile + lower, gap, start + lower, span, row_len);
        }
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < TILE && start + at < total; at += TILE / 2) keys[start + at] = tile[at];
}

KERNEL(256) sort_across_tiles(u64 *keys, u64 total, u64 row_len, u64 span, u64 gap) {
    const u64 lower = lower_of_pair(thread_index(), gap);
    if (lower < total) order(keys + lower, gap, lower, span, row_len);
}
