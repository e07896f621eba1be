// Each thread copies one aligned piece of BYTES. `width` and `stride` count such pieces.

typedef Word<BYTES>::Type Piece;

struct Job {
    const Piece *table;
    const i64 *indices;
    Piece *out;
    u64 count, rows, width, stride, index_stride;
    Fault fault;
};

KERNEL(256) gather(const __grid_constant__ Jobs<Job> jobs) {
    u32 block;
    const Job &job = jobs.own(block);
    const u64 thread = block * 256ull + threadIdx.x, position = thread / job.width, column = thread - position * job.width;
    pdl_wait();
    if (position >= job.count) return;
    const i64 index = job.indices[position * job.index_stride];
    Piece piece = {};
    if ((u64)index < job.rows) piece = job.table[index * job.stride + column];
    else if (column == 0) job.fault.raise(position, index, job.rows);
    job.out[thread] = piece;
}
