// Copies matrices whose rows have no gaps. Each thread takes one aligned piece of BYTES, which all sizes count.

typedef Word<BYTES>::Type Piece;

struct Job {
    const Piece *from;
    Piece *to;
    u64 from_stride, to_stride;
    u32 rows, width;
};

KERNEL(256) copy_rows(const __grid_constant__ Jobs<Job> jobs) {
    u32 block;
    const Job &job = jobs.own(block);
    const u32 thread = block * 256 + threadIdx.x, row = thread / job.width, column = thread - row * job.width;
    pdl_wait();
    if (row < job.rows) job.to[row * job.to_stride + column] = job.from[row * job.from_stride + column];
}
