// A persistent GEMM for Hopper: epilogue(A B + A2 B2), in tiles of 128 x TILE_COLUMNS and steps of 64 along K.
//
// A block has four warpgroups. In the last, one thread loads a ring of STAGES steps by TMA; the CLUSTER blocks of a
// cluster lie one below the other, and multicast their shares of B. Two math warpgroups multiply 64 rows each. They hand
// a finished tile to the epilogue warpgroup through a ring of SLOTS pieces, and go straight on to the next. A whole tile
// does not fit beside four stages, so its last HELD pieces wait in registers until a slot is free.
//
// A_MN_MAJOR, B_MN_MAJOR       K runs down the columns of the operand in memory, and not along its rows
// SECOND_PAIR                  A2 and B2, laid out like A and B, extend K
// LAST_STEP                    how much of the last step they fill, in multiples of 16
// GATED                        B is two matrices, and the epilogue gets the same element of both products
// SPLIT_K                      some tiles are divided along K
// DIRECT                       there is no generated epilogue: TMA stores the product (1), or adds it to the result (2)
// PREFETCH                     the epilogue asks the L2 cache for its inputs a piece ahead
// MATH_REGISTERS               of each math thread; the epilogue gets what is left

constexpr int STEP = 64;
constexpr int PANELS = TILE_COLUMNS / PANEL, PIECES = TILE_COLUMNS / PIECE_COLUMNS;
constexpr int RESULT_COLUMNS = TILE_COLUMNS / PRODUCTS;
constexpr int MATH_WARPS = 8, MATH_THREADS = 32 * MATH_WARPS, LOAD_WARP = MATH_WARPS + STRIPS;
constexpr int LOAD_REGISTERS = 24, EPILOGUE_REGISTERS = 512 - 2 * MATH_REGISTERS - LOAD_REGISTERS;
static_assert(!GATED || (!WIDE && !DIRECT && PANELS % 2 == 0), "gated products alternate by whole panels");
static_assert(PANELS >= CLUSTER && HELD <= PIECES && SLOTS >= PRODUCTS);

typedef NamedBarrier<SUM_BARRIER + 1, MATH_THREADS> MathBarrier;
typedef NamedBarrier<SUM_BARRIER + 2, MATH_THREADS + WARPGROUP> SplitVerdict;

// The steps of a tile that one cluster multiplies.
struct Unit {
    u32 tile, part, first_step, end_step;
    bool is_split;
};

struct Corner {
    u32 row, column;
};

// Clusters take the first `whole_tiles` in turn. The other `split_tiles` would leave clusters idle in the last wave, so
// each is divided into `parts` units. Its owner does the first `owner_steps`, and the spare clusters take turns at the
// other parts. Those are shorter, so that they are usually in memory by the time that the owner ends.
struct Schedule {
    u32 tiles_down, tiles_across, band;
    u32 whole_tiles, split_tiles, parts, units;
    u32 steps, owner_steps;

    static INLINE u32 rank() { return blockIdx.x % CLUSTER; }
    static INLINE u32 first() { return blockIdx.x / CLUSTER; }

    INLINE u32 after(u32 index) const {
        const u32 clusters = gridDim.x / CLUSTER;
        if (!SPLIT_K || index < whole_tiles || clusters <= split_tiles) return index + clusters;
        return index < whole_tiles + split_tiles ? units : index + clusters - split_tiles;
    }

    // Units that run together have the same part, so they share their operands in the L2 cache.
    INLINE Unit unit(u32 index) const {
        if (!SPLIT_K || index < whole_tiles) return {index, 0, 0, steps, false};
        const u32 part = (index - whole_tiles) / split_tiles;
        const auto end_of = [&](u32 part) { return owner_steps + part * (steps - owner_steps) / (parts - 1); };
        return {index - part * split_tiles, part, part ? end_of(part - 1) : 0, end_of(part), true};
    }

    // Tiles go down one band of columns and up the next, so that a wave covers a near square.
    INLINE Corner corner(u32 tile) const {
        const u32 number = tile / (band * tiles_down), within = tile - number * band * tiles_down;
        const u32 width = min(band, tiles_across - number * band), along = within / width;
        const u32 down = number % 2 ? tiles_down - 1 - along : along, across = number * band + within - along * width;
        return {(down * CLUSTER + rank()) * TILE_ROWS, across * RESULT_COLUMNS};
    }
};

// The maps' boxes are 64 x 64.
struct Pair {
    MatrixMap a, b[PRODUCTS];
};

struct Arguments {
    Pair pairs[1 + SECOND_PAIR];
#if DIRECT
    // Its box is a strip of a piece.
    MatrixMap result;
#endif
    Epilogue epilogue;
    // For each block's share of a split tile: its parts' accumulators, and how many are there, which starts and ends at 0.
    float4 *partials;
    u32 *arrivals;
    Schedule schedule;
    u32 first_pair_steps;
};

// Boxes side by side are a K-major tile of more rows, or an MN-major tile of more panels.
typedef Tile<64, PANEL> Box;
typedef Tile<STRIP_ROWS, PANEL> Slot;

struct Stage {
    Box a[2], b[PANELS];
};

struct Shared {
    Stage stages[STAGES];
    // Each strip has its own ring, from two math warps to one epilogue warp.
    Slot slots[STRIPS][SLOTS];
    SumExchange exchange;
    Pipeline<STAGES> loads;
    Pipeline<SLOTS> pieces[STRIPS];
    Barrier finished;
};
static_assert(sizeof(Shared) <= SHARED_LIMIT, "the tiles do not fit in shared memory");
extern "C" __device__ const u32 shared_bytes = sizeof(Shared);

// ---- Loading ----

template <bool MN_MAJOR, int BLOCKS> INLINE void load_box(const MatrixMap &map, Box &to, Barrier &done, int outer, int inner) {
    map.load<BLOCKS>(shared_address(&to), done, MN_MAJOR ? inner : outer, MN_MAJOR ? outer : inner);
}

INLINE void load_step(const Arguments &a, Stage &stage, Barrier &done, const Corner &corner, u32 step) {
    const bool is_second = SECOND_PAIR && step >= a.first_pair_steps;
    const Pair &pair = a.pairs[is_second];
    const int inner = STEP * (is_second ? step - a.first_pair_steps : step);
    done.arrive_expecting(sizeof stage);
    UNROLL for (int i = 0; i < 2; i++) load_box<A_MN_MAJOR, 1>(pair.a, stage.a[i], done, corner.row + 64 * i, inner);
    UNROLL for (int first = 0; first < PANELS; first += CLUSTER) {
        const u32 panel = first + Schedule::rank(), column = corner.column + panel / PRODUCTS * PANEL;
        if (panel < PANELS) load_box<B_MN_MAJOR, CLUSTER>(pair.b[panel % PRODUCTS], stage.b[panel], done, column, inner);
    }
}

INLINE void load_tiles(const Arguments &a, Shared &s) {
    u32 use = 0;
    for (u32 index = Schedule::first(); index < a.schedule.units; index = a.schedule.after(index)) {
        const Unit unit = a.schedule.unit(index);
        const Corner corner = a.schedule.corner(unit.tile);
        _Pragma("unroll 1") for (u32 step = unit.first_step; step < unit.end_step; step++, use++)
            load_step(a, s.stages[use % STAGES], s.loads.acquire(use), corner, step);
    }
    // The other block still arrives at this one's barriers, so this one must outlive that.
    if (CLUSTER > 1)
        _Pragma("unroll 1") for (int i = 0; i < STAGES; i++) s.loads.acquire(use + i);
}

// ---- Multiplying ----

typedef Accumulator<TILE_COLUMNS> Sums;

// A math warp's 16 rows of a piece.
struct Fragment {
    u32 at[16];

    INLINE void take(const Sums &sums, int piece) {
        const f32 *from = sums.at + piece * PIECE_COLUMNS / 2;
        // Adding 0 forces a copy. Without one, ptxas takes a held piece for the accumulator itself, and serialises wgmma.
        UNROLL for (int i = 0; i < 16; i++) at[i] = WIDE ? __float_as_uint(from[i] + 0.0f) : pack(from[2 * i], from[2 * i + 1]);
    }

    INLINE void write(Slot &to, int row) const {
        if constexpr (WIDE) {
            const u32 first = swizzle(thread_row(0), lane() % 4 / 2) + lane() % 2 * 8;
            UNROLL for (int i = 0; i < 16; i += 2)
                asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(to.address(first, row + 8 * half_of(i), 2 * column_of(i))),
                             "r"(at[i]), "r"(at[i + 1])
                             : "memory");
        } else {
            write_rows(to, row, at);
        }
    }
};

// A math warp's end of its strip's ring.
struct Handover {
    Shared &s;
    int warp;
    u32 use = 0, waiting = 0;
    Fragment held[HELD ? HELD : 1];

    INLINE Pipeline<SLOTS> &ring() const { return s.pieces[warp / 2]; }

    INLINE void send(const Fragment &fragment) {
        fragment.write(s.slots[warp / 2][use % SLOTS], warp % 2 * 16);
        ring().publish(use++);
    }

    INLINE void begin(const Sums &sums) {
        UNROLL for (int piece = 0; piece < PIECES - HELD; piece++) {
            Fragment fragment;
            fragment.take(sums, piece);
            ring().acquire(use);
            send(fragment);
        }
        UNROLL for (int i = 0; i < HELD; i++) held[i].take(sums, PIECES - HELD + i);
        waiting = HELD;
    }

    // Sends the held pieces that have a free slot, without waiting. TMA would store them in one burst from every block,
    // which holds up the loads, so with DIRECT they are spread over the unit's steps.
    INLINE void advance(u32 step, u32 steps) {
        if (waiting == 0) return;
        UNROLL for (int i = 0; i < HELD; i++) {
            const bool is_due = waiting == HELD - i && (!DIRECT || step * (HELD + 1) >= (i + 1) * steps);
            if (is_due && __all_sync(WHOLE_WARP, ring().is_free(use))) send(held[i]), waiting--;
        }
    }

    INLINE void finish() {
        UNROLL for (int i = 0; i < HELD; i++)
            if (waiting == HELD - i) ring().acquire(use), send(held[i]), waiting--;
    }

    // Shows the compiler that the held registers were free since `finish`.
    INLINE void clear() { UNROLL for (int i = 0; i < HELD; i++) held[i] = {}; }
};

// Leaves this part of a split tile in global memory, unless it is the last to end. The block with the last part gets the
// sum of all, in an order that does not depend on which block that is, and true. No block waits for another.
INLINE bool gather_parts(const Arguments &a, const Unit &unit, Sums &sums) {
    constexpr int WORDS = Sums::COUNT / 4;
    const u32 share = (unit.tile - a.schedule.whole_tiles) * CLUSTER + Schedule::rank(), parts = a.schedule.parts;
    const u32 thread = threadIdx.x % MATH_THREADS;
    const auto words_of = [&](u32 part) { return a.partials + ((share * parts + part) * WORDS * MATH_THREADS + thread); };
    // Both atomics set the counter back to 0 when they find that all other parts are there.
    u32 *arrivals = a.arrivals + share, earlier = 0;
    if (thread == 0 && unit.part == 0)
        asm volatile("atom.acquire.gpu.global.cas.b32 %0, [%1], %2, 0;"
                     : "=r"(earlier)
                     : "l"(arrivals), "r"(parts - 1)
                     : "memory");
    if (!MathBarrier::any(earlier == parts - 1)) {
        float4 *own = words_of(unit.part);
        UNROLL for (int i = 0; i < WORDS; i++) {
            const f32 *four = sums.at + 4 * i;
            __stcg(own + i * MATH_THREADS, make_float4(four[0], four[1], four[2], four[3]));
        }
        MathBarrier::sync();
        if (thread == 0)
            asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                         : "=r"(earlier)
                         : "l"(arrivals), "r"(parts - 1)
                         : "memory");
    }
    if (!SplitVerdict::any(earlier == parts - 1)) return false;

    // The first two parts commute, so either may stay in its registers. Adding to -0 changes no bit.
    const bool keeps_own = unit.part < 2;
    if (!keeps_own) sums.fill(-0.0f);
    _Pragma("unroll 1") for (u32 part = 0; part < parts; part++) {
        if (keeps_own && part == unit.part) continue;
        const float4 *words = words_of(part);
        UNROLL for (int i = 0; i < WORDS; i++) {
            const float4 word = __ldcg(words + i * MATH_THREADS);
            sums.at[4 * i] += word.x, sums.at[4 * i + 1] += word.y, sums.at[4 * i + 2] += word.z, sums.at[4 * i + 3] += word.w;
        }
    }
    return true;
}

// Starts a warpgroup's matmul over the first INNER positions of a step.
template <int INNER> INLINE void start_step(Sums &sums, const Stage &stage, int group, bool add) {
    constexpr int WIDTH = TILE_COLUMNS == 256 ? 128 : TILE_COLUMNS;
    const SharedOperand<A_MN_MAJOR, sizeof(Box)> a(shared_address(stage.a + group));
    const SharedOperand<B_MN_MAJOR, sizeof(Box)> b(shared_address(stage.b));
    wgmma_fence();
    UNROLL for (int k = 0; k < INNER; k += 16)
        UNROLL for (int column = 0; column < TILE_COLUMNS; column += WIDTH)
            wide_wgmma<WIDTH, A_MN_MAJOR, B_MN_MAJOR>(sums.at + column / 2, a.descriptor(k), b.descriptor(k, column), add || k);
    wgmma_commit();
}

INLINE void multiply_tiles(const Arguments &a, Shared &s, int warp) {
    Sums sums;
    Handover handover{s, warp};
    u32 use = 0;
    // The first wgmma ignores these, but the compiler takes them for its inputs.
    sums.fill(0);
    pin(sums);

    for (u32 index = Schedule::first(); index < a.schedule.units; index = a.schedule.after(index)) {
        const Unit unit = a.schedule.unit(index);
        u32 step = unit.first_step;
        _Pragma("unroll 1") do {
            const Stage &stage = s.stages[use % STAGES];
            const bool add = step > unit.first_step;
            s.loads.wait(use);
            if (LAST_STEP < STEP && step + 1 == a.schedule.steps) start_step<LAST_STEP>(sums, stage, warp / 4, add);
            else start_step<STEP>(sums, stage, warp / 4, add);
            handover.advance(step - unit.first_step, unit.end_step - unit.first_step);
            // The other warpgroup keeps the tensor cores busy meanwhile, and the stage is free a step sooner.
            wait_matmuls<0>();
            Barrier &emptied = s.loads.emptied[use++ % STAGES];
            if (lane() < CLUSTER) CLUSTER == 1 ? emptied.arrive() : arrive_in_block(emptied, lane());
        } while (++step < unit.end_step);
        wait_matmuls<0>(sums);
        handover.finish();
        if (!unit.is_split || gather_parts(a, unit, sums)) handover.begin(sums);
        else handover.clear();
    }
    handover.finish();
}

// ---- Finishing ----

// A strip of the next piece of each product, as the source of `finish_piece`.
struct StagedProducts {
    Slot (&slots)[SLOTS];
    Pipeline<SLOTS> &ring;
    u32 use;

    INLINE void wait() { UNROLL for (int which = 0; which < PRODUCTS; which++) ring.wait(use + which); }
    INLINE void release() { UNROLL for (int which = 0; which < PRODUCTS; which++) ring.release(use + which); }

    INLINE Products read(int which, int down) const {
        Products products;
        uint4 &word = products.words[0];
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                     : "r"(slots[(use + which) % SLOTS].address(swizzle(down % 8 + lane() / 8, lane() % 8), down / 8 * 8, 0))
                     : "memory");
        return products;
    }
};

#if DIRECT
INLINE void store_directly(const Arguments &a, StagedProducts staged, u32 row, u32 column) {
    staged.wait();
    if (elect_one()) {
        const u32 from = shared_address(staged.slots + staged.use % SLOTS);
        fence_async_shared();
        DIRECT == 1 ? a.result.store(from, row, column) : a.result.add(from, row, column);
        commit_stores();
    }
    wait_panels_read<0>();
    staged.release();
}
#endif

template <class... Operands> INLINE void finish_tiles(const Arguments &a, Shared &s, int strip, Operands... operands) {
    [[maybe_unused]] Finisher finisher{s.exchange, strip};
    StagedProducts staged{s.slots[strip], s.pieces[strip], 0};
    for (u32 index = Schedule::first(); index < a.schedule.units; index = a.schedule.after(index)) {
        const Unit unit = a.schedule.unit(index);
        const Corner corner = a.schedule.corner(unit.tile);
        if (unit.is_split && !SplitVerdict::any(false)) continue;
#if DIRECT
        _Pragma("unroll 1") for (int right = 0; right < RESULT_COLUMNS; right += PIECE_COLUMNS, staged.use++)
            store_directly(a, staged, corner.row + STRIP_ROWS * strip, corner.column + right);
#else
        const Place first = finisher.first_in(a.epilogue, corner.row, corner.column);
        load_batch(first, operands...);
        const u32 following = a.schedule.after(index);
        const Corner beyond{a.epilogue.rows, 0};
        const Corner next_tile = following < a.schedule.units ? a.schedule.corner(a.schedule.unit(following).tile) : beyond;
        _Pragma("unroll 1") for (int right = 0; right < RESULT_COLUMNS; right += PIECE_COLUMNS, staged.use += PRODUCTS) {
            const bool has_next = right + PIECE_COLUMNS < RESULT_COLUMNS;
            const Corner next = has_next ? Corner{corner.row, corner.column + right + PIECE_COLUMNS} : next_tile;
            if (PREFETCH) (operands.prefetch({a.epilogue, next.row + STRIP_ROWS * strip + lane(), next.column}), ...);
            finish_piece(first.moved(0, right), has_next, finisher, staged, operands...);
        }
#endif
    }
}

// ---- The kernel ----

// With DEADLINE, an idle warp faults if the block runs for over a second. That bounds every wait, and leaves the code of
// the other warps as it is. It stores to null, since ptxas may ignore setmaxnreg in a kernel that traps.
INLINE void watch(Barrier &finished) {
    const i64 start = clock64();
    for (u32 ended = 0; !ended;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0, 1000000; selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(shared_address(&finished)));
        if (clock64() - start > 1ll << 31) asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ull));
    }
}

// Every warpgroup starts with 128 registers.
template <int COUNT> INLINE void set_registers() {
    if constexpr (COUNT > 128) grow_registers<COUNT>();
    else shrink_registers<COUNT>();
}

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1) gemm(const __grid_constant__ Arguments a) {
    Shared &s = shared_as<Shared>();
    const int warp = warp_index();
    if (warp == LOAD_WARP && elect_one()) {
        UNROLL for (const Pair &pair : a.pairs) pair.a.prefetch(), pair.b[Schedule::rank() % PRODUCTS].prefetch();
        s.loads.init(1, CLUSTER * MATH_WARPS);
        for (auto &ring : s.pieces) ring.init(64, 32);
        s.finished.init(MATH_THREADS + WARPGROUP + 1);
        fence_async_shared();
    }
    __syncthreads();
    if (CLUSTER > 1) sync_cluster();
    pdl_wait();
    if (warp >= LOAD_WARP) {
        set_registers<LOAD_REGISTERS>();
        if (warp == LOAD_WARP && elect_one()) {
            load_tiles(a, s);
            if (DEADLINE) s.finished.arrive();
        }
        if (DEADLINE && warp == LOAD_WARP + 1) watch(s.finished);
    } else if (warp >= MATH_WARPS) {
        set_registers<EPILOGUE_REGISTERS>();
#if DIRECT
        if (elect_one()) a.result.prefetch();
#endif
        finish_tiles(a, s, warp - MATH_WARPS, OPERANDS);
        if (DEADLINE) s.finished.arrive();
    } else {
        set_registers<MATH_REGISTERS>();
        multiply_tiles(a, s, warp);
        if (DEADLINE) s.finished.arrive();
    }
}
