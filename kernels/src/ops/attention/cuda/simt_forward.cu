// The forward pass with no tensor cores: a block owns a tile of queries, and streams over the keys.

KERNEL(THREADS) simt_forward(const __grid_constant__ Problem p) {
    __shared__ Shared s;
    const Work work(p, p.heads, p.queries, true);
    pdl_wait();

    Slice out = {};
    f32 peak[4], sum[4] = {};
    EACH_ROW peak[i] = -UNATTENDED;
    const Span tiles = p.key_tiles<TILE>(work.batch, work.first, TILE);
    for (int tile = tiles.begin; tile < tiles.end; tile++) {
        const Scores at = {p, work.batch, work.head, work.first, tile * TILE};
        Square weights, slopes;
        at.compute(s, weights, slopes);
        EACH_ROW {
            f32 top = peak[i];
            UNROLL for (int j = 0; j < 4; j++) top = fmaxf(top, weights[i][j]);
            top = across<16>(top, Max());
            const f32 rescale = expf(peak[i] - top);
            peak[i] = top, sum[i] *= rescale;
            EACH_COLUMN out[i][j] *= rescale;
        }
        EACH_SCORE {
            const f32 weight = expf(weights[i][j] - peak[i]);
            sum[i] += weight, weights[i][j] = weight * at.kept(i, j);
        }
        mix<false>(out, s, weights, at.v(), work.column);
    }

    EACH_ROW {
        const f32 total = across<16>(sum[i], Sum());
        EACH_COLUMN out[i][j] = total == 0 ? 0.0f : out[i][j] / total;
        const int query = work.first + row_of(i);
        if (work.column + column_of(0) == 0 && query < p.queries)
            p.stats_at(work.batch, work.head, query) = total == 0 ? float2{UNATTENDED, 0} : float2{peak[i], logf(total)};
    }
    work.store(p, out, p.out, p.queries, 1);
}
