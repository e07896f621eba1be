// dK and dV on mma.sync: a block owns a tile of keys and streams over tiles of QUERY_TILE queries, for each query head
// of its group. S and dP are computed transposed, so that P and dS feed dV and dK from registers.

constexpr int KEY_TILE = 16 * SLABS * WARPS, QUERY_TILE = STREAMED;
// At size 256 the registers hold only half of dK's and dV's columns, so two blocks compute the same scores.
constexpr int COLUMNS = HEAD == 256 ? 128 : HEAD, HALVES = HEAD / COLUMNS;
static_assert(TERMS_TILE % QUERY_TILE == 0, "a tile of row terms would pass their end");

struct Arguments {
    Problem problem;
    Schedule schedule;
};

struct Shared {
    Tile<KEY_TILE, HEAD> k, v;
    Tile<QUERY_TILE, HEAD> q[2], d_out[2];
    RowTerms terms[2][QUERY_TILE / 2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SHARED_BYTES <= SHARED_LIMIT, "the tiles do not fit in shared memory");

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) ampere_dkv(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    Shared &s = shared_as<Shared>();
    u32 index, tile;
    a.schedule.locate(blockIdx.x / HALVES, index, tile);
    const int batch = index / (p.key_heads * p.parts), part = index - batch * p.key_heads * p.parts, key_head = part / p.parts;
    const Span heads = p.heads_of(part);
    const int column = blockIdx.x % HALVES * COLUMNS;
    const int first = tile * KEY_TILE, warp_row = warp_index() * 16 * SLABS;
    pdl_wait();

    // Downwards, so that with a causal mask all blocks of a head start on the same queries.
    const Span tiles = p.query_tiles<QUERY_TILE>(batch, first, KEY_TILE);
    int next_tile = tiles.end - 1, next_head = heads.begin;
    const auto load_queries = [&](int stage) {
        if (next_tile < tiles.begin) return;
        const int head = next_head, query = next_tile * QUERY_TILE;
        load_tile(s.q[stage], p.q, batch, head, query, p.queries, p.size);
        load_tile(s.d_out[stage], p.d_out, batch, head, query, p.queries, p.size);
        if (threadIdx.x < QUERY_TILE / 2)
            copy_async(shared_address(&s.terms[stage][threadIdx.x]), p.terms_at(batch, head, query) + threadIdx.x, true);
    };
    if (tiles.begin < tiles.end) {
        load_tile(s.k, p.k, batch, key_head, first, p.keys, p.size);
        load_tile(s.v, p.v, batch, key_head, first, p.keys, p.size);
    }
    load_queries(0);

    ScoreRows<true> rows[SLABS];
    Accumulator<COLUMNS> dk[SLABS], dv[SLABS];
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        rows[slab].set_rows(p, batch, 0, first + warp_row + 16 * slab);
        dk[slab].fill(0), dv[slab].fill(0);
    }

    for (int stage = 0; next_tile >= tiles.begin; stage ^= 1) {
        const int head = next_head, query = next_tile * QUERY_TILE;
        if (++next_head == heads.end) next_head = heads.begin, next_tile--;
        wait_copies();
        load_queries(stage ^ 1);
        Accumulator<QUERY_TILE> scores[SLABS], gradient[SLABS];
        Operand<QUERY_TILE> weights[SLABS], ds[SLABS];
        matmul_transposed(scores, s.k, warp_row, s.q[stage]);
        matmul_transposed(gradient, s.v, warp_row, s.d_out[stage]);
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            Dropout<QUERY_TILE> dropout;
            dropout.draw<true>(p, batch, head, first + warp_row + 16 * slab, query);
            rows[slab].set_head(head);
            const TermsByColumn terms = {s.terms[stage] + lane() % 4};
            softmax_gradient(p, rows[slab], query, terms, dropout, scores[slab], gradient[slab], [] {});
            weights[slab].round_from(scores[slab]), ds[slab].round_from(gradient[slab]);
        }
        matmul_add(dv, weights, s.d_out[stage], column / PANEL);
        matmul_add(dk, ds, s.q[stage], column / PANEL);
    }

    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        dk[slab].scale(p.scale);
        if (DROPOUT) dv[slab].scale(p.keep_scale);
        store_slab(dk[slab], p.dk, batch, part, first + warp_row + 16 * slab, p.keys, column, p.size);
        store_slab(dv[slab], p.dv, batch, part, first + warp_row + 16 * slab, p.keys, column, p.size);
    }
}
