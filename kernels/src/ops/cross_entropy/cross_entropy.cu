// Cross-entropy over dense rows of T, read V elements at a time. A cluster of BLOCKS shares a row, in equal parts.

INLINE f32 finite_or_zero(f32 max) { return max == -INF ? 0.0f : max; }

// As __expf, but a result below 2^-126 is zero, which saves the instructions that would scale it.
INLINE f32 exponential(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
    return x;
}

// The first KEPT elements of a block's part wait here for the gradient's pass. The L2 cache cannot hold all long rows at once.
extern __shared__ Pack<T, V> kept[];

// These 16 bytes are the first to leave the L2 cache.
INLINE void start_to_keep(const T *row, u32 column) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, policy; }" ::"r"((u32)__cvta_generic_to_shared(kept + column / V)),
                 "l"(row + column)
                 : "memory");
}

// Each block of the cluster gives COUNT values. Thread t gets those of block t % BLOCKS. A kernel may call it once for each COUNT.
template <int COUNT> INLINE void exchange(f32 (&values)[COUNT]) {
    __shared__ f32 all[BLOCKS][COUNT];
    if (threadIdx.x < BLOCKS)
        UNROLL for (int i = 0; i < COUNT; i++)
            asm volatile("{ .reg .u32 to; mapa.shared::cluster.u32 to, %0, %1; st.shared::cluster.f32 [to], %2; }" ::"r"(
                             (u32)__cvta_generic_to_shared(all[blockIdx.x % BLOCKS] + i)),
                         "r"(threadIdx.x), "f"(values[i])
                         : "memory");
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    UNROLL for (int i = 0; i < COUNT; i++) values[i] = all[threadIdx.x % BLOCKS][i];
}

// One pass over a row: each thread keeps a running maximum, and rescales its sum when that grows.
struct Statistics {
    // `total` is the sum of exp(shifted(x)), or 1 for a row that is all -inf.
    f32 shift, total;

    INLINE Statistics(const T *row, u64 width, u32 lane) {
        // A block may write to another only once that has started.
        if constexpr (BLOCKS > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
        f32 max = -INF;
        total = 0;
        const auto take = [&](const T *from) {
            f32 x[V], grown = max;
            load(from, x);
            UNROLL for (int i = 0; i < V; i++) grown = fmaxf(grown, x[i]);
            total *= exponential(max - finite_or_zero(grown));
            max = grown;
            UNROLL for (int i = 0; i < V; i++) total += exponential(x[i] - finite_or_zero(max));
        };
        const u32 kept_width = min(width, (u64)KEPT);
        if constexpr (KEPT > 0)
            for (u32 column = lane * V; column < kept_width; column += LANES * V) start_to_keep(row, column);
#pragma unroll 2
        for (u64 column = KEPT + lane * V; column < width; column += LANES * V) take(row + column);
        if constexpr (KEPT > 0) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            for (u32 column = lane * V; column < kept_width; column += LANES * V) take(kept[column / V].elements);
        }
        const f32 largest = across<LANES>(max, Max());
        shift = finite_or_zero(largest);
        total *= __expf(max - shift);
        if (shift == INF) {
            total = 0;
#pragma unroll 1
            for (u64 column = lane; column < width; column += LANES) total += exponential(shifted(row[column]));
        }
        total = across<LANES>(total, Sum());
        if constexpr (BLOCKS > 1) {
            asm volatile("barrier.cluster.wait;" ::: "memory");
            f32 part[] = {largest, total};
            exchange(part);
            shift = finite_or_zero(across<BLOCKS>(part[0], Max()));
            total = across<BLOCKS>(part[1] * exponential(shifted(part[0])), Sum());
        }
        if (total == 0.0f) total = 1;
    }

    // x - shift, but 0 where both are +inf, so that such elements share all the weight.
    INLINE f32 shifted(f32 x) const { return x == shift ? 0.0f : x - shift; }
};

// `shares` and `gradient` are null where only the losses are wanted. `gradient` may be `logits`.
extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, BLOCKS > 1 ? 4 : THREADS < 1024 ? 1 : 2)
cross_entropy(const T *logits, const i64 *targets, const f32 *shares, f32 *losses, T *gradient, u64 rows, u64 classes, u64 share_stride,
              f32 smoothing) {
    Row row(rows * BLOCKS);
    const u64 part = (classes / V + BLOCKS - 1) / BLOCKS * V, start = row.index % BLOCKS * part, len = min(part, classes - start);
    row.index /= BLOCKS;
    pdl_wait();
    logits += row.index * classes + start;
    const bool counts = targets[row.index] != IGNORED;
    const u64 target = targets[row.index] - start, width = counts ? len : 0;
    // The label's logit is read before the barriers, after which another thread may write over it.
    __shared__ f32 chosen[THREADS / LANES];
    if (row.lane == 0 && start == 0 && target < classes) chosen[threadIdx.x / LANES] = logits[target];
    __syncwarp();
    const Statistics statistics(logits, width, row.lane);
    const f32 other = smoothing / classes;
    f32 spread = 0;
    if (smoothing != 0.0f) {
        for (u64 column = row.lane; column < width; column += LANES) spread += other * statistics.shifted(logits[column]);
        f32 part[] = {across<LANES>(spread, Sum())};
        if constexpr (BLOCKS > 1) exchange(part);
        spread = across<BLOCKS>(part[0], Sum());
    }
    if (!row.is_real) return;
    if (row.lane == 0 && start == 0) {
        // A share of 0 counts for nothing, even against an infinite distance.
        const f32 own = target >= classes ? NOT_A_NUMBER : smoothing == 1.0f ? 0.0f : statistics.shifted(chosen[threadIdx.x / LANES]);
        losses[row.index] = counts ? logf(statistics.total) - ((1.0f - smoothing) * own + spread) : 0.0f;
    }
    if (gradient == nullptr) return;
    gradient += row.index * classes + start;
    const f32 share = shares[row.index * share_stride], scale = share / statistics.total;
    // This rare case has its own loop, which saves the usual one a comparison for each logit.
    if (counts && statistics.shift == INF) {
#pragma unroll 1
        for (u64 column = row.lane; column < len; column += LANES) {
            const f32 wanted = column == target ? other + (1.0f - smoothing) : other;
            gradient[column] = (T)(exponential(statistics.shifted(logits[column])) * scale - wanted * share);
        }
        return;
    }
    // Backwards, since the end of the row is likeliest to be still in the cache.
    for (i64 column = len - V - row.lane * V; column >= 0; column -= LANES * V) {
        f32 x[V] = {};
        if (counts) {
            if (KEPT > 0 && column < KEPT) load(kept[column / V].elements, x);
            else load<PASSING>(logits + column, x);
            UNROLL for (int i = 0; i < V; i++) x[i] = exponential(x[i] - statistics.shift) * scale - other * share;
            const u64 own = target - column;
            if (own < V) UNROLL for (int i = 0; i < V; i++) x[i] -= (u32)own == i ? (1.0f - smoothing) * share : 0.0f;
        }
        store<PASSING>(gradient + column, x);
    }
}
