// Joins the results of a split-KV forward pass, weighting each split by its share of the softmax's denominator. A block
// takes one query of one head. Its threads form teams, each of which takes some of the splits in a fixed order.

constexpr int THREADS = 256, TEAM = HEAD / 4, TEAMS = THREADS / TEAM;

struct Arguments {
    Problem problem;
    const f32 *split_out;
    const float2 *split_stats;
    u32 splits;
};

// Four columns of an unnormalised result, whose weights are relative to exp2(peak).
struct Partial {
    float4 out;
    f32 peak, sum;

    INLINE void merge(const Partial &other) {
        const f32 top = fmaxf(peak, other.peak), mine = exp2f(peak - top), theirs = exp2f(other.peak - top);
        out = {out.x * mine + other.out.x * theirs, out.y * mine + other.out.y * theirs, out.z * mine + other.out.z * theirs,
               out.w * mine + other.out.w * theirs};
        peak = top, sum = sum * mine + other.sum * theirs;
    }
};

KERNEL(THREADS) merge_splits(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    __shared__ Partial partials[TEAMS][TEAM];
    const int team = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
    pdl_wait();

    Partial total = {{}, -UNATTENDED, 0};
    _Pragma("unroll 4") for (u32 split = team; split < a.splits; split += TEAMS) {
        const i64 index = (i64)blockIdx.x * a.splits + split;
        const float2 stats = a.split_stats[index];
        const float4 out = ((const float4 *)a.split_out)[index * TEAM + member];
        const f32 sum = stats.x == UNATTENDED ? 0.0f : exp2f(stats.y);
        total.merge({{out.x * sum, out.y * sum, out.z * sum, out.w * sum}, stats.x == UNATTENDED ? -UNATTENDED : stats.x, sum});
    }
    partials[team][member] = total;
    __syncthreads();
    if (team > 0 || 4 * member >= p.size) return;
    UNROLL for (int other = 1; other < TEAMS; other++) total.merge(partials[other][member]);

    const u32 query = blockIdx.x % p.queries, head = blockIdx.x / p.queries;
    const f32 normalise = total.sum == 0 ? 0.0f : 1 / total.sum;
    uint2 *row = (uint2 *)p.out.row(head / p.heads, head % p.heads, query);
    const float4 out = total.out;
    row[member] = {pack(out.x * normalise, out.y * normalise), pack(out.z * normalise, out.w * normalise)};
    if (member == 0) p.stats[blockIdx.x] = total.sum == 0 ? float2{UNATTENDED, 0} : float2{total.peak, log2f(total.sum)};
}
