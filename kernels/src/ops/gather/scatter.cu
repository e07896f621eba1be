// Adds rows up by index. A key holds an index above a position, so sorted keys list each output row's
// inputs together and in order. A thread takes V columns of a run of RUN keys. A row that crosses runs
// leaves partial sums, which the run where it begins then joins. With ONTO, the output is f32 and is added to.

// The rows whose loads are in flight at once.
constexpr int BATCH = 8;

struct Scatter {
    const T *values;
    const u64 *keys;
    f32 *partials;
    T *out;
    u64 count, rows, width, shift;

    // Bad indices and positions outside the keys all give `rows`, which is no row.
    INLINE u64 row(u64 at) const { return at < count ? Min()(keys[at] >> shift, rows) : rows; }
    INLINE u64 position(u64 at) const { return Min()(keys[Min()(at, count - 1)] & ((1ull << shift) - 1), count - 1); }
    // Side 0 is for the row that comes in from the run before; side 1 for one that begins here and goes on.
    INLINE f32 *partial(u64 run, int side) const { return partials + (run * 2 + side) * width; }

    INLINE void finish(u64 row, u64 column, f32 (&total)[V]) const {
        if constexpr (ONTO) {
            f32 *to = (f32 *)out + row * width + column, old[V];
            load(to, old);
            UNROLL for (int i = 0; i < V; i++) total[i] += old[i];
            store(to, total);
        } else {
            store(out + row * width + column, total);
        }
    }
};

// Zeroes those of CLEARED output rows that no key names.
INLINE void clear_unused(const Scatter &s, u64 first) {
    __shared__ bool is_unused[THREADS];
    const u64 row = first + threadIdx.x % CLEARED, pieces = s.width / V;
    u64 low = 0;
    for (u64 high = s.count; low < high;) {
        const u64 middle = (low + high) / 2;
        if (s.row(middle) < row) low = middle + 1;
        else high = middle;
    }
    is_unused[threadIdx.x] = row < s.rows && s.row(low) != row;
    __syncthreads();
    const f32 zeros[V] = {};
    const u32 lanes = 1u << min(5, 63 - __clzll(pieces));
    for (u32 own = threadIdx.x / lanes; own < CLEARED; own += THREADS / lanes) {
        if (!is_unused[own]) continue;
        for (u64 piece = threadIdx.x % lanes; piece < pieces; piece += lanes) store(s.out + (first + own) * s.width + piece * V, zeros);
    }
}

// The last blocks clear rows, and the others add.
KERNEL(THREADS) add_runs(const Scatter s) {
    const u64 from_end = gridDim.x - 1 - blockIdx.x;
    pdl_wait();
    if (!ONTO && from_end * CLEARED < s.rows) return clear_unused(s, from_end * CLEARED);
    const u64 run = thread_index() / (s.width / V), column = thread_index() % (s.width / V) * V, first = run * RUN;
    bool began_here = s.row(first - 1) != s.row(first);
    f32 total[V] = {};
    if (first >= s.count) return;
    for (u64 start = first; start < first + RUN; start += BATCH) {
        f32 values[BATCH][V];
        u64 rows[BATCH + 1];
        UNROLL for (int own = 0; own <= BATCH; own++) rows[own] = s.row(start + own);
        UNROLL for (int own = 0; own < BATCH; own++) load(s.values + s.position(start + own) * s.width + column, values[own]);
        UNROLL for (int own = 0; own < BATCH; own++) {
            if (rows[own] == s.rows) return;
            UNROLL for (int i = 0; i < V; i++) total[i] += values[own][i];

            const bool ends = rows[own + 1] != rows[own];
            if (!ends && start + own + 1 < first + RUN) continue;
            if (began_here && ends) s.finish(rows[own], column, total);
            else store(s.partial(run, began_here) + column, total);
            began_here = true;
            UNROLL for (int i = 0; i < V; i++) total[i] = 0;
        }
    }
}

KERNEL(THREADS) join_runs(const Scatter s) {
    const u64 run = thread_index() / (s.width / V), column = thread_index() % (s.width / V) * V, first = run * RUN;
    pdl_wait();
    const u64 row = s.row(first + RUN - 1);
    if (row == s.rows || s.row(first + RUN) != row || s.row(first - 1) == row) return;
    f32 total[V];
    load(s.partial(run, 1) + column, total);
    // A part is in this row if its run begins with it, and then so are those before it.
    for (u64 next = run + 1, ours = BATCH; ours == BATCH; next += BATCH) {
        f32 parts[BATCH][V];
        ours = 0;
        UNROLL for (int own = 0; own < BATCH; own++) ours += s.row((next + own) * RUN) == row;
        UNROLL for (int own = 0; own < BATCH; own++) if (own < ours) load(s.partial(next + own, 0) + column, parts[own]);
        UNROLL for (int own = 0; own < BATCH; own++) if (own < ours) UNROLL for (int i = 0; i < V; i++) total[i] += parts[own][i];
    }
    s.finish(row, column, total);
}
