// The forward pass on mma.sync, after FlashAttention-2: a block owns a tile of queries and streams over tiles of
// KEY_TILE keys, two stages deep.
//
// Blocks of one warp are for decoding (SPLIT_KV), where a few queries meet a long cache. The query heads of a group then
// share one tile, so the cache is read once; the keys are split between blocks; and merge_splits.cu joins them.

constexpr int QUERY_TILE = 16 * SLABS * WARPS, KEY_TILE = STREAMED;
constexpr bool SPLIT_KV = WARPS == 1;
static_assert(!(SPLIT_KV && DROPOUT), "dropout needs 16 consecutive queries of one head in a warp");

struct Arguments {
    Problem problem;
    Schedule schedule;
    // With SPLIT_KV: each split's result, [batch, head, query, split, HEAD], and its statistics.
    f32 *split_out;
    float2 *split_stats;
    u32 splits;
};

struct Shared {
    Tile<QUERY_TILE, HEAD> q;
    Tile<KEY_TILE, HEAD> k[2], v[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SHARED_BYTES <= SHARED_LIMIT, "the tiles do not fit in shared memory");

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) ampere_forward(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    Shared &s = shared_as<Shared>();
    // A "head" of the schedule is `packed` query heads, and its rows go through those heads for each query in turn.
    const u32 packed = SPLIT_KV ? p.group : 1, splits = SPLIT_KV ? a.splits : 1, split = blockIdx.x % splits;
    u32 head, tile;
    a.schedule.locate(blockIdx.x / splits, head, tile);
    const int batch = head * packed / p.heads, first_head = head * packed - batch * p.heads, key_head = first_head / p.group;
    const u32 first = (a.schedule.tiles - 1 - tile) * QUERY_TILE, warp_row = warp_index() * 16 * SLABS;
    pdl_wait();

    const int first_query = first / packed;
    Span tiles = p.key_tiles<KEY_TILE>(batch, first_query, (first + QUERY_TILE - 1) / packed + 1 - first_query);
    if (SPLIT_KV) {
        const int each = divide_up(max(tiles.end - tiles.begin, 0), splits);
        tiles.begin += split * each, tiles.end = min(tiles.end, tiles.begin + each);
    }
    const auto load_keys = [&](int key_tile) {
        if (key_tile >= tiles.end) return;
        load_tile(s.k[key_tile & 1], p.k, batch, key_head, key_tile * KEY_TILE, p.keys, p.size);
        load_tile(s.v[key_tile & 1], p.v, batch, key_head, key_tile * KEY_TILE, p.keys, p.size);
    };
    if (tiles.begin < tiles.end)
        gather_tile(s.q, p.queries * packed - first, p.size, [&](int row, int skip) {
            return p.q.row(batch, first_head + (first + row + skip) % packed, (first + row + skip) / packed);
        });
    load_keys(tiles.begin);

    ScoreRows<false> rows[SLABS];
    OnlineSoftmax softmax[SLABS];
    Accumulator<HEAD> out[SLABS];
    const auto row_of = [&](int slab, int half) { return first + warp_row + 16 * slab + thread_row(half); };
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        out[slab].fill(0);
        UNROLL for (int half = 0; half < 2; half++)
            rows[slab].set_row(p, half, batch, first_head + row_of(slab, half) % packed, row_of(slab, half) / packed);
    }

    for (int key_tile = tiles.begin; key_tile < tiles.end; key_tile++) {
        wait_copies();
        load_keys(key_tile + 1);
        Accumulator<KEY_TILE> scores[SLABS];
        Operand<KEY_TILE> weights[SLABS];
        matmul_transposed(scores, s.q, warp_row, s.k[key_tile & 1]);
        UNROLL for (int slab = 0; slab < SLABS; slab++) rows[slab].finish(p, scores[slab], key_tile * KEY_TILE);
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            f32 rescale[2];
            softmax[slab].absorb(p, scores[slab], rescale);
            out[slab].scale_rows(rescale);
            Dropout<KEY_TILE> dropout;
            dropout.draw<false>(p, batch, first_head, first + warp_row + 16 * slab, key_tile * KEY_TILE);
            dropout.apply(scores[slab]);
            weights[slab].round_from(scores[slab]);
        }
        matmul_add(out, weights, s.v[key_tile & 1]);
    }

    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        f32 normalise[2];
        float2 stats[2];
        softmax[slab].finish(p, normalise, stats);
        out[slab].scale_rows(normalise);
        u16 *starts[2] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            const int query = row_of(slab, half) / packed, row_head = rows[slab].head[half];
            if (query >= p.queries) continue;
            const i64 index = (p.head_index(batch, row_head) * p.queries + query) * splits + split;
            if (lane() % 4 == 0) (SPLIT_KV ? a.split_stats : p.stats)[index] = stats[half];
            starts[half] = p.out.row(batch, row_head, query);
            if (!SPLIT_KV) continue;
            f32 *start = a.split_out + index * HEAD + thread_column();
            UNROLL for (int i = 2 * half; i < HEAD / 2; i += 4)
                *(float2 *)(start + column_of(i)) = {out[slab].at[i], out[slab].at[i + 1]};
        }
        if (!SPLIT_KV) store_rows(out[slab], starts, p.size);
    }
}
