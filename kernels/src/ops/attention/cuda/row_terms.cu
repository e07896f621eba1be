// The pass before the backward kernels: it writes each query's RowTerms. A block takes 64 queries of one head, and eight
// lanes take a pair of them.
//
// For the Hopper kernel, whose KEY_TILE is not 0, it also resets the tickets and the counters of dQ's shares, and writes
// the zeros of a dQ tile that will get no share.

struct Arguments {
    Problem problem;
    u32 *counters, *tickets;
};

INLINE f32 dot(uint4 a, uint4 b) {
    const u32 left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
    f32 sum = 0;
    UNROLL for (int i = 0; i < 8; i++) sum += widen(left[i / 2], i % 2) * widen(right[i / 2], i % 2);
    return sum;
}

KERNEL(TERMS_TILE * 4) row_terms(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    // In reverse, so that what the next kernel reads first is still in the L2 cache.
    const u32 block = gridDim.x - 1 - blockIdx.x, tiles = p.padded_queries / TERMS_TILE;
    const int head = block % p.heads, tile = block / p.heads % tiles, batch = block / p.heads / tiles;
    const int first = tile * TERMS_TILE + threadIdx.x / 8 * 2, start = threadIdx.x % 8 * 8;
    pdl_wait();

    uint4 out[2][HEAD / PANEL] = {}, d_out[2][HEAD / PANEL] = {};
    f32 log_sum[2], delta[2] = {0, 0};
    UNROLL for (int i = 0; i < 2; i++) {
        const bool real = first + i < p.queries;
        const float2 stats = real ? p.stats_at(batch, head, first + i) : float2{UNATTENDED, 0};
        log_sum[i] = stats.x + stats.y;
        UNROLL for (int panel = 0; panel < HEAD / PANEL; panel++) {
            const int column = start + panel * PANEL;
            if (!real || column >= p.size) continue;
            out[i][panel] = __ldcs((const uint4 *)(p.out.row(batch, head, first + i) + column));
            d_out[i][panel] = *(const uint4 *)(p.d_out.row(batch, head, first + i) + column);
        }
    }
    UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int panel = 0; panel < HEAD / PANEL; panel++) delta[i] += dot(out[i][panel], d_out[i][panel]);
        UNROLL for (int gap = 1; gap < 8; gap *= 2) delta[i] += __shfl_xor_sync(WHOLE_WARP, delta[i], gap);
    }
    if (start == 0) *p.terms_at(batch, head, first) = {{log_sum[0], log_sum[1]}, {delta[0], delta[1]}};

#if KEY_TILE
    if (blockIdx.x == 0 && threadIdx.x == 0) *a.tickets = 0;
    if (threadIdx.x < HEAD / PANEL) a.counters[(p.head_index(batch, head) * tiles + tile) * (HEAD / PANEL) + threadIdx.x] = 0;
    const Span sharers = p.key_tiles<KEY_TILE>(batch, tile * TERMS_TILE, TERMS_TILE);
    if (sharers.begin < sharers.end) return;
    for (int query = first; query < min(first + 2, p.queries); query++)
        for (int column = start; column < p.size; column += PANEL) *(uint4 *)(p.dq.row(batch, head, query) + column) = {};
#endif
}
