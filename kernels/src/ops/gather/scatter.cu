// Adds rows up by index. A key holds an index above a position, so sorted keys list each output row's terms together and in
// order. They are cut into runs of RUN, and the rows that lie inside a run are stored. A run's first and last rows may go on in
// its neighbours, so their two sums are terms of the next level, which is the same problem again. However often an index repeats,
// no thread adds more than RUN terms. With ONTO, the output is added to.

// The rows whose loads are in flight at once.
constexpr int BATCH = 8;

struct Job {
    // Of T in the first level, and then of f32.
    const void *terms;
    const u64 *keys;
    // Null in the last level, which has one run.
    f32 *partials;
    T *out;
    u64 stride, rows, width, reach;
    u32 count, entries, shift, span;

    // The key whose row a term goes to. Above the first level, two terms stand for the first and the last of `reach` keys.
    template <bool IS_FIRST> INLINE u64 key(u64 entry) const {
        return keys[Min()(IS_FIRST ? entry : entry / 2 * reach + entry % 2 * (reach - 1), count - 1ull)];
    }

    // A bad index names no row.
    INLINE void finish(u64 row, u64 column, f32 (&total)[V]) const {
        if (row >= rows) return;
        if constexpr (ONTO) {
            f32 old[V];
            load(out + row * width + column, old);
            UNROLL for (int i = 0; i < V; i++) total[i] += old[i];
        }
        store(out + row * width + column, total);
    }
};

// A thread takes V columns of the rows that begin within its `span` terms, each up to its end in the run. So the span decides only
// how many threads there are, and no sum.
template <class Term, bool IS_FIRST> INLINE void add_run(const Jobs<Job> &jobs) {
    u32 block;
    const Job &job = jobs.own(block);
    const u64 thread = (u64)block * THREADS + threadIdx.x, part = thread / (job.width / V);
    const u64 column = thread * V - part * job.width, first = part * job.span, run = first / RUN;
    const u64 end = Min()(run * RUN + RUN, (u64)job.entries);
    auto row_of = [&](u64 entry) { return job.key<IS_FIRST>(entry) >> job.shift; };
    pdl_wait();
    if (first >= end) return;
    u64 keys[BATCH];
    UNROLL for (int own = 0; own < BATCH; own++) keys[own] = job.key<IS_FIRST>(first + own);
    const u64 begun = first % RUN ? row_of(first - 1) : ~0ull, last = row_of(first + job.span - 1), runs_last = row_of(end - 1);
    if (last == begun) return;

    f32 total[V] = {}, *partial = job.partials + 2 * run * job.width + column;
    u64 row = keys[0] >> job.shift;
    bool is_runs_first = job.partials && first % RUN == 0;
    _Pragma("unroll 1") for (u64 start = first; start < end && keys[0] >> job.shift <= last; start += BATCH) {
        f32 terms[BATCH][V];
        u64 rows[BATCH];
        UNROLL for (int own = 0; own < BATCH; own++) {
            const u64 position = IS_FIRST ? keys[own] & ((1ull << job.shift) - 1) : start + own;
            rows[own] = start + own < end ? keys[own] >> job.shift : ~0ull;
            // Others' terms all become one that the cache holds. A branch would make each load wait for the one before.
            const u64 at = rows[own] <= last && rows[own] != begun ? Min()(position, job.entries - 1ull) : 0;
            load((const Term *)job.terms + at * job.stride + column, terms[own]);
        }
        UNROLL for (int own = 0; own < BATCH; own++) keys[own] = job.key<IS_FIRST>(start + BATCH + own);
        UNROLL for (int own = 0; own < BATCH; own++) {
            if (rows[own] > last || rows[own] == begun) continue;
            if (rows[own] != row) {
                if (is_runs_first) store(partial, total);
                else if (row != begun) job.finish(row, column, total);
                row = rows[own], is_runs_first = false;
                UNROLL for (int i = 0; i < V; i++) total[i] = 0;
            }
            UNROLL for (int i = 0; i < V; i++) total[i] += terms[own][i];
        }
    }
    const f32 zeros[V] = {};
    const bool is_runs_last = job.partials && last == runs_last;
    if (is_runs_first && is_runs_last) store(partial, zeros);
    if (is_runs_first || is_runs_last) store(partial + (is_runs_last ? job.width : 0), total);
    else job.finish(row, column, total);
}

KERNEL(THREADS) add_rows(const __grid_constant__ Jobs<Job> jobs) { add_run<T, true>(jobs); }
KERNEL(THREADS) add_partial_sums(const __grid_constant__ Jobs<Job> jobs) { add_run<f32, false>(jobs); }

// Each thread zeroes CLEARED pieces.
KERNEL(256) clear_rows(const __grid_constant__ Jobs<Job> jobs) {
    u32 block;
    const Job &job = jobs.own(block);
    const f32 zeros[V] = {};
    pdl_wait();
    UNROLL for (int own = 0; own < CLEARED; own++) {
        const u64 at = (((u64)block * CLEARED + own) * 256 + threadIdx.x) * V;
        if (at < job.rows * job.width) store(job.out + at, zeros);
    }
}
