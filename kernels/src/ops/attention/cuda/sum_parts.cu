// Adds up dK and dV when a group's query heads were divided between blocks. A thread takes eight columns of one key.

struct Arguments {
    // Its dk and dv are the parts, with `parts` heads for each key head.
    Problem problem;
    Strided<u16> dk, dv;
};

KERNEL(256) sum_parts(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    const u32 chunks = p.size / 8, index = blockIdx.x / p.batch * blockDim.x + threadIdx.x, row = index / chunks;
    const int batch = blockIdx.x % p.batch, key = row / p.key_heads, key_head = row % p.key_heads, column = index % chunks * 8;
    pdl_wait();
    if (key >= p.keys) return;

    f32 sums[2][8] = {};
    _Pragma("unroll 2") for (int part = 0; part < p.parts; part++)
        UNROLL for (int which = 0; which < 2; which++) {
            const u16 *start = (which ? p.dv : p.dk).row(batch, key_head * p.parts + part, key);
            const uint4 eight = __ldcs((const uint4 *)(start + column));
            const u32 pairs[] = {eight.x, eight.y, eight.z, eight.w};
            UNROLL for (int i = 0; i < 8; i++) sums[which][i] += widen(pairs[i / 2], i % 2);
        }
    UNROLL for (int which = 0; which < 2; which++) {
        const f32 *sum = sums[which];
        *(uint4 *)((which ? a.dv : a.dk).row(batch, key_head, key) + column) = {pack(sum[0], sum[1]), pack(sum[2], sum[3]),
                                                                                pack(sum[4], sum[5]), pack(sum[6], sum[7])};
    }
}
