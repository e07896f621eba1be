// The backward pass with no tensor cores. Each kernel computes the scores again, so that no sum crosses blocks.

// D = rowsum(dO * O), for each query.
INLINE f32 &delta(const Problem &p, int batch, int head, int query) {
    return ((f32 *)p.terms)[p.head_index(batch, head) * p.queries + query];
}

KERNEL(THREADS) simt_terms(const __grid_constant__ Problem p) {
    const u32 tiles = divide_up(p.queries, TILE), batch = blockIdx.x / tiles / p.heads, head = blockIdx.x / tiles % p.heads;
    pdl_wait();
    EACH_ROW {
        const int query = blockIdx.x % tiles * TILE + row_of(i);
        f32 sum = 0;
        for (int column = threadIdx.x % 16; column < p.size && query < p.queries; column += 16)
            sum += (f32)p.out.row(batch, head, query)[column] * (f32)p.d_out.row(batch, head, query)[column];
        sum = across<16>(sum, Sum());
        if (threadIdx.x % 16 == 0 && query < p.queries) delta(p, batch, head, query) = sum;
    }
}

// The weights that dropout keeps, and dS = P (dP - D): the gradient of the scaled scores, or else of the finished ones.
INLINE void differentiate(const Scores &at, Shared &s, Square &weights, Square &ds, bool through_cap = true) {
    const Problem &p = at.p;
    Square slopes;
    at.compute(s, weights, slopes);
    dots(ds, s, at.d_out(), at.v());
    EACH_ROW {
        const int query = min(at.query + row_of(i), p.queries - 1);
        const float2 stats = p.stats_at(at.batch, at.head, query);
        const f32 mean = delta(p, at.batch, at.head, query);
        UNROLL for (int j = 0; j < 4; j++) {
            const f32 weight = expf(weights[i][j] - stats.x - stats.y), kept = at.kept(i, j);
            ds[i][j] = weight * (ds[i][j] * kept - mean) * (through_cap ? slopes[i][j] : 1.0f);
            weights[i][j] = weight * kept;
        }
    }
}

KERNEL(THREADS) simt_dq(const __grid_constant__ Problem p) {
    __shared__ Shared s;
    const Work work(p, p.heads, p.queries, true);
    pdl_wait();
    Slice dq = {};
    const Span tiles = p.key_tiles<TILE>(work.batch, work.first, TILE);
    for (int tile = tiles.begin; tile < tiles.end; tile++) {
        const Scores at = {p, work.batch, work.head, work.first, tile * TILE};
        Square weights, ds;
        differentiate(at, s, weights, ds);
        mix<false>(dq, s, ds, at.k(), work.column);
    }
    work.store(p, dq, p.dq, p.queries, p.scale);
}

KERNEL(THREADS) simt_dkv(const __grid_constant__ Problem p) {
    __shared__ Shared s;
    const Work work(p, p.key_heads, p.keys, false);
    pdl_wait();
    Slice dk = {}, dv = {};
    const Span tiles = p.query_tiles<TILE>(work.batch, work.first, TILE);
    for (int head = work.head * p.group; head < (work.head + 1) * p.group; head++)
        for (int tile = tiles.begin; tile < tiles.end; tile++) {
            const Scores at = {p, work.batch, head, tile * TILE, work.first};
            Square weights, ds;
            differentiate(at, s, weights, ds);
            mix<true>(dv, s, weights, at.d_out(), work.column);
            mix<true>(dk, s, ds, at.q(), work.column);
        }
    work.store(p, dk, p.dk, p.keys, p.scale);
    work.store(p, dv, p.dv, p.keys, 1);
}

#if BIAS
KERNEL(THREADS) simt_bias(const __grid_constant__ BiasGradient a) {
    __shared__ Shared s;
    pdl_wait();
    Square total = {};
    a.visit<TILE, TILE>([&](int batch, int head, int query, int key) {
        Square weights, ds;
        differentiate({a.problem, batch, head, query, key}, s, weights, ds, false);
        EACH_SCORE total[i][j] += ds[i][j];
    });
    EACH_SCORE s.left[row_of(i)][column_of(j)] = total[i][j];
    a.store<TILE, TILE>(s.left);
}
#endif
