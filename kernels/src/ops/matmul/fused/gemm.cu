// A persistent GEMM for Hopper: epilogue(A B + A2 B2 + ..), in tiles of 128 x TILE_COLUMNS and steps of 128 bytes along K.
//
// A block has four warpgroups. In the last, one thread loads a ring of STAGES steps by TMA. Two math warpgroups multiply
// 64 rows each. They hand a finished tile to the epilogue warpgroup through a ring of SLOTS pieces, and go straight on to
// the next. A whole tile does not fit beside four stages, so its last HELD pieces wait in registers until a slot is free.
// Clusters that multicast B measure no faster.
//
// A_MN_MAJOR, B_MN_MAJOR       K runs down the columns of a 16-bit operand in memory, and not along its rows
// A_E5M2, B_E5M2               the format of an fp8 operand, if it is not E4M3
// PRODUCTS                     with 2, B is two matrices, and the epilogue gets the same element of both products
// ABSENT                       a bit for each pair and product: that pair adds nothing to that product
// DIRECT                       there is no epilogue: TMA stores the product
// PREFETCH                     the epilogue asks the L2 cache for its inputs a piece ahead
// MATH_REGISTERS               of each math thread; the epilogue gets what is left

constexpr int PANELS = TILE_COLUMNS / PANEL, TILE_PIECES = TILE_COLUMNS / PIECE_COLUMNS;
constexpr int MATH_WARPS = 8, MATH_THREADS = 32 * MATH_WARPS, LOAD_WARP = MATH_WARPS + STRIPS;
constexpr int LOAD_REGISTERS = 24, EPILOGUE_REGISTERS = 512 - 2 * MATH_REGISTERS - LOAD_REGISTERS;
static_assert(PRODUCTS == 1 || (!WIDE && !DIRECT && PANELS % PRODUCTS == 0), "products alternate by whole panels");
static_assert(HELD <= TILE_PIECES && SLOTS >= 2);

typedef NamedBarrier<2, MATH_THREADS> MathBarrier;
typedef NamedBarrier<3, MATH_THREADS + WARPGROUP> SplitVerdict;

// The maps' boxes are 64 x 64.
struct Pair {
    TensorMap a, b[PRODUCTS];
};

struct Arguments {
    Pair pairs[SEGMENTS][PAIRS];
#if DIRECT
    // Their box is a strip of a piece. An f32 counts as two elements.
    TensorMap results[SEGMENTS];
#endif
#if FP8_PAIRS
    ScaleAddresses scales;
#endif
    Params params;
    // For each split tile: its parts' accumulators, and how many are there, which starts at 0.
    float4 *partials;
    u32 *arrivals;
    Schedule schedule;
};

// Boxes side by side are a K-major tile of more rows, or an MN-major tile of more panels.
typedef Tile<64, PANEL> Box;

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
#if FP8_PAIRS
    Scales scales;
#endif
};
static_assert(sizeof(Shared) <= SHARED_LIMIT, "the tiles do not fit in shared memory");

// ---- Loading ----

INLINE void load_box(const TensorMap &map, bool is_mn_major, Box &to, Barrier &done, int outer, int inner) {
    map.load_panel(shared_address(&to), done, is_mn_major ? outer : inner, is_mn_major ? inner : outer, 0, 0);
}

INLINE void load_step(const Arguments &a, Stage &stage, Barrier &done, const Corner &corner, u32 step) {
    u32 which = 0;
    UNROLL for (int i = 1; i < PAIRS; i++) which += step >= a.schedule.pair_starts[i];
    const Pair &pair = a.pairs[corner.segment][which];
    const int inner = STEP * (PAIRS > 1 ? step - a.schedule.pair_starts[which] : step);
    const bool is_fp8 = FP8_PAIRS > 0 && which < FP8_PAIRS;
    done.arrive_expecting(sizeof stage);
    UNROLL for (int i = 0; i < 2; i++) load_box(pair.a, A_MN_MAJOR && !is_fp8, stage.a[i], done, corner.row + 64 * i, inner);
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        // A box outside the matrix is filled with zeros.
        const int from = ABSENT >> (which * PRODUCTS + panel % PRODUCTS) & 1 ? -STEP : inner;
        load_box(pair.b[panel % PRODUCTS], B_MN_MAJOR && !is_fp8, stage.b[panel], done,
                 corner.column + panel / PRODUCTS * PANEL, from);
    }
}

INLINE void load_tiles(const Arguments &a, Shared &s, u32 live) {
    u32 use = 0;
    for (u32 index = blockIdx.x; index < a.schedule.units; index = a.schedule.after(index)) {
        const Unit unit = a.schedule.unit(index, live);
        const Corner corner = a.schedule.corner(unit.tile);
        _Pragma("unroll 1") for (u32 step = unit.first_step; step < unit.end_step; step++, use++)
            load_step(a, s.stages[use % STAGES], s.loads.acquire(use), corner, step);
    }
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
        UNROLL for (int piece = 0; piece < TILE_PIECES - HELD; piece++) {
            Fragment fragment;
            fragment.take(sums, piece);
            ring().acquire(use);
            send(fragment);
        }
        UNROLL for (int i = 0; i < HELD; i++) held[i].take(sums, TILE_PIECES - HELD + i);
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
    constexpr int QUADS = Sums::COUNT / 4;
    const u32 share = unit.tile - a.schedule.whole_tiles, parts = a.schedule.parts;
    const u32 thread = threadIdx.x % MATH_THREADS;
    const auto words_of = [&](u32 part) { return a.partials + ((share * parts + part) * QUADS * MATH_THREADS + thread); };
    u32 *arrivals = a.arrivals + share, earlier = 0;
    if (thread == 0 && unit.part == 0) asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(earlier) : "l"(arrivals) : "memory");
    if (!MathBarrier::any(earlier == parts - 1)) {
        float4 *own = words_of(unit.part);
        UNROLL for (int i = 0; i < QUADS; i++) {
            const f32 *four = sums.at + 4 * i;
            __stcg(own + i * MATH_THREADS, make_float4(four[0], four[1], four[2], four[3]));
        }
        MathBarrier::sync();
        if (thread == 0) asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(earlier) : "l"(arrivals) : "memory");
    }
    if (!SplitVerdict::any(earlier == parts - 1)) return false;

    // The first two parts commute, so either may stay in its registers. Adding to -0 changes no bit.
    const bool keeps_own = unit.part < 2;
    if (!keeps_own) sums.fill(-0.0f);
    _Pragma("unroll 1") for (u32 part = 0; part < parts; part++) {
        if (keeps_own && part == unit.part) continue;
        const float4 *words = words_of(part);
        UNROLL for (int i = 0; i < QUADS; i++) {
            const float4 word = __ldcg(words + i * MATH_THREADS);
            sums.at[4 * i] += word.x, sums.at[4 * i + 1] += word.y, sums.at[4 * i + 2] += word.z, sums.at[4 * i + 3] += word.w;
        }
    }
    return true;
}

// Starts a warpgroup's matmul over the first 2 INNER bytes of a step. A branch between its wgmma would close their group.
// One wgmma of 256 columns needs 154 registers, and ptxas holds each instruction to the 128 with which a block of 512
// threads starts, whatever setmaxnreg gives later.
template <int INNER, bool FP8> INLINE void start_step(Sums &sums, const Stage &stage, int group, bool add) {
    constexpr int WIDTH = TILE_COLUMNS == 256 ? 128 : TILE_COLUMNS;
    const SharedOperand<A_MN_MAJOR && !FP8, sizeof(Box)> a(shared_address(stage.a + group));
    const SharedOperand<B_MN_MAJOR && !FP8, sizeof(Box)> b(shared_address(stage.b));
    wgmma_fence();
    UNROLL for (int k = 0; k < INNER; k += 16)
        UNROLL for (int column = 0; column < TILE_COLUMNS; column += WIDTH) {
            if constexpr (FP8) wgmma_fp8<WIDTH, A_E5M2, B_E5M2>(sums.at + column / 2, a.descriptor(k), b.descriptor(k, column), add || k);
            else wgmma<WIDTH, A_MN_MAJOR, B_MN_MAJOR>(sums.at + column / 2, a.descriptor(k), b.descriptor(k, column), add || k);
        }
    wgmma_commit();
}

// A math warp's end of the ring of steps, and its sums.
struct Multiplier {
    const Arguments &a;
    Shared &s;
    int warp;
    Handover handover{s, warp};
    u32 use = 0;
    Sums sums;

    // Takes `step` on to `end`, through at least one step.
    template <bool FP8> INLINE void multiply(const Unit &unit, u32 &step, u32 end) {
        _Pragma("unroll 1") do {
            const Stage &stage = s.stages[use % STAGES];
            const bool add = step > unit.first_step;
            s.loads.wait(use);
            if (!FP8 && SHORT_STEP < STEP && step >= a.schedule.long_steps) start_step<SHORT_STEP, false>(sums, stage, warp / 4, add);
            else start_step<STEP, FP8>(sums, stage, warp / 4, add);
            handover.advance(step - unit.first_step, unit.end_step - unit.first_step);
            // The other warpgroup keeps the tensor cores busy meanwhile, and the stage is free a step sooner.
            wait_matmuls<0>();
            if (lane() == 0) s.loads.release(use);
            use++;
        } while (++step < end);
        wait_matmuls<0>(sums);
    }

    // Leaves the unit's sums in the units of the result.
    INLINE void multiply(const Unit &unit) {
        u32 step = unit.first_step;
#if FP8_PAIRS
        const u32 segment = SEGMENTS > 1 ? a.schedule.corner(unit.tile).segment : 0;
        _Pragma("unroll 1") for (int pair = 0; pair < FP8_PAIRS; pair++) {
            const u32 end = pair + 1 < PAIRS ? min(unit.end_step, a.schedule.pair_starts[pair + 1]) : unit.end_step;
            if (step >= end) continue;
            const f32 *from = (pair + 1 < FP8_PAIRS && end < unit.end_step ? s.scales.to_next : s.scales.to_result)[segment][pair];
            const f32 factors[2] = {from[0], from[PRODUCTS - 1]};
            multiply<true>(unit, step, end);
            UNROLL for (int i = 0; i < Sums::COUNT; i++) sums.at[i] *= factors[i / (PANEL / 2) % PRODUCTS];
            pin(sums);
        }
        if (FP8_PAIRS == PAIRS || step == unit.end_step) return;
#endif
        multiply<false>(unit, step, unit.end_step);
    }
};

INLINE void multiply_tiles(const Arguments &a, Shared &s, int warp, u32 live) {
#if FP8_PAIRS
    if (threadIdx.x < SEGMENTS * PRODUCTS) s.scales.find(a.scales, threadIdx.x / PRODUCTS, threadIdx.x % PRODUCTS);
    MathBarrier::sync();
#endif
    Multiplier own{a, s, warp};
    // The first wgmma ignores these, but the compiler takes them for its inputs.
    own.sums.fill(0);
    pin(own.sums);

    for (u32 index = blockIdx.x; index < a.schedule.units; index = a.schedule.after(index)) {
        const Unit unit = a.schedule.unit(index, live);
        own.multiply(unit);
        own.handover.finish();
        if (!unit.is_split || gather_parts(a, unit, own.sums)) own.handover.begin(own.sums);
        else own.handover.clear();
    }
    own.handover.finish();
}

// ---- Finishing ----

template <int SEGMENT> INLINE void finish_segment(const Arguments &a, Strip &strip, const Corner &corner, const Corner &following) {
#if DIRECT
    _Pragma("unroll 1") for (int right = 0; right < RESULT_COLUMNS; right += PIECE_COLUMNS) {
        strip.wait<1>();
        if (elect_one()) {
            const u32 column = (corner.column + right) * (PANEL / PIECE_COLUMNS), row = corner.row + STRIP_ROWS * strip.number;
            fence_async_shared();
            a.results[corner.segment].store(shared_address(strip.slots + strip.use % SLOTS), column, row, 0, 0);
            commit_stores();
        }
        wait_panels_read<0>();
        strip.release<1>();
    }
#else
    if (SEGMENT + 1 == SEGMENTS || corner.segment == SEGMENT) finish_tile<Epilogue<SEGMENT>>(a.params, strip, corner, following);
    else if constexpr (SEGMENT + 1 < SEGMENTS) finish_segment<SEGMENT + 1>(a, strip, corner, following);
#endif
}

INLINE void finish_tiles(const Arguments &a, Shared &s, int number) {
    Strip strip{s.slots[number], s.pieces[number], s.exchange, number};
    const Schedule &schedule = a.schedule;
    for (u32 index = blockIdx.x; index < schedule.units; index = schedule.after(index)) {
        const Unit unit = schedule.whole_unit(index);
        if (unit.is_split && !SplitVerdict::any(false)) continue;
        const u32 next = schedule.after(index);
        const Corner following = next < schedule.units ? schedule.corner(schedule.whole_unit(next).tile) : Corner{SEGMENTS};
        finish_segment<0>(a, strip, schedule.corner(unit.tile), following);
    }
}

// ---- The kernel ----

// Every warpgroup starts with 128 registers.
template <int COUNT> INLINE void set_registers() {
    if constexpr (COUNT > 128) grow_registers<COUNT>();
    else shrink_registers<COUNT>();
}

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1) fused_matmul(const __grid_constant__ Arguments a) {
    Shared &s = shared_as<Shared>();
    const int warp = warp_index();
    if (warp == LOAD_WARP && elect_one()) {
        UNROLL for (const Pair &pair : a.pairs[SEGMENTS > 1 ? a.schedule.corner(a.schedule.whole_unit(blockIdx.x).tile).segment : 0]) {
            pair.a.prefetch();
            UNROLL for (const TensorMap &b : pair.b) b.prefetch();
        }
        s.loads.init(1, MATH_WARPS);
        for (auto &ring : s.pieces) ring.init(64, 32);
        fence_async_shared();
    }
    __syncthreads();
    pdl_wait();
    if (warp >= LOAD_WARP) {
        set_registers<LOAD_REGISTERS>();
        const u32 live = a.schedule.live_positions();
        if (warp == LOAD_WARP && elect_one()) load_tiles(a, s, live);
    } else if (warp >= MATH_WARPS) {
        set_registers<EPILOGUE_REGISTERS>();
#if DIRECT
        if (elect_one()) UNROLL for (const TensorMap &result : a.results) result.prefetch();
#endif
        finish_tiles(a, s, warp - MATH_WARPS);
    } else {
        set_registers<MATH_REGISTERS>();
        multiply_tiles(a, s, warp, a.schedule.live_positions());
    }
}
