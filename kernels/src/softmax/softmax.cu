// Softmax and cross-entropy over dense rows of T, read V elements at a time.

INLINE f32 finite_or_zero(f32 max) { return max == -INF ? 0.0f : max; }

// One pass over a row: each thread keeps a running maximum, and rescales its sum when that grows.
struct Statistics {
    // `total` is the sum of exp(x - shift).
    f32 shift, total;

    INLINE Statistics(const T *row, u64 width, u32 lane) {
        f32 max = -INF;
        total = 0;
#pragma unroll 2
        for (u64 column = lane * V; column < width; column += LANES * V) {
            f32 x[V], grown = max;
            load(row + column, x);
            UNROLL for (int i = 0; i < V; i++) grown = fmaxf(grown, x[i]);
            total *= __expf(max - finite_or_zero(grown));
            max = grown;
            UNROLL for (int i = 0; i < V; i++) total += __expf(x[i] - finite_or_zero(max));
        }
        shift = finite_or_zero(across<LANES>(max, Max()));
        total = across<LANES>(total * __expf(max - shift), Sum());
    }
};

KERNEL(THREADS) softmax(const T *in, T *out, u64 rows, u64 width, u32 log) {
    const Row row(rows);
    in += row.index * width, out += row.index * width;
    const Statistics statistics(in, width, row.lane);
    if (!row.is_real) return;
    const f32 total = statistics.total == 0.0f ? 1.0f : statistics.total, log_total = logf(total), scale = 1.0f / total;
    for (u64 column = row.lane * V; column < width; column += LANES * V) {
        f32 x[V];
        load(in + column, x);
        UNROLL for (int i = 0; i < V; i++) x[i] = log ? x[i] - statistics.shift - log_total : __expf(x[i] - statistics.shift) * scale;
        store(out + column, x);
    }
}

struct Labels {
    const i64 *values;
    u64 rows, classes, has_ignored;
    i64 ignored;

    INLINE bool counts(i64 label) const { return !has_ignored || label != ignored; }
};

KERNEL(THREADS) row_losses(const T *logits, const Labels labels, f32 smoothing, f32 *losses, float2 *out_statistics) {
    const Row row(labels.rows);
    logits += row.index * labels.classes;
    const Statistics statistics(logits, labels.classes, row.lane);
    f32 spread = 0;
    if (smoothing != 0.0f) {
        for (u64 column = row.lane; column < labels.classes; column += LANES) spread += statistics.shift - logits[column];
        spread = smoothing * across<LANES>(spread, Sum()) / labels.classes;
    }
    if (!row.is_real || row.lane != 0) return;
    const i64 label = labels.values[row.index];
    const f32 log_total = logf(statistics.total);
    const f32 chosen = (u64)label < labels.classes ? (f32)logits[label] : NOT_A_NUMBER;
    losses[row.index] = labels.counts(label) ? (1.0f - smoothing) * (statistics.shift - chosen) + spread + log_total : 0.0f;
    out_statistics[row.index] = {statistics.shift, log_total};
}

// One block, which also finds the first bad label.
KERNEL(1024) mean_loss(const f32 *losses, const Labels labels, f32 *mean, f32 *out_count, Fault fault) {
    f32 total = 0;
    u64 count = 0, first_bad = labels.rows;
    for (u64 row = threadIdx.x; row < labels.rows; row += 1024) {
        const i64 label = labels.values[row];
        total += losses[row];
        count += labels.counts(label);
        if (labels.counts(label) && (u64)label >= labels.classes) first_bad = Min()(first_bad, row);
    }
    total = across<1024>(total, Sum());
    count = across<1024>(count, Sum());
    first_bad = across<1024>(first_bad, Min());
    if (threadIdx.x != 0) return;
    *mean = total / fmaxf(count, 1.0f);
    *out_count = count;
    if (first_bad < labels.rows) fault.raise(first_bad, labels.values[first_bad], labels.classes);
}
