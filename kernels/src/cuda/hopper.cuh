// Hopper's asynchronous machinery as named types: mbarriers, pipelines, TMA copies and wgmma. Needs tile.cuh and the
// target sm_90a. With WATCHDOG defined as 1, a wait that would hang traps instead; ptxas may then ignore setmaxnreg, and spill.

constexpr int WARPGROUP = 128;
constexpr int SHARED_LIMIT = 227 * 1024;

// True in one lane of a converged warp, the same one every time.
INLINE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Moves registers between the warpgroups of a block. Each role must be one branch of a single if/else.
template <int COUNT> INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <class Ready> INLINE void spin_until(Ready ready) {
#if WATCHDOG
    for (const i64 start = clock64(); !ready();)
        if (clock64() - start > 1ll << 30) __trap();
#else
    while (!ready()) {}
#endif
}

// ---- Barriers ----

// An mbarrier. A phase ends when all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
    u64 state;

    INLINE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    INLINE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // Whether the phase with this parity has ended. A new barrier counts as having just ended an odd phase.
    INLINE bool test(u32 parity) {
        u32 ended;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return ended;
    }

    INLINE void wait(u32 parity) {
        spin_until([&] {
            u32 ended;
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(ended)
                         : "r"(shared_address(this)), "r"(parity)
                         : "memory");
            return ended;
        });
    }
};

// The barriers of a ring of buffers. Producers and consumers each count the uses: use `n` is of buffer `n % DEPTH`.
template <int DEPTH> struct Pipeline {
    Barrier filled[DEPTH], emptied[DEPTH];

    // Every thread of a consumer arrives. That costs no more than electing a lane, and racecheck can follow it.
    INLINE void init(u32 producer_threads, u32 consumer_threads) {
        for (int i = 0; i < DEPTH; i++) filled[i].init(producer_threads), emptied[i].init(consumer_threads);
    }

    // The producer waits until the buffer is free, and gets the barrier on which to report it filled.
    INLINE Barrier &acquire(u32 n) {
        emptied[n % DEPTH].wait(~(n / DEPTH) & 1);
        return filled[n % DEPTH];
    }

    // For a producer that fills the buffer with ordinary stores.
    INLINE void publish(u32 n) { filled[n % DEPTH].arrive(); }

    // While wgmma loads shared memory, even a wait that succeeds at once takes over 100 cycles. This asks ahead of time.
    INLINE bool is_free(u32 n) { return emptied[n % DEPTH].test(~(n / DEPTH) & 1); }

    INLINE void wait(u32 n) { filled[n % DEPTH].wait(n / DEPTH & 1); }
    INLINE void release(u32 n) { emptied[n % DEPTH].arrive(); }
};

// A named barrier, by its number and the threads that meet at it.
template <int NUMBER, int THREADS> struct NamedBarrier {
    static INLINE void sync() { asm volatile("bar.sync %0, %1;" ::"n"(NUMBER), "n"(THREADS) : "memory"); }

    // Also tells every thread whether any of them voted for it.
    static INLINE bool any(bool vote) {
        u32 result;
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
                     : "=r"(result)
                     : "r"((u32)vote), "n"(NUMBER), "n"(THREADS)
                     : "memory");
        // Unless ptxas sees that the whole warp agrees, it serialises any wgmma that follows a branch on the result.
        return __any_sync(WHOLE_WARP, result);
    }
};

// Makes PLAYERS warpgroups take turns, on named barriers 1 to PLAYERS, so that one's matmuls overlap the others'
// arithmetic. All must take the same number of turns.
template <int PLAYERS> struct PingPong {
    int group;

    INLINE explicit PingPong(int group) : group(group) {
        if (group == PLAYERS - 1) pass();
    }
    INLINE void wait() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
    INLINE void pass() const { asm volatile("bar.arrive %0, 256;" ::"r"(group == PLAYERS - 1 ? 1 : 2 + group) : "memory"); }

    // Takes the turn that the last warpgroup passed on at its end.
    INLINE void finish() const {
        if (group == 0) wait();
    }
};

// Orders ordinary accesses against those of TMA and wgmma, which a barrier alone does not. It may stand on either
// side of the barrier.
INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// ---- TMA ----

// What cuTensorMapEncodeTiled makes, for four dimensions, a box one panel wide and the 128-byte swizzle. It must lie in
// a __grid_constant__ argument. Loads give zeros outside the tensor, and stores skip what is outside.
struct alignas(64) TensorMap {
    u64 opaque[16];

    INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

    // The caller announces the box's bytes to the barrier.
    INLINE void load_panel(u32 to, Barrier &done, int column, int row, int z, int w) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
                     "l"(this), "r"(shared_address(&done)), "r"(column), "r"(row), "r"(z), "r"(w)
                     : "memory");
    }

    // The box has ROWS rows.
    template <int ROWS, int COLUMNS> INLINE void load(Tile<ROWS, COLUMNS> &to, Barrier &done, int row, int z, int w) const {
        UNROLL for (int column = 0; column < COLUMNS; column += PANEL) load_panel(to.address(0, 0, column), done, column, row, z, w);
    }

    INLINE void store(u32 from, int column, int row, int z, int w) const {
        asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(this),
                     "r"(from), "r"(column), "r"(row), "r"(z), "r"(w)
                     : "memory");
    }
};

// Copies of contiguous bytes, in multiples of 16.
INLINE void bulk_load(void *to, const void *from, u32 bytes, Barrier &done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
}

INLINE void bulk_store(void *to, const void *from, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)), "r"(bytes)
                 : "memory");
}

INLINE void bulk_add_f32(void *to, const void *from, u32 bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(from)), "r"(bytes)
                 : "memory");
}

// A thread's stores complete in committed groups. The waits let the newest PENDING groups go on.
INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void wait_stores_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
template <int PENDING> INLINE void wait_stores_written() {
    asm volatile("cp.async.bulk.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Writes 16 rows of one panel from an operand's registers.
template <int ROWS> INLINE void write_rows(Tile<ROWS, PANEL> &to, int row, const u32 *from) {
    UNROLL for (int column = 0; column < PANEL; column += 16, from += 4)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         to.address(block_chunk(), row, column)),
                     "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                     : "memory");
}

// Waits until all but the newest PENDING of a warp's `store_panel` calls have read their buffers.
template <int PENDING> INLINE void wait_panels_read() {
    if (elect_one()) wait_stores_read<PENDING>();
    __syncwarp();
}

// Rounds one panel of a warp's accumulator and stores it through 16 free rows of a buffer. The map's box has 16 rows.
template <int ROWS>
INLINE void store_panel(const TensorMap &map, const f32 *from, Tile<ROWS, PANEL> &buffer, int buffer_row, int column, int row,
                        int z, int w) {
    u32 rounded[PANEL / 4];
    UNROLL for (int i = 0; i < PANEL / 4; i++) rounded[i] = pack(from[2 * i], from[2 * i + 1]);
    write_rows(buffer, buffer_row, rounded);
    fence_async_shared();
    __syncwarp();
    if (elect_one()) {
        map.store(buffer.address(0, buffer_row, 0), column, row, z, w);
        commit_stores();
    }
}

// ---- wgmma ----

// A wgmma operand in shared memory. It is K-major if the matmul's inner dimension runs along the tile's rows, and
// MN-major (TRANSPOSED) if it runs down the columns.
template <bool TRANSPOSED, int PANEL_BYTES> struct SharedOperand {
    // The low word of the matrix descriptor: the address and the step between panels, both in units of 16 bytes.
    u32 low;

    SharedOperand() = default;
    INLINE explicit SharedOperand(u32 address) : low((address & 0x3FFFF) / 16 + (PANEL_BYTES / 16 << 16)) {}

    // The descriptor of the 16 inner positions from `inner`, starting `outer` positions (whole panels) further on.
    INLINE u64 descriptor(int inner, int outer = 0) const {
        const int bytes = TRANSPOSED ? inner * 128 + outer / PANEL * PANEL_BYTES
                                     : inner / PANEL * PANEL_BYTES + inner % PANEL * 2 + outer * 128;
        constexpr u64 EIGHT_ROWS = 1024ull / 16 << 32, SWIZZLE_128 = 1ull << 62;
        return SWIZZLE_128 | EIGHT_ROWS | (low + bytes / 16);
    }
};

template <int ROWS, int COLUMNS> INLINE auto k_major(const Tile<ROWS, COLUMNS> &tile, int first_row = 0) {
    return SharedOperand<false, ROWS * 128>(tile.address(0, first_row, 0));
}

template <int ROWS, int COLUMNS> INLINE auto mn_major(const Tile<ROWS, COLUMNS> &tile, int first_panel = 0) {
    return SharedOperand<true, ROWS * 128>(tile.address(0, 0, first_panel * PANEL));
}

#define WGMMA_8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WGMMA_32(d, i) WGMMA_8(d, i), WGMMA_8(d, i + 8), WGMMA_8(d, i + 16), WGMMA_8(d, i + 24)
#define WGMMA_LOW "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
                  "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_HIGH "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
                   "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_THIRD "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, " \
                    "%84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define WGMMA_OF(types, shape, add, operands) \
    "{ .reg .pred add; setp.ne.u32 add, " add ", 0; wgmma.mma_async.sync.aligned." shape ".f32." types " " operands "; }"
#define WGMMA(shape, add, operands) WGMMA_OF(ELEMENT "." ELEMENT, shape, add, operands)

// One instruction: 64 x N x 16, with A in shared memory or in registers.
template <int N, int A_TRANSPOSED, int B_TRANSPOSED> INLINE void wgmma(f32 *d, u64 a, u64 b, u32 add) {
    if constexpr (N == 64)
        asm volatile(WGMMA("m64n64k16", "%34", "{" WGMMA_LOW "}, %32, %33, add, 1, 1, %35, %36")
                     : WGMMA_32(d, 0)
                     : "l"(a), "l"(b), "r"(add), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED));
    else if constexpr (N == 192)
        asm volatile(WGMMA("m64n192k16", "%98", "{" WGMMA_LOW ", " WGMMA_HIGH ", " WGMMA_THIRD "}, %96, %97, add, 1, 1, %99, %100")
                     : WGMMA_32(d, 0), WGMMA_32(d, 32), WGMMA_32(d, 64)
                     : "l"(a), "l"(b), "r"(add), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED));
    else
        asm volatile(WGMMA("m64n128k16", "%66", "{" WGMMA_LOW ", " WGMMA_HIGH "}, %64, %65, add, 1, 1, %67, %68")
                     : WGMMA_32(d, 0), WGMMA_32(d, 32)
                     : "l"(a), "l"(b), "r"(add), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED));
}

template <int N, int B_TRANSPOSED> INLINE void wgmma(f32 *d, const u32 *a, u64 b, u32 add) {
    if constexpr (N == 64)
        asm volatile(WGMMA("m64n64k16", "%37", "{" WGMMA_LOW "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38")
                     : WGMMA_32(d, 0)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(B_TRANSPOSED));
    else
        asm volatile(WGMMA("m64n128k16", "%69", "{" WGMMA_LOW ", " WGMMA_HIGH "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70")
                     : WGMMA_32(d, 0), WGMMA_32(d, 32)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(B_TRANSPOSED));
}

#define WGMMA_FP8(types)                                                                                                  \
    if constexpr (N == 64)                                                                                                \
        asm volatile(WGMMA_OF(types, "m64n64k32", "%34", "{" WGMMA_LOW "}, %32, %33, add, 1, 1")                          \
                     : WGMMA_32(d, 0)                                                                                     \
                     : "l"(a), "l"(b), "r"(add));                                                                         \
    else if constexpr (N == 192)                                                                                          \
        asm volatile(WGMMA_OF(types, "m64n192k32", "%98", "{" WGMMA_LOW ", " WGMMA_HIGH ", " WGMMA_THIRD "}, %96, %97, add, 1, 1") \
                     : WGMMA_32(d, 0), WGMMA_32(d, 32), WGMMA_32(d, 64)                                                   \
                     : "l"(a), "l"(b), "r"(add));                                                                         \
    else                                                                                                                  \
        asm volatile(WGMMA_OF(types, "m64n128k32", "%66", "{" WGMMA_LOW ", " WGMMA_HIGH "}, %64, %65, add, 1, 1")         \
                     : WGMMA_32(d, 0), WGMMA_32(d, 32)                                                                    \
                     : "l"(a), "l"(b), "r"(add))

// 64 x N x 32 in fp8, of K-major operands in shared memory. The sums keep only about 14 bits.
template <int N, bool A_IS_E5M2, bool B_IS_E5M2> INLINE void wgmma_fp8(f32 *d, u64 a, u64 b, u32 add) {
    if constexpr (A_IS_E5M2) { WGMMA_FP8("e5m2.e4m3"); }
    else if constexpr (B_IS_E5M2) { WGMMA_FP8("e4m3.e5m2"); }
    else { WGMMA_FP8("e4m3.e4m3"); }
}

// The compiler does not know that wgmma works on registers after it is issued. This keeps their other uses from moving
// across the point where it stands.
template <int N> INLINE void pin(Accumulator<N> &d) {
    UNROLL for (int i = 0; i < d.COUNT; i++) asm volatile("" : "+f"(d.at[i])::"memory");
}
template <int N> INLINE void pin(Operand<N> &a) {
    UNROLL for (int i = 0; i < a.COUNT; i++) asm volatile("" : "+r"(a.at[i])::"memory");
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts a warpgroup's d = a b, or d += a b with `add`, for 64 rows and N = 64 or 128 columns.
template <int INNER, int N, bool A_TRANSPOSED, int A_PANEL, bool B_TRANSPOSED, int B_PANEL>
INLINE void start_matmul(Accumulator<N> &d, SharedOperand<A_TRANSPOSED, A_PANEL> a, SharedOperand<B_TRANSPOSED, B_PANEL> b,
                         bool add) {
    static_assert(N == 64 || N == 128, "no wgmma of this width is defined");
    wgmma_fence();
    UNROLL for (int k = 0; k < INNER; k += 16)
        wgmma<N, A_TRANSPOSED, B_TRANSPOSED>(d.at, a.descriptor(k), b.descriptor(k), add || k > 0);
    wgmma_commit();
}

// The same with `a` in registers, which must not change until the matmul is done. N may also be a multiple of 128.
template <int INNER, int N, bool B_TRANSPOSED, int B_PANEL>
INLINE void start_matmul(Accumulator<N> &d, Operand<INNER> &a, SharedOperand<B_TRANSPOSED, B_PANEL> b, bool add) {
    static_assert(N == 64 || N % 128 == 0, "no wgmma of this width is defined");
    constexpr int WIDTH = N < 128 ? N : 128;
    pin(a);
    wgmma_fence();
    UNROLL for (int k = 0; k < INNER; k += 16)
        UNROLL for (int column = 0; column < N; column += WIDTH)
            wgmma<WIDTH, B_TRANSPOSED>(d.at + column / 2, a.at + k / 4, b.descriptor(k, column), add || k > 0);
    wgmma_commit();
}

// Waits until all but the newest PENDING matmuls are done, and hands back their results.
template <int PENDING, class... Results> INLINE void wait_matmuls(Results &...results) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(results), ...);
}
