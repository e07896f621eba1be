// Makes keys, each an index above its position, and sorts them by a least-significant-digit radix sort. The positions are in
// order already, so only the indices' digits take a pass. Bad indices get `rows`, and so sort last.
//
// Each warp has a span of the keys. A pass counts the digits of each span, and then moves its keys in their order.

constexpr int WARPS = THREADS / 32, DIGITS = 1 << DIGIT_BITS;
// The keys of a thread whose loads are in flight at once.
constexpr int BATCH = 8;

struct Job {
    const i64 *indices;
    u64 *keys, *spare;
    // For each block and digit.
    u32 *counts;
    u64 stride, rows;
    u32 count, shift, span, blocks, passes, pass;
    Fault fault;
};

// For each warp and digit: the keys that have it, and later the place of the next one.
__shared__ u32 places[WARPS][DIGITS];
// For each digit: the keys of all blocks, and those of the blocks before this one.
__shared__ u32 in_all[DIGITS], in_earlier[DIGITS];

struct Pass {
    const Job &job;
    u32 block, number;

    // The buffers take turns, so that the last pass writes the output.
    INLINE u64 *written_by(u32 pass) const { return (job.passes - pass) % 2 ? job.keys : job.spare; }

    // All lanes call `visit` together, with whether their key exists, the key and its digit.
    template <class Visit> INLINE void each_key(Visit visit) const {
        const u64 first = (u64)(block * WARPS + threadIdx.x / 32) * job.span, end = Min()(first + job.span, (u64)job.count);
        const u64 *from = number == 0 ? (const u64 *)job.indices : written_by(number - 1);
        const u64 stride = number == 0 ? job.stride : 1;
        for (u64 start = first; start < end; start += 32 * BATCH) {
            u64 keys[BATCH];
            UNROLL for (int own = 0; own < BATCH; own++)
                keys[own] = from[Min()(start + 32 * own + threadIdx.x % 32, end - 1) * stride];
            UNROLL for (int own = 0; own < BATCH; own++) {
                const u64 at = start + 32 * own + threadIdx.x % 32;
                if (number == 0) {
                    if (at < end && keys[own] >= job.rows) job.fault.raise(at, keys[own], job.rows);
                    keys[own] = Min()(keys[own], job.rows) << job.shift | at;
                }
                visit(at < end, keys[own], (u32)(keys[own] >> (job.shift + DIGIT_BITS * number)) % DIGITS);
            }
        }
    }

    // Leaves each warp's offsets within the block, and gives thread `digit` the block's count.
    INLINE u32 count() const {
        for (u32 at = threadIdx.x; at < WARPS * DIGITS; at += THREADS) places[at / DIGITS][at % DIGITS] = 0;
        if (threadIdx.x < DIGITS) in_all[threadIdx.x] = in_earlier[threadIdx.x] = 0;
        __syncthreads();
        each_key([&](bool exists, u64, u32 digit) {
            if (exists) atomicAdd(&places[threadIdx.x / 32][digit], 1);
        });
        __syncthreads();
        u32 total = 0;
        if (threadIdx.x < DIGITS) UNROLL for (int warp = 0; warp < WARPS; warp++) {
            const u32 own = places[warp][threadIdx.x];
            places[warp][threadIdx.x] = total;
            total += own;
        }
        return total;
    }

    // After `count`, and with `in_all` and `in_earlier` written.
    INLINE void move() const {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        __syncthreads();
        if (threadIdx.x < DIGITS) {
            u32 lower = 0, up_to = in_all[threadIdx.x];
            for (u32 other = 0; other < warp; other++) lower += in_all[32 * other + lane];
            UNROLL for (int gap = 1; gap < 32; gap *= 2) {
                const u32 below = __shfl_up_sync(0xFFFFFFFF, up_to, gap);
                up_to += lane >= gap ? below : 0;
            }
            const u32 start = across<32>(lower, Sum()) + up_to - in_all[threadIdx.x] + in_earlier[threadIdx.x];
            UNROLL for (int other = 0; other < WARPS; other++) places[other][threadIdx.x] += start;
        }
        __syncthreads();
        each_key([&](bool exists, u64 key, u32 digit) {
            u32 peers = __ballot_sync(0xFFFFFFFF, exists);
            UNROLL for (int bit = 0; bit < DIGIT_BITS; bit++) {
                const u32 ones = __ballot_sync(0xFFFFFFFF, digit >> bit & 1);
                peers &= digit >> bit & 1 ? ones : ~ones;
            }
            const u32 start = places[warp][digit], rank = __popc(peers & ((1u << lane) - 1));
            __syncwarp();
            if (exists && rank == 0) places[warp][digit] = start + __popc(peers);
            if (exists) written_by(number)[start + rank] = key;
            __syncwarp();
        });
    }
};

// All passes of a job that has one block.
KERNEL(THREADS) sort_indices(const __grid_constant__ Jobs<Job> jobs) {
    u32 block;
    const Job &job = jobs.own(block);
    pdl_wait();
    for (u32 number = 0; number < job.passes; number++) {
        const Pass pass = {job, 0, number};
        const u32 total = pass.count();
        if (threadIdx.x < DIGITS) in_all[threadIdx.x] = total;
        pass.move();
        __syncthreads();
    }
}

// The two halves of one pass of a job that has several.
KERNEL(THREADS) count_digits(const __grid_constant__ Jobs<Job> jobs) {
    u32 block;
    const Job &job = jobs.own(block);
    pdl_wait();
    const u32 total = Pass{job, block, job.pass}.count();
    if (threadIdx.x < DIGITS) job.counts[block * DIGITS + threadIdx.x] = total;
}

KERNEL(THREADS) move_keys(const __grid_constant__ Jobs<Job> jobs) {
    u32 block, all = 0, earlier = 0;
    const Job &job = jobs.own(block);
    const Pass pass = {job, block, job.pass};
    pdl_wait();
    _Pragma("unroll 16") for (u32 other = threadIdx.x / DIGITS; other < job.blocks; other += THREADS / DIGITS) {
        const u32 own = job.counts[other * DIGITS + threadIdx.x % DIGITS];
        all += own;
        earlier += other < block ? own : 0;
    }
    pass.count();
    atomicAdd(in_all + threadIdx.x % DIGITS, all);
    atomicAdd(in_earlier + threadIdx.x % DIGITS, earlier);
    pass.move();
}
