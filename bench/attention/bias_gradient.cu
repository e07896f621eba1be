// The bias's gradient, on mma.sync, for either family of kernels. A block owns one tile of it, and computes dS again for
// each batch entry, head and query that the bias is broadcast over. So the sum has a fixed order, and no dS is ever stored.

constexpr int QUERY_TILE = 16 * WARPS;

struct Arguments {
    Problem problem;
    // Dense [bias_batch, bias_heads, bias_queries, key]. Each of the three is 1 or the problem's own.
    f32 *d_bias;
    i32 bias_batch, bias_heads, bias_queries;
};

struct Shared {
    Tile<QUERY_TILE, HEAD> q, d_out;
    Tile<KEY_TILE, HEAD> k, v;
};
static_assert(sizeof(Shared) <= SHARED_LIMIT, "the tiles do not fit in shared memory");
extern "C" __device__ const u32 shared_bytes = sizeof(Shared);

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

extern "C" __global__ void __launch_bounds__(THREADS) bias_gradient(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    Shared &s = shared_as<Shared>();
    const u32 across = divide_up(p.keys, KEY_TILE), down = divide_up(a.bias_queries, QUERY_TILE);
    const int matrix = blockIdx.x / across / down, first = blockIdx.x / across % down * QUERY_TILE;
    const int key_tile = blockIdx.x % across, key = key_tile * KEY_TILE;
    wait_for_previous_kernel();

    Accumulator<KEY_TILE> total;
    total.fill(0);
    for (int batch = matrix / a.bias_heads; batch < p.batch; batch += a.bias_batch)
        for (int query = first; query < p.queries; query += down * QUERY_TILE) {
            const Span tiles = p.key_tiles<KEY_TILE>(batch, query, QUERY_TILE);
            if (key_tile < tiles.begin || key_tile >= tiles.end) continue;
            for (int head = matrix % a.bias_heads; head < p.heads; head += a.bias_heads)
                add_tile(p, s, batch, head, query, key, total);
        }

    // Through shared memory, so that a thread has a column to store or to sum.
    f32(&tile)[QUERY_TILE][KEY_TILE] = shared_as<f32[QUERY_TILE][KEY_TILE]>();
    static_assert(sizeof tile <= sizeof s && THREADS % KEY_TILE == 0, "the tile does not fit");
    UNROLL for (int i = 0; i < total.COUNT; i++)
        tile[threadIdx.x / 32 * 16 + thread_row(half_of(i))][thread_column() + column_of(i)] = total.at[i];
    __syncthreads();
    const int column = threadIdx.x % KEY_TILE;
    if (key + column >= p.keys) return;
    for (int row = threadIdx.x / KEY_TILE; row < min(QUERY_TILE, a.bias_queries - first); row += THREADS / KEY_TILE) {
        f32 value = tile[row][column];
        for (int other = 1; a.bias_queries == 1 && other < QUERY_TILE; other++) value += tile[other][column];
        a.d_bias[((i64)matrix * a.bias_queries + first + row) * p.keys + key + column] = value;
    }
}
