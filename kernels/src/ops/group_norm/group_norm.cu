// Group norm on channels-last images, or with BACKWARD its gradient. A cluster of CLUSTER blocks takes one slab after another:
// all pixels of a sample, in SIDE vectors of V channels, which are whole groups.
//
// Each thread's pixels pass through a ring of HELD slots in shared memory, and a freed slot is filled at once, so the next slab
// arrives while this one is stored. The last KEPT pixels stay there between the sums and the results. If the slab OVERFLOWS, the
// earlier ones then come a second time.

#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

constexpr int ACTIVE = SIDE * STACKED, THREADS = (ACTIVE + 31) / 32 * 32, OPERANDS = BACKWARD ? 2 : 1;
constexpr int SLAB = SIDE * V, SLABS = CHANNELS / SLAB, GROUPS = SLAB / GROUP;
// A vector is RUNS runs of RUN channels, none of which crosses a group's edge.
constexpr int RUNS = V / RUN;
constexpr u64 STRIDE = (u64)CLUSTER * STACKED * CHANNELS;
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
    u32 slabs, pixels;
    f32 epsilon;
};

typedef Pack<T, V> Piece;
#if BACKWARD
typedef float2 Sums;
#else
// In f64, the mean of squares less the squared mean keeps far more digits than 16-bit values have.
typedef double2 Sums;
#endif

struct Shared {
    Piece held[HELD][OPERANDS][ACTIVE];
    // For each channel, or going forward each run. The padding spreads the banks.
    Sums of_threads[BACKWARD ? V : RUNS][ACTIVE + 1];
    // Slabs take turns in two sets of what the cluster's blocks send. No block sends for slab n + 2 before it has every block's
    // sums of n + 1, and those come after that block has read n.
    struct {
        Sums of_groups[CLUSTER][GROUPS];
#if BACKWARD
        Sums of_channels[CLUSTER][(SLAB + CLUSTER - 1) / CLUSTER];
#endif
    } received[CLUSTER > 1 ? 2 : 1];
    float2 weighted[BACKWARD ? SLAB : 1], of_groups[GROUPS];
    u64 barriers[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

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

// Where a thread stands in its slabs.
struct Place {
    u32 rank = blockIdx.x % CLUSTER, within = threadIdx.x % SIDE * V, first_pixel = rank * STACKED + threadIdx.x / SIDE;
    // The pixels of any thread, and of this one.
    int turns, own_turns;

    INLINE Place(u32 pixels)
        : turns(OVERFLOWS ? divide_up(pixels, CLUSTER * STACKED) : KEPT),
          own_turns(threadIdx.x < ACTIVE ? divide_up(pixels - min(first_pixel, pixels), CLUSTER * STACKED) : 0) {}

    INLINE u64 start(u32 slab, u32 pixels) const {
        return ((u64)(slab / SLABS) * pixels + first_pixel) * CHANNELS + slab % SLABS * SLAB + within;
    }
};

// A thread's queue of pixels, across all its slabs.
struct Ring {
    const Arguments &a;
    const Place &at;
    // The next pixel to fetch, and the slot that it goes to.
    u32 slab = blockIdx.x / CLUSTER, slot = 0;
    int item = 0;
    u64 start = at.start(slab, a.pixels);

    INLINE Ring(const Arguments &a, const Place &at) : a(a), at(at) {}

    INLINE auto &pieces(int ahead) const { return shared_as<Shared>().held[slot + ahead - (slot + ahead < HELD ? 0 : HELD)]; }

    // The values of the pixel that is AHEAD places behind the oldest.
    template <int AHEAD> INLINE void read(f32 (&values)[OPERANDS][V]) const {
        wait_copies<HELD - 1 - AHEAD>();
        EACH(i, OPERANDS) load(pieces(AHEAD)[i][threadIdx.x].elements, values[i]);
    }

    // Replaces the oldest pixel.
    INLINE void fetch() {
        const int turn = OVERFLOWS && item >= at.turns ? item - at.turns : item;
        if (slab < a.slabs && turn < at.own_turns)
            EACH(i, OPERANDS) start_copy(pieces(0)[i][threadIdx.x], a.operands[i] + start + turn * STRIDE);
        commit_copies();
        slot = slot + 1 < HELD ? slot + 1 : 0;
        if (++item == 2 * at.turns - KEPT) item = 0, slab += gridDim.x / CLUSTER, start = at.start(slab, a.pixels);
    }

    // These call `visit(values, turn)` for each of the thread's pixels in a slab. The last stores what that leaves in `values[0]`.
    template <int AHEAD, class Visit> INLINE void sum_one(int turn, Visit visit) const {
        f32 values[OPERANDS][V];
        if (turn < at.own_turns) read<AHEAD>(values), visit(values, turn);
    }

    template <int AHEAD = 0, class Visit> INLINE void sum(Visit visit) {
        if constexpr (AHEAD == 0) for (int turn = 0; turn < at.turns - KEPT; turn++) sum_one<0>(turn, visit), fetch();
        sum_one<AHEAD>(at.turns - KEPT + AHEAD, visit);
        if constexpr (AHEAD + 1 < KEPT) sum<AHEAD + 1>(visit);
    }

    template <class Visit> INLINE void write(T *to, Visit visit) {
#pragma unroll 2
        for (int count = 0; count < at.turns; count++) {
            const int turn = count - KEPT + (count < KEPT ? at.turns : 0);
            f32 values[OPERANDS][V];
            if (turn < at.own_turns) read<0>(values), visit(values), store<PASSING>(to + turn * STRIDE, values[0]);
            fetch();
        }
    }
};

// Blocks store their sums into each other's memory. Such a store counts itself off on the receiver's barrier, which
// saves the fences of a cluster-wide one. No block ends before all that is sent to it has come.
struct Exchange {
    Shared &s;
    u32 round = 0;

    INLINE auto &received() const { return s.received[CLUSTER > 1 ? round % 2 : 0]; }
#if CLUSTER > 1
    INLINE Barrier &barrier(u32 n) const { return (Barrier &)s.barriers[n % 2]; }

    INLINE Exchange(Shared &s) : s(s) {
        if (threadIdx.x == 0) {
            EACH(n, 2) barrier(n).init(1);
            asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        }
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }

    INLINE void begin(u32 count) const {
        if (round == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
        if (threadIdx.x == 0) barrier(round).arrive_expecting(CLUSTER * count * sizeof(Sums));
    }

    INLINE void send(Sums &to, u32 rank, Sums value) const {
#define SEND(type, kind, bits) \
    asm volatile("{ .reg .u32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;" \
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2." type " [to], {%3, %4}, [done]; }" \
                 ::"r"(shared_address(&to)), "r"(shared_address(&barrier(round))), "r"(rank), kind(bits(value.x)), kind(bits(value.y)) : "memory")
        if constexpr (BACKWARD) SEND("b32", "r", __float_as_uint);
        else SEND("b64", "l", __double_as_longlong);
    }

    INLINE void end() const { barrier(round).wait(round / 2 % 2); }
#else
    INLINE Exchange(Shared &s) : s(s) {}
    INLINE void begin(u32) const {}
    INLINE void send(Sums &to, u32, Sums value) const { to = value; }
    INLINE void end() const { __syncthreads(); }
#endif
};

INLINE constexpr int power_of_two_within(int most) { return most < 2 ? 1 : 2 * power_of_two_within(most / 2); }

// The block finds `count` sums, at most MOST, of TERMS terms each, in a fixed order. Several lanes may share one, and they then
// share the COPIES calls of `take(sum, total, copy)`.
template <int MOST, int TERMS, int COPIES = 1, class Term, class Take> INLINE void add_up(int count, Term term, Take take) {
    constexpr int USEFUL = TERMS / 2 > COPIES ? TERMS / 2 : COPIES, SPARE = THREADS / MOST;
    constexpr int LANES = power_of_two_within(SPARE < USEFUL && SPARE < 32 ? SPARE : USEFUL < 32 ? USEFUL : 32);
    const int own = threadIdx.x % LANES;
    for (int sum = threadIdx.x / LANES; sum - lane() / LANES < count; sum += THREADS / LANES) {
        Sums total = {};
#pragma unroll 8
        for (int first = 0; first < TERMS; first += LANES)
            if (sum < count && first + own < TERMS) {
                const Sums value = term(sum, first + own);
                total.x += value.x, total.y += value.y;
            }
        total = {across<LANES>(total.x, Sum()), across<LANES>(total.y, Sum())};
        if (sum < count) for (int copy = own; copy < COPIES; copy += LANES) take(sum, total, copy);
    }
}

// What a thread needs of its channels in one slab.
struct Factors {
    f32 weights[V], biases[V];
    float2 statistics[RUNS];

    INLINE Factors(const Arguments &a, const Place &at, u32 slab) {
        const u32 channel = slab % SLABS * SLAB + at.within;
        load(a.weight + channel, weights);
        if (BACKWARD) EACH(run, RUNS) statistics[run] = a.statistics[(u64)slab * GROUPS + (at.within + run * RUN) / GROUP];
        else load(a.bias + channel, biases);
    }
};

extern "C" __global__ void
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
__launch_bounds__(THREADS, RESIDENT) group_norm(const __grid_constant__ Arguments a) {
    Shared &s = shared_as<Shared>();
    Exchange exchange(s);
    const Place at(a.pixels);
    Ring ring(a, at);
    const auto share = 1 / ((decltype(Sums::x))a.pixels * GROUP);
    pdl_wait();
    // These are asked for a slab ahead, since they queue behind the pixels.
    Factors coming(a, at, blockIdx.x / CLUSTER);
#pragma unroll 4
    for (int slot = 0; slot < HELD; slot++) ring.fetch();

    for (u32 slab = blockIdx.x / CLUSTER; slab < a.slabs; slab += gridDim.x / CLUSTER, exchange.round++) {
        const Factors own = coming;
        coming = Factors(a, at, min(slab + gridDim.x / CLUSTER, a.slabs - 1));
        auto &received = exchange.received();
        const auto send_group = [&](int group, Sums total, int rank) { exchange.send(received.of_groups[at.rank][group], rank, total); };
        const auto of_block = [&](int group, int rank) { return received.of_groups[rank][group]; };
        float2 of_runs[RUNS];
        const auto spread_groups = [&] {
            __syncthreads();
            EACH(run, RUNS) of_runs[run] = s.of_groups[(at.within + run * RUN) / GROUP];
        };
        T *result = a.result + at.start(slab, a.pixels);
#if !BACKWARD
        // A thread sums around its first pixel, so that a large mean costs no digits.
        f32 origins[RUNS] = {}, sums[RUNS] = {}, squares[RUNS] = {};
        ring.sum([&](const f32 (&values)[1][V], int turn) {
            if (turn == 0) EACH(run, RUNS) origins[run] = values[0][run * RUN] * SHRINK;
            EACH(run, RUNS) {
                f32 sum = 0, square = 0;
                EACH(v, RUN) {
                    const f32 gap = fmaf(values[0][run * RUN + v], SHRINK, -origins[run]);
                    sum = v ? sum + gap : gap, square = fmaf(gap, gap, square);
                }
                sums[run] += sum, squares[run] += square;
            }
        });
        if (threadIdx.x < ACTIVE) EACH(run, RUNS) {
            const double sum = (double)origins[run] * (at.own_turns * RUN) + sums[run];
            s.of_threads[run][threadIdx.x] = {sum, (sum + sums[run]) * origins[run] + squares[run]};
        }
        exchange.begin(GROUPS);
        __syncthreads();
        add_up<GROUPS, STACKED * GROUP / RUN, CLUSTER>(GROUPS, [&](u32 group, u32 term) {
            const u32 run = group * (GROUP / RUN) + term % (GROUP / RUN);
            return s.of_threads[run % RUNS][term / (GROUP / RUN) * SIDE + run / RUNS];
        }, send_group);
        exchange.end();
        add_up<GROUPS, CLUSTER>(GROUPS, of_block, [&](int group, Sums total, int) {
            const double mean = total.x * share;
            const f32 variance = total.y * share - mean * mean;
            // Squares that overflow even so give NaN. A factor of 0 would give zeros, and nothing would show it.
            const f32 scale = variance < INF ? SHRINK * rsqrtf(fmaxf(variance, 0.0f) + a.epsilon * SHRINK * SHRINK) : NOT_A_NUMBER;
            s.of_groups[group] = make_float2(mean * (1.0 / SHRINK), scale);
            if (at.rank == 0) a.statistics[(u64)slab * GROUPS + group] = s.of_groups[group];
        });
        spread_groups();
        ring.write(result, [&](f32 (&values)[1][V]) {
            EACH(v, V) values[0][v] = fmaf(values[0][v] - of_runs[v / RUN].x, of_runs[v / RUN].y * own.weights[v], own.biases[v]);
        });
#else
        const auto normed = [&](const f32 (&values)[2][V], int v) { return (values[0][v] - own.statistics[v / RUN].x) * own.statistics[v / RUN].y; };
        Sums sums[V] = {};
        ring.sum([&](const f32 (&values)[2][V], int) {
            EACH(v, V) sums[v].x += values[1][v], sums[v].y = fmaf(values[1][v], normed(values, v), sums[v].y);
        });
        if (threadIdx.x < ACTIVE) EACH(v, V) s.of_threads[v][threadIdx.x] = sums[v];
        if (threadIdx.x < SIDE) EACH(v, V) s.weighted[at.within + v].x = own.weights[v];
        // Each block finishes every CLUSTER-th channel's sums.
        const int channels = divide_up(SLAB - min(at.rank, SLAB), CLUSTER);
        exchange.begin(GROUPS + channels);
        __syncthreads();
        add_up<SLAB, STACKED>(SLAB, [&](u32 channel, u32 row) { return s.of_threads[channel % V][row * SIDE + channel / V]; }, [&](u32 channel, Sums total, int) {
            exchange.send(received.of_channels[at.rank][channel / CLUSTER], channel % CLUSTER, total);
            s.weighted[channel] = {total.x * s.weighted[channel].x, total.y * s.weighted[channel].x};
        });
        __syncthreads();
        add_up<GROUPS, GROUP, CLUSTER>(GROUPS, [&](int group, int channel) { return s.weighted[group * GROUP + channel]; }, send_group);
        exchange.end();
        add_up<GROUPS, CLUSTER>(GROUPS, of_block, [&](int group, Sums total, int) { s.of_groups[group] = {total.x * share, total.y * share}; });
        spread_groups();
        add_up<(SLAB + CLUSTER - 1) / CLUSTER, CLUSTER>(channels, [&](int index, int rank) { return received.of_channels[rank][index]; }, [&](int index, Sums total, int) {
            f32 *parts = a.parts + (u64)(slab / SLABS) * 2 * CHANNELS + slab % SLABS * SLAB + index * CLUSTER + at.rank;
            parts[0] = total.x, parts[CHANNELS] = total.y;
        });
        ring.write(result, [&](f32 (&values)[2][V]) {
            EACH(v, V) {
                const float2 means = of_runs[v / RUN];
                values[0][v] = fmaf(-normed(values, v), means.y, fmaf(values[1][v], own.weights[v], -means.x)) * own.statistics[v / RUN].y;
            }
        });
#endif
    }
}
