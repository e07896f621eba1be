// Adds rows up by index. A key holds an index above a position, so sorted keys list each output row's inputs together and in
// order. A thread takes V columns of a run of RUN of them, and stores the rows that lie inside it. The run's first and last rows
// may go on in its neighbours, so their two sums are terms of the next level, which is the same problem again. However often an
// index repeats, no thread adds more than RUN terms. With ONTO, the output is f32 and is added to.

// The rows whose loads are in flight at once.
constexpr int BATCH = 8;

struct Job {
    // Of T in the first level, and then of f32.
    const void *terms;
    const u64 *keys;
    // Null in the last level, which has one run.
    f32 *partials;
    T *out;
    u64 stride, rows, width;
    u32 count, entries, shift, level;

    // The key whose row a term goes to.
    INLINE u64 key(u64 entry) const {
        for (u32 above = level; above > 0; above--) entry = entry / 2 * RUN + entry % 2 * (RUN - 1);
        return keys[Min()(entry, count - 1ull)];
    }

    // A bad index names no row.
    INLINE void finish(u64 row, u64 column, f32 (&total)[V]) const {
        if (row >= rows) return;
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

template <class Term, bool IS_FIRST> INLINE void add_run(const Jobs<Job> &jobs) {
    u32 block;
    const Job &job = jobs.own(block);
    const u64 thread = (u64)block * THREADS + threadIdx.x, run = thread / (job.width / V);
    const u64 column = thread * V - run * job.width, first = run * RUN;
    pdl_wait();
    if (first >= job.entries) return;
    f32 total[V] = {}, *partial = job.partials + 2 * run * job.width + column;
    u64 keys[BATCH];
    UNROLL for (int own = 0; own < BATCH; own++) keys[own] = job.key(first + own);
    u64 row = keys[0] >> job.shift;
    bool is_first_row = job.partials != nullptr;
    _Pragma("unroll 1") for (u64 start = first; start < Min()(first + RUN, (u64)job.entries); start += BATCH) {
        f32 terms[BATCH][V];
        u64 rows[BATCH];
        UNROLL for (int own = 0; own < BATCH; own++) {
            const u64 position = IS_FIRST ? keys[own] & ((1ull << job.shift) - 1) : start + own;
            load((const Term *)job.terms + Min()(position, job.entries - 1ull) * job.stride + column, terms[own]);
            rows[own] = keys[own] >> job.shift;
        }
        UNROLL for (int own = 0; own < BATCH; own++) keys[own] = job.key(start + BATCH + own);
        UNROLL for (int own = 0; own < BATCH; own++) {
            if (rows[own] != row) {
                if (is_first_row) store(partial, total);
                else job.finish(row, column, total);
                row = rows[own], is_first_row = false;
                UNROLL for (int i = 0; i < V; i++) total[i] = 0;
            }
            UNROLL for (int i = 0; i < V; i++) total[i] += start + own < job.entries ? terms[own][i] : 0.0f;
        }
    }
    if (!job.partials) return job.finish(row, column, total);
    const f32 zeros[V] = {};
    if (is_first_row) store(partial, zeros);
    store(partial + job.width, total);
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
