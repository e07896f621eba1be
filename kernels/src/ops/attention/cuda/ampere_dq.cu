// dQ on mma.sync: a block owns a tile of queries and streams over tiles of KEY_TILE keys. It computes S and dP again,
// apart from ampere_dkv.cu. That makes seven matmuls of five, but no sum crosses blocks, so the order is fixed with no
// waiting and no f32 buffer.

constexpr int QUERY_TILE = 16 * SLABS * WARPS, KEY_TILE = STREAMED;

struct Arguments {
    Problem problem;
    Schedule schedule;
};

struct Shared {
    Tile<QUERY_TILE, HEAD> q, d_out;
    Tile<KEY_TILE, HEAD> k[2], v[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SHARED_BYTES <= SHARED_LIMIT, "the tiles do not fit in shared memory");

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) ampere_dq(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    Shared &s = shared_as<Shared>();
    u32 index, tile;
    a.schedule.locate(blockIdx.x, index, tile);
    const int batch = index / p.heads, head = index - batch * p.heads, key_head = head / p.group;
    const int first = (a.schedule.tiles - 1 - tile) * QUERY_TILE, warp_row = warp_index() * 16 * SLABS;
    pdl_wait();

    const Span tiles = p.key_tiles<KEY_TILE>(batch, first, QUERY_TILE);
    const auto load_keys = [&](int key_tile) {
        if (key_tile >= tiles.end) return;
        load_tile(s.k[key_tile & 1], p.k, batch, key_head, key_tile * KEY_TILE, p.keys, p.size);
        load_tile(s.v[key_tile & 1], p.v, batch, key_head, key_tile * KEY_TILE, p.keys, p.size);
    };
    if (tiles.begin < tiles.end) {
        load_tile(s.q, p.q, batch, head, first, p.queries, p.size);
        load_tile(s.d_out, p.d_out, batch, head, first, p.queries, p.size);
    }
    load_keys(tiles.begin);

    ScoreRows<false> rows[SLABS];
    TermsByRow terms[SLABS];
    Accumulator<HEAD> dq[SLABS];
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        rows[slab].set_rows(p, batch, head, first + warp_row + 16 * slab);
        terms[slab].load(p, batch, head, first + warp_row + 16 * slab);
        dq[slab].fill(0);
    }

    for (int key_tile = tiles.begin; key_tile < tiles.end; key_tile++) {
        wait_copies();
        load_keys(key_tile + 1);
        Accumulator<KEY_TILE> scores[SLABS], gradient[SLABS];
        Operand<KEY_TILE> ds[SLABS];
        matmul_transposed(scores, s.q, warp_row, s.k[key_tile & 1]);
        matmul_transposed(gradient, s.d_out, warp_row, s.v[key_tile & 1]);
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            Dropout<KEY_TILE> dropout;
            dropout.draw<false>(p, batch, head, first + warp_row + 16 * slab, key_tile * KEY_TILE);
            softmax_gradient(p, rows[slab], key_tile * KEY_TILE, terms[slab], dropout, scores[slab], gradient[slab], [] {});
            ds[slab].round_from(gradient[slab]);
        }
        matmul_add(dq, ds, s.k[key_tile & 1]);
    }

    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        dq[slab].scale(p.scale);
        store_slab(dq[slab], p.dq, batch, head, first + warp_row + 16 * slab, p.queries, 0, p.size);
    }
}
