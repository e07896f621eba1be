// Group norm on channels-last images, or with BACKWARD its gradient. A cluster of CLUSTER blocks takes a slab of one
// sample: all pixels of SIDE vectors of V channels, which are whole groups. Each thread's pixels pass through a ring of
// HELD slots in shared memory, forwards for the sums and backwards for the results. So only if that OVERFLOWS are
// some read twice.

#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

constexpr int THREADS = SIDE * STACKED, SLAB = SIDE * V, SLABS = CHANNELS / SLAB, OPERANDS = BACKWARD ? 2 : 1;
// The pixels that a thread has in flight, and those of the next wave that it asks for.
constexpr int AHEAD = HELD < 12 / OPERANDS ? HELD : 12 / OPERANDS, HINTED = OVERFLOWS ? 0 : 8 / OPERANDS;
// Deviations are multiplied by this power of two, so that their squares overflow late.
constexpr f32 SHRINK = 0x1p-40f;

struct Arguments {
    // The images, and the result's gradient.
    const T *operands[2];
    const f32 *weight, *bias;
    // Each group's mean and one over its deviation, as [samples, groups, 2].
    float2 *statistics;
    // The gradients of the bias and the weight, as [samples, 2, CHANNELS].
    f32 *parts;
    T *result;
    // The clusters that run at once.
    u32 wave, pixels;
    f32 epsilon;
};

typedef Pack<T, V> Piece;
#if BACKWARD
typedef f32 Total;
#else
// In f64, the mean of squares less the squared mean keeps far more digits than 16-bit values have.
typedef double Total;
#endif

struct Shared {
    Piece held[HELD][OPERANDS][THREADS];
    Total of_threads[STACKED][SLAB], of_blocks[CLUSTER][2][SLAB];
    float2 of_groups[SLAB / GROUP];
    f32 weights[SLAB];
#if CLUSTER > 1
    Barrier has_blocks;
#endif
};

INLINE void start_copy(Piece &to, const T *from) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Piece) == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(&to)), "l"(from) : "memory");
    else
#endif
        to = *(const Piece *)from;
}

INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the newest PENDING commits.
template <int PENDING> INLINE void wait_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#if CLUSTER > 1

// Blocks store their sums into each other's memory. Such a store counts itself off on the receiver's barrier, which
// saves the fences of a cluster-wide one. No block ends before all that is sent to it has come.
INLINE void open_exchange(Shared &s) {
    if (threadIdx.x == 0) {
        s.has_blocks.init(1);
        s.has_blocks.arrive_expecting(sizeof(s.of_blocks));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

INLINE void begin_exchange() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

INLINE void send(Shared &s, Total &to, Total value) {
#define SEND(type) "{ .reg .u32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;" \
                   "st.async.shared::cluster.mbarrier::complete_tx::bytes." type " [to], %3, [done]; }"
    const u32 address = shared_address(&to), barrier = shared_address(&s.has_blocks);
    EACH(rank, CLUSTER) {
        if constexpr (BACKWARD) asm volatile(SEND("b32")::"r"(address), "r"(barrier), "r"(rank), "r"(__float_as_uint(value)) : "memory");
        else asm volatile(SEND("b64")::"r"(address), "r"(barrier), "r"(rank), "l"(__double_as_longlong(value)) : "memory");
    }
}

INLINE void end_exchange(Shared &s) {
    s.has_blocks.wait(0);
    for (int at = threadIdx.x; at < 2 * SLAB; at += THREADS) {
        Total total = 0;
        EACH(rank, CLUSTER) total += s.of_blocks[rank][at / SLAB][at % SLAB];
        s.of_blocks[0][at / SLAB][at % SLAB] = total;
    }
}

#else

INLINE void open_exchange(Shared &) {}
INLINE void begin_exchange() {}
INLINE void send(Shared &, Total &to, Total value) { to = value; }
INLINE void end_exchange(Shared &) {}

#endif

// Adds up all threads' two sums for each channel, in a fixed order, into `of_blocks[0]`.
INLINE void sum_channels(Shared &s, const Total (&sums)[2][V]) {
    begin_exchange();
    EACH(which, 2) {
        // Transposed, for no bank conflicts.
        EACH(v, V) s.of_threads[threadIdx.x / SIDE][v * SIDE + threadIdx.x % SIDE] = sums[which][v];
        __syncthreads();
        for (int at = threadIdx.x; at < SLAB; at += THREADS) {
            Total totals[4] = {};
            EACH(row, STACKED) totals[row % 4] += s.of_threads[row][at];
            send(s, s.of_blocks[blockIdx.x % CLUSTER][which][at % SIDE * V + at / SIDE], (totals[0] + totals[1]) + (totals[2] + totals[3]));
        }
        if (which == 0) __syncthreads();
    }
    end_exchange(s);
    __syncthreads();
}

extern "C" __global__ void
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
__launch_bounds__(THREADS, RESIDENT) group_norm(const __grid_constant__ Arguments a) {
    Shared &s = shared_as<Shared>();
    open_exchange(s);
    const u32 rank = blockIdx.x % CLUSTER, first_channel = blockIdx.x / CLUSTER % SLABS * SLAB, sample = blockIdx.x / CLUSTER / SLABS;
    const u32 within = threadIdx.x % SIDE * V, channel = first_channel + within, first_pixel = rank * STACKED + threadIdx.x / SIDE;
    const int turns = divide_up(a.pixels - min(first_pixel, a.pixels), CLUSTER * STACKED);
    const u64 start = ((u64)sample * a.pixels + first_pixel) * CHANNELS + channel;
    constexpr u64 STRIDE = (u64)CLUSTER * STACKED * CHANNELS;
    float2 *statistics = a.statistics + ((u64)sample * CHANNELS + first_channel) / GROUP;

    // The same thread of the next wave. Its first pixels are asked into the L2 cache while this one waits for the sums.
    const u32 later = blockIdx.x / CLUSTER + a.wave;
    const u64 later_start = ((u64)(later / SLABS) * a.pixels + first_pixel) * CHANNELS + later % SLABS * SLAB + within;
    const int hinted = later < gridDim.x / CLUSTER && threadIdx.x % SIDE % 2 == 0 ? min(turns, HINTED) : 0;

    const auto fetch = [&](int turn) {
        if (turn >= 0 && turn < turns) EACH(i, OPERANDS) start_copy(s.held[(u32)turn % HELD][i][threadIdx.x], a.operands[i] + start + turn * STRIDE);
        commit_copies();
    };
    // These call `visit(values)` for each of the thread's pixels. The second stores what that leaves in `values[0]`.
    const auto sum_pixels = [&](auto visit) {
#pragma unroll 2
        for (int turn = 0; turn < turns; turn++) {
            f32 values[OPERANDS][V];
            wait_copies<AHEAD - 1>();
            EACH(i, OPERANDS) load(s.held[(u32)turn % HELD][i][threadIdx.x].elements, values[i]);
            visit(values);
            fetch(turn + AHEAD);
        }
        for (int turn = 0; turn < hinted; turn++)
            EACH(i, OPERANDS) asm volatile("prefetch.global.L2 [%0];" ::"l"(a.operands[i] + later_start + turn * STRIDE));
    };
    const auto write_pixels = [&](auto visit) {
#pragma unroll 2
        for (int turn = turns - 1; turn >= 0; turn--) {
            f32 values[OPERANDS][V];
            if (OVERFLOWS) wait_copies<HELD - 1>();
            EACH(i, OPERANDS) load(s.held[(u32)turn % HELD][i][threadIdx.x].elements, values[i]);
            visit(values);
            store<PASSING>(a.result + start + turn * STRIDE, values[0]);
            if (OVERFLOWS) fetch(turn - HELD);
        }
    };

    pdl_wait();
    EACH(turn, AHEAD) fetch(turn);
    f32 weights[V], means[V], scales[V];
    load(a.weight + channel, weights);
    const Total share = 1 / ((Total)a.pixels * GROUP);

#if !BACKWARD
    // A thread sums around its first pixel, so that a large mean costs no digits.
    f32 biases[V], origins[V] = {}, sums[V] = {}, squares[V] = {};
    load(a.bias + channel, biases);
    if (turns > 0) load(a.operands[0] + start, origins);
    EACH(v, V) origins[v] *= SHRINK;
    sum_pixels([&](const f32 (&values)[1][V]) {
        EACH(v, V) {
            const f32 gap = fmaf(values[0][v], SHRINK, -origins[v]);
            sums[v] += gap, squares[v] = fmaf(gap, gap, squares[v]);
        }
    });
    double moments[2][V];
    EACH(v, V) {
        moments[0][v] = (double)origins[v] * turns + sums[v];
        moments[1][v] = (moments[0][v] + sums[v]) * origins[v] + squares[v];
    }
    sum_channels(s, moments);
    for (int group = threadIdx.x; group < SLAB / GROUP; group += THREADS) {
        double mean = 0, square = 0;
#pragma unroll 8
        for (int at = group * GROUP; at < (group + 1) * GROUP; at++) mean += s.of_blocks[0][0][at], square += s.of_blocks[0][1][at];
        mean *= share;
        const f32 variance = square * share - mean * mean;
        // Squares that overflow even so give NaN. A factor of 0 would give zeros, and nothing would show it.
        const f32 scale = variance < INF ? SHRINK * rsqrtf(fmaxf(variance, 0.0f) + a.epsilon * SHRINK * SHRINK) : NOT_A_NUMBER;
        s.of_groups[group] = make_float2(mean * (1.0 / SHRINK), scale);
        if (rank == 0) statistics[group] = s.of_groups[group];
    }
    __syncthreads();
    EACH(v, V) means[v] = s.of_groups[(within + v) / GROUP].x, scales[v] = s.of_groups[(within + v) / GROUP].y * weights[v];
    write_pixels([&](f32 (&values)[1][V]) { EACH(v, V) values[0][v] = fmaf(values[0][v] - means[v], scales[v], biases[v]); });
#else
    f32 sums[2][V] = {};
    EACH(v, V) means[v] = statistics[(within + v) / GROUP].x, scales[v] = statistics[(within + v) / GROUP].y;
    if (threadIdx.x < SIDE) EACH(v, V) s.weights[within + v] = weights[v];
    sum_pixels([&](const f32 (&values)[2][V]) {
        EACH(v, V) sums[0][v] += values[1][v], sums[1][v] = fmaf(values[1][v], (values[0][v] - means[v]) * scales[v], sums[1][v]);
    });
    sum_channels(s, sums);
    for (int group = threadIdx.x; group < SLAB / GROUP; group += THREADS) {
        f32 mean = 0, along = 0;
#pragma unroll 8
        for (int at = group * GROUP; at < (group + 1) * GROUP; at++)
            mean = fmaf(s.of_blocks[0][0][at], s.weights[at], mean), along = fmaf(s.of_blocks[0][1][at], s.weights[at], along);
        s.of_groups[group] = make_float2(mean * share, along * share);
    }
    for (int at = threadIdx.x; rank == 0 && at < 2 * SLAB; at += THREADS)
        a.parts[((u64)sample * 2 + at / SLAB) * CHANNELS + first_channel + at % SLAB] = s.of_blocks[0][at / SLAB][at % SLAB];
    __syncthreads();
    f32 offsets[V], slopes[V];
    EACH(v, V) offsets[v] = s.of_groups[(within + v) / GROUP].x, slopes[v] = s.of_groups[(within + v) / GROUP].y * scales[v];
    write_pixels([&](f32 (&values)[2][V]) {
        EACH(v, V) values[0][v] = fmaf(means[v] - values[0][v], slopes[v], fmaf(values[1][v], weights[v], -offsets[v])) * scales[v];
    });
#endif
}
