// Casts runs of elements. The source is matrices of rows x columns, one after the other, and the target has their transposes.
// Each thread stores V neighbours. A block's reads are scattered only within a matrix, which the cache holds.

struct Job {
    const From *from;
    To *to;
    u32 len, rows, columns;
};

KERNEL(THREADS) casts(const __grid_constant__ Jobs<Job> jobs) {
    u32 block;
    const Job &job = jobs.own(block);
    const u32 first = (block * THREADS + threadIdx.x) * V, rows = job.rows, columns = job.columns;
    const bool is_whole = first + V <= job.len;
    f32 values[V];
    pdl_wait();
    if (is_whole && columns == 1) {
        load<PASSING>(job.from + first, values);
    } else {
        u32 row = first % rows, column = first / rows % columns, matrix = first - column * rows - row;
        UNROLL for (int i = 0; i < V; i++) {
            values[i] = first + i < job.len ? (f32)job.from[matrix + row * columns + column] : 0.0f;
            if (++row == rows) row = 0, column++;
            if (column == columns) column = 0, matrix += rows * columns;
        }
    }
    if (is_whole) return store(job.to + first, values);
    UNROLL for (int i = 0; i < V; i++)
        if (first + i < job.len) job.to[first + i] = values[i];
}
