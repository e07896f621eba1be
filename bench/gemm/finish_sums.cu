// Adds the `parts` rows of an epilogue's partial sums in a fixed order. A block has 32 columns, and each of its warps
// every sixteenth row.

constexpr int WARPS = 16;

struct Arguments {
    const f32 *partials;
    f32 *sums;
    u32 parts, length;
};
extern "C" __device__ const u32 shared_bytes = 0;

KERNEL(32 * WARPS) finish_sums(const Arguments a) {
    __shared__ f32 shares[WARPS][32];
    const u32 warp = threadIdx.x / 32, column = 32 * blockIdx.x + lane();
    pdl_wait();
    f32 sum = 0;
    if (column < a.length)
        _Pragma("unroll 8") for (u32 part = warp; part < a.parts; part += WARPS) sum += a.partials[(u64)part * a.length + column];
    shares[warp][lane()] = sum;
    __syncthreads();
    if (warp > 0 || column >= a.length) return;
    UNROLL for (int other = 1; other < WARPS; other++) sum += shares[other][lane()];
    a.sums[column] = sum;
}
