// The bias's gradient, on mma.sync.

constexpr int QUERY_TILE = 16 * WARPS, KEY_TILE = STREAMED;

struct Shared {
    Tile<QUERY_TILE, HEAD> q, d_out;
    Tile<KEY_TILE, HEAD> k, v;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SHARED_BYTES <= SHARED_LIMIT, "the tiles do not fit in shared memory");

// Adds one tile of one head's dS to `total`.
INLINE void add_tile(const Problem &p, Shared &s, int batch, int head, int query, int key, Accumulator<KEY_TILE> &total) {
    const int warp_row = 16 * warp_index();
    load_tile(s.q, p.q, batch, head, query, p.queries, p.size);
    load_tile(s.d_out, p.d_out, batch, head, query, p.queries, p.size);
    load_tile(s.k, p.k, batch, head / p.group, key, p.keys, p.size);
    load_tile(s.v, p.v, batch, head / p.group, key, p.keys, p.size);
    ScoreRows<false> rows;
    TermsByRow terms;
    Dropout<KEY_TILE> dropout;
    rows.set_rows(p, batch, head, query + warp_row);
    terms.load(p, batch, head, query + warp_row);
    dropout.draw<false>(p, batch, head, query + warp_row, key);
    wait_copies();

    Accumulator<KEY_TILE> scores[1], gradient[1];
    matmul_transposed(scores, s.q, warp_row, s.k);
    matmul_transposed(gradient, s.d_out, warp_row, s.v);
    __syncthreads();
    // The bias is added after the cap, so its gradient does not pass through the cap's slope.
    softmax_gradient(p, rows, key, terms, dropout, scores[0], gradient[0], [] {}, false);
    UNROLL for (int i = 0; i < total.COUNT; i++) total.at[i] += gradient[0].at[i];
}

KERNEL(THREADS) bias_gradient(const __grid_constant__ BiasGradient a) {
    Shared &s = shared_as<Shared>();
    pdl_wait();
    Accumulator<KEY_TILE> total;
    total.fill(0);
    a.visit<QUERY_TILE, KEY_TILE>([&](int batch, int head, int query, int key) { add_tile(a.problem, s, batch, head, query, key, total); });

    f32(&tile)[QUERY_TILE][KEY_TILE] = shared_as<f32[QUERY_TILE][KEY_TILE]>();
    static_assert(sizeof tile <= sizeof s && THREADS % KEY_TILE == 0, "the tile does not fit");
    UNROLL for (int i = 0; i < total.COUNT; i++)
        tile[threadIdx.x / 32 * 16 + thread_row(half_of(i))][thread_column() + column_of(i)] = total.at[i];
    a.store<QUERY_TILE, KEY_TILE>(tile);
}
