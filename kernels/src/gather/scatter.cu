// Adds rows up by index. A key holds an index above a position, so sorted keys list each output row's
// inputs together and in order. A thread takes V columns of a run of RUN keys. A row that crosses runs
// leaves partial sums, which the run where it begins then joins.

KERNEL(256) make_keys(const i64 *indices, u64 *keys, u64 count, u64 rows, u32 shift, Fault fault) {
    u64 position = thread_index();
    if (position >> shift) return;
    u64 index = position < count ? indices[position] : rows;
    if (position < count && index >= rows) fault.raise(position, index, rows);
    keys[position] = Min()(index, rows) << shift | position;
}

struct Scatter {
    const T *values;
    const u64 *keys;
    f32 *partials;
    T *out;
    u64 count, rows, width, shift;

    // Bad indices and positions outside the keys all give `rows`, which is no row.
    INLINE u64 row(u64 at) const { return at < count ? keys[at] >> shift : rows; }
    // Side 0 is for the row that comes in from the run before; side 1 for one that begins here and goes on.
    INLINE f32 *partial(u64 run, int side) const { return partials + (run * 2 + side) * width; }
};

KERNEL(256) add_runs(const Scatter s) {
    const u64 run = thread_index() / (s.width / V), column = thread_index() % (s.width / V) * V, first = run * RUN;
    bool began_here = s.row(first - 1) != s.row(first);
    f32 total[V] = {};
    for (u64 at = first; at < first + RUN; at++) {
        const u64 row = s.row(at);
        if (row == s.rows) return;
        f32 value[V];
        load(s.values + (s.keys[at] ^ row << s.shift) * s.width + column, value);
        UNROLL for (int i = 0; i < V; i++) total[i] += value[i];

        const bool ends = s.row(at + 1) != row;
        if (!ends && at + 1 < first + RUN) continue;
        if (began_here && ends) store(s.out + row * s.width + column, total);
        else store(s.partial(run, began_here) + column, total);
        began_here = true;
        UNROLL for (int i = 0; i < V; i++) total[i] = 0;
    }
}

KERNEL(256) join_runs(const Scatter s) {
    const u64 run = thread_index() / (s.width / V), column = thread_index() % (s.width / V) * V, first = run * RUN;
    const u64 row = s.row(first + RUN - 1);
    if (row == s.rows || s.row(first + RUN) != row || s.row(first - 1) == row) return;
    f32 total[V];
    load(s.partial(run, 1) + column, total);
    for (u64 next = run + 1; s.row(next * RUN) == row; next++) {
        f32 part[V];
        load(s.partial(next, 0) + column, part);
        UNROLL for (int i = 0; i < V; i++) total[i] += part[i];
    }
    store(s.out + row * s.width + column, total);
}
