// What both passes of the persistent recurrence share. A cluster of BLOCKS blocks takes eight sequences through all their
// steps. Each warp owns eight units, and each thread one unit of two sequences, which is where a tensor core leaves
// its sums. Units past HIDDEN and sequences past the batch are zeros.
//
// Defined before: T, IS_BF16, IS_GRU, IS_REVERSED, HAS_LENGTHS, HIDDEN, WARPS, BLOCKS, HELD, AHEAD and SHARED_BYTES.

constexpr int THREADS = 32 * WARPS, UNITS = 8 * WARPS * BLOCKS, FRAGMENTS = UNITS / 8;
constexpr int GATES = IS_GRU ? 3 : 4, SIDES = IS_GRU ? 2 : 1, INPUT = 0, RECURRENT = SIDES - 1;

// Whether a side has a gate that goes into one of a unit's four sums, and which one that is.
INLINE bool feeds(int side, int sum) { return !IS_GRU || sum != 2 + side; }
INLINE int gate_of(int sum) { return min(sum, GATES - 1); }

// Where the step that comes as number `step` lies in the sequences.
INLINE u64 time_of(u32 step, u32 steps) { return IS_REVERSED ? steps - 1 - step : step; }

#define CLUSTER_KERNEL extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(THREADS, 1)

// Where a thread stands.
struct Place {
    u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, block = blockIdx.x % BLOCKS;
    // Its row of an 8 x 8 matrix, and its pair of columns.
    u32 row = lane / 4, pair = lane % 4;
    u32 first_unit = 8 * (block * WARPS + warp), unit = first_unit + row;
    u64 first_sequence = 8ull * (blockIdx.x / BLOCKS);
    u64 batch;

    INLINE Place(u64 batch) : batch(batch) {}

    // Whether the warp's units exist, and the cluster's sequence number `sequence` does.
    INLINE bool has(u32 sequence) const { return first_unit < HIDDEN && first_sequence + sequence < batch; }

    // The thread's two elements of a [batch, HIDDEN] state.
    INLINE void read(const T *state, float (&to)[2]) const {
        UNROLL for (int i = 0; i < 2; i++)
            to[i] = has(2 * pair + i) ? (float)state[(first_sequence + 2 * pair + i) * HIDDEN + unit] : 0.0f;
    }

    INLINE void write(T *state, const float (&from)[2]) const {
        UNROLL for (int i = 0; i < 2; i++)
            if (has(2 * pair + i)) state[(first_sequence + 2 * pair + i) * HIDDEN + unit] = from[i];
    }

    // The warp's sums of a step are 32 pieces of 16 bytes. This is the lane's, among [batch, GATES, HIDDEN] gates.
    INLINE u64 piece() const { return ((first_sequence + lane % 8) * GATES + gate_of(lane / 8)) * HIDDEN + first_unit; }
    INLINE bool has_piece(int side) const { return has(lane % 8) && feeds(side, lane / 8); }
};

// The lengths of a thread's two sequences.
struct Lengths {
    u32 of[2];

    INLINE Lengths(const i64 *lengths, const Place &at) {
        UNROLL for (int i = 0; i < 2; i++)
            of[i] = HAS_LENGTHS && at.has(2 * at.pair + i) ? lengths[at.first_sequence + 2 * at.pair + i] : 0;
    }

    INLINE bool is_padding(int i, u32 time) const { return HAS_LENGTHS && time >= of[i]; }
};

template <bool BF16 = IS_BF16> INLINE u32 packed(float low, float high) {
    u32 word;
    if constexpr (BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}

template <bool BF16 = IS_BF16> INLINE float unpacked(u32 word, int half) {
    if constexpr (BF16) return __uint_as_float(half ? word & 0xFFFF0000 : word << 16);
    f16 value;
    value.bits = half ? word >> 16 : word;
    return value;
}

// The sigmoid of scale x. The hardware's tanh would save little, and is too coarse for a forget gate near 1.
INLINE float logistic(float x, float scale) {
    x *= -1.44269504f * scale;
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE float sigmoid(float x) { return logistic(x, 1.0f); }
// tanh.
INLINE float squash(float x) { return fmaf(logistic(x, 2.0f), 2.0f, -1.0f); }

INLINE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Adds a 16 x 16 matrix times a 16 x 8 one to `sums`.
INLINE void multiply(float (&sums)[4], uint4 a, u32 upper, u32 lower) {
#define MMA(type)                                                                                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                                         \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                          \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(upper), "r"(lower))
    if constexpr (IS_BF16) MMA("bf16");
    else MMA("f16");
}

// Reads four 8 x 8 matrices. Each lane names one of their rows.
template <bool TRANSPOSED> INLINE void load_matrices(const uint4 *row, u32 (&to)[4]) {
#define LOAD(how)                                                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"                    \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory")
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
}

// The block's part of the recurrent matrix, as the tensor cores take it: HELD fragments in each thread's registers,
// and the rest in shared memory.
struct Weights {
    typedef uint4 Overflow[FRAGMENTS > HELD ? (FRAGMENTS - HELD) * THREADS : 1];
    uint4 held[HELD];
    uint4 *rest;

    template <class Fragment> INLINE Weights(Overflow &overflow, Fragment fragment) : rest(overflow + threadIdx.x) {
        UNROLL for (int i = HELD; i < FRAGMENTS; i++) rest[(i - HELD) * THREADS] = fragment(i);
        UNROLL for (int i = 0; i < HELD; i++) held[i] = fragment(i);
    }

    INLINE uint4 operator[](int i) const { return i < HELD ? held[i] : rest[(i - HELD) * THREADS]; }
};

// Starts a copy to shared memory, of zeros unless `exists`.
template <class Piece> INLINE void fetch(Piece *to, const void *from, bool exists = true) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(shared_address(to)), "l"(from), "n"(sizeof(Piece)), "r"(exists ? (u32)sizeof(Piece) : 0)
                 : "memory");
}

INLINE void end_fetches() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// With AHEAD - 1 steps' fetches under way, waits for the warp's oldest.
INLINE void await_fetches() {
    asm volatile("cp.async.wait_group %0;" :: "n"(AHEAD - 2) : "memory");
    __syncwarp();
}

INLINE void sync_cluster() {
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// What a block gets from its cluster in each round: COUNT pieces of 16 bytes. Stores count themselves off on the
// receiver's barrier, so that a round costs one trip and no fence.
//
// Rounds take turns in two boxes. Nobody sends round n + 2 before having round n + 1 from every block, and a block
// completes that only after reading round n.
template <int COUNT> struct Mail {
    uint4 boxes[2][COUNT];
    u64 barriers[2];

    // The whole cluster calls this before anything is sent.
    INLINE void open() {
        if (threadIdx.x == 0) {
            UNROLL for (int box = 0; box < 2; box++)
                asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(shared_address(barriers + box)) : "memory");
            asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        }
        __syncwarp();
        sync_cluster();
    }

    // The address in another block of a part of this.
    INLINE u32 in_block(const void *own, u32 block) {
        u32 address;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(this)), "r"(block));
        return address + (shared_address(own) - shared_address(this));
    }

    INLINE void send(u32 round, u32 block, u32 slot, uint4 piece) {
        u32 to = in_block(&boxes[round % 2][slot], block), barrier = in_block(barriers + round % 2, block);
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                     :: "r"(to), "r"(barrier), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w) : "memory");
    }

    // Every thread calls this after its sends of a round.
    INLINE void expect(u32 round) {
        if (threadIdx.x == 0)
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                         :: "r"(shared_address(barriers + round % 2)), "n"(COUNT * sizeof(uint4)) : "memory");
    }

    INLINE const uint4 *receive(u32 round) {
        u32 is_full;
        do asm volatile("{ .reg .pred full;"
                        "mbarrier.try_wait.parity.acquire.cluster.shared.b64 full, [%1], %2;"
                        "selp.u32 %0, 1, 0, full; }"
                        : "=r"(is_full) : "r"(shared_address(barriers + round % 2)), "r"(round / 2 % 2) : "memory");
        while (!is_full);
        __syncwarp();
        return boxes[round % 2];
    }
};

// A sigmoid above a half is kept as minus its distance from 1. Rounded whole, a forget gate near 1 would lose its slope, and
// put the gradient of a long memory out by the same factor in every step.
INLINE u32 packed_sigmoids(const float (&gates)[2]) {
    auto folded = [](float gate) { return gate > 0.5f ? copysignf(1.0f - gate, -1.0f) : gate; };
    return packed<false>(folded(gates[0]), folded(gates[1]));
}

INLINE float unpacked_sigmoid(u32 word, int half) {
    const float folded = unpacked<false>(word, half);
    return word & 0x8000u << 16 * half ? 1.0f + folded : folded;
}

// What the forward pass keeps, in the order of the threads: each step's activated gates, and then the cells before
// each step and after the last. Gates lie within [-1, 1], where f16 is the more precise of the narrow types. A GRU's third
// sum has no such bound, and is kept as it is, in T.
struct Reserve {
    u64 threads = (u64)gridDim.x * THREADS;
    uint4 *first_gates;
    float2 *first_cells;

    INLINE Reserve(uint4 *start, u32 steps)
        : first_gates(start + thread_index()), first_cells((float2 *)(start + steps * threads) + thread_index()) {}
    INLINE uint4 *gates(u32 step) const { return first_gates + step * threads; }
    INLINE float2 *cells(u32 step) const { return first_cells + step * threads; }
};

template <class Shared> INLINE Shared &shared_memory() {
    static_assert(sizeof(Shared) <= SHARED_BYTES);
    extern __shared__ uint4 memory[];
    return *(Shared *)memory;
}
