// The bias's gradient, on mma.sync, for either family of kernels. A block owns one tile of it, and computes dS again for
// each batch entry and head that the bias is broadcast over. So the sum has a fixed order, and no dS is ever stored.

constexpr int QUERY_TILE = 16 * WARPS;

struct Arguments {
    Problem problem;
    // Dense [bias_batch, bias_heads, query, key]. Each of the two is 1 or the problem's own.
    f32 *d_bias;
    i32 bias_batch, bias_heads;
};

struct Shared {
    Tile<QUERY_TILE, HEAD> q, d_out;
    Tile<KEY_TILE, HEAD> k, v;
};
static_assert(sizeof(Shared) <= SHARED_LIMIT, "the tiles do not fit in shared memory");
extern "C" __device__ const u32 shared_bytes = sizeof(Shared);

extern "C" __global__ void __launch_bounds__(THREADS) bias_gradient(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    Shared &s = shared_as<Shared>();
    const u32 across = divide_up(p.keys, KEY_TILE), down = divide_up(p.queries, QUERY_TILE), matrix = blockIdx.x / across / down;
    const int key_tile = blockIdx.x % across, key = key_tile * KEY_TILE, first = blockIdx.x / across % down * QUERY_TILE;
    const int warp_row = 16 * warp_index();
    wait_for_previous_kernel();

    Accumulator<KEY_TILE> total;
    total.fill(0);
    for (int batch = matrix / a.bias_heads; batch < p.batch; batch += a.bias_batch) {
        const Span tiles = p.key_tiles<KEY_TILE>(batch, first, QUERY_TILE);
        if (key_tile < tiles.begin || key_tile >= tiles.end) continue;
        for (int head = matrix % a.bias_heads; head < p.heads; head += a.bias_heads) {
            __syncthreads();
            load_tile(s.q, p.q, batch, head, first, p.queries, p.size);
            load_tile(s.d_out, p.d_out, batch, head, first, p.queries, p.size);
            load_tile(s.k, p.k, batch, head / p.group, key, p.keys, p.size);
            load_tile(s.v, p.v, batch, head / p.group, key, p.keys, p.size);
            ScoreRows<false> rows;
            TermsByRow terms;
            Dropout<KEY_TILE> dropout;
            rows.set_rows(p, batch, head, first + warp_row);
            terms.load(p, batch, head, first + warp_row);
            dropout.draw<false>(p, batch, head, first + warp_row, key);
            wait_copies();

            Accumulator<KEY_TILE> scores[1], gradient[1];
            matmul_transposed(scores, s.q, warp_row, s.k);
            matmul_transposed(gradient, s.d_out, warp_row, s.v);
            // The bias is added after the cap, so its gradient does not pass through the cap's slope.
            softmax_gradient(p, rows, key, terms, dropout, scores[0], gradient[0], [] {}, false);
            UNROLL for (int i = 0; i < total.COUNT; i++) total.at[i] += gradient[0].at[i];
        }
    }

    UNROLL for (int i = 0; i < total.COUNT; i++) {
        const int query = first + warp_row + thread_row(half_of(i)), column = key + thread_column() + column_of(i);
        if (query < p.queries && column < p.keys) a.d_bias[((i64)matrix * p.queries + query) * p.keys + column] = total.at[i];
    }
}
