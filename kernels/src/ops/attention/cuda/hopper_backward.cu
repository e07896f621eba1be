// The deterministic backward pass on Hopper. A persistent block keeps one tile of K and V, and steps through the tiles
// of 64 queries that see it, for each query head of its group. Its warps form a pipeline:
//
//   loader      draws work, describes each step, and loads Q, dO and the row terms
//   key groups  two warpgroups, which compute S and dP transposed, so that P and dS feed dV and dK from registers
//   dQ group    one warpgroup, which multiplies dS by K; so the key groups never wait for each other
//   adders      add these shares of dQ to an f32 buffer
//
// The shares of one dQ tile are added in the order of their key tiles, which a counter enforces. The first is stored and
// not added, and the last reads the sum and writes dQ itself, so no pass clears or converts the buffer. Tickets are drawn
// in the same order, so whatever a block waits for has already been drawn by a running block.
//
// The rings' depths are KEY_STAGES for K and V, STAGES for Q and dO, DS_STAGES and SHARE_STAGES.

constexpr int QUERY_TILE = TERMS_TILE, PANELS = HEAD / PANEL;
// At size 256, dK and dV of 64 keys fill two warpgroups' registers. Then both groups compute the same scores, and each
// keeps half of the columns.
constexpr bool SPLIT_COLUMNS = HEAD == 256;
constexpr int COLUMNS = SPLIT_COLUMNS ? HEAD / 2 : HEAD;
static_assert(KEY_TILE == (SPLIT_COLUMNS ? 64 : 128), "each key group has 64 keys");
constexpr int KEY_WARPS = 8, DQ_WARPS = 4, ADDERS = 3, ANNOUNCEMENTS = 2 * ADDERS;
static_assert(STAGES >= 2 && DS_STAGES >= 2, "a key group holds two buffers of each at once");
static_assert(SHARE_STAGES <= ADDERS, "an adder would be handed a share before it has taken the last");

// One panel of a dQ tile, in the order in which the dQ group's threads hold it.
struct Share {
    float4 quads[PANEL / 8][WARPGROUP];
};

struct Arguments {
    TensorMap q, k, v, d_out, dk, dv;
    Problem problem;
    Schedule schedule;
    // [batch, head, query tile, panel]: the sums of the shares so far, and how many they hold.
    Share *sums;
    u32 *counters;
};

enum StepFlags : u32 {
    FIRST_OF_KEYS = 1,  // K and V are new
    LAST_OF_KEYS = 2,   // dK and dV are complete after this step
    LAST_SHARE = 4,     // dQ is complete after this step
    NO_SHARE = 8,       // no query sees these keys; the step is wholly masked, and only gives dK and dV their zeros
    STOP = 16,
};

// Where a share goes: its index in `sums`, and the number of shares that go there before it.
struct alignas(8) Addition {
    u32 sum, rank;
};
constexpr u32 NO_MORE = ~0u;

struct alignas(16) Step {
    u32 flags;
    i32 query;
    // Of the first panel.
    Addition addition;
    i32 head, batch, key, part;
};

// Steps have no barriers of their own: the ring is longer than the loader can be ahead of the last reader.
constexpr int STEP_RING = 16;
static_assert(STAGES + DS_STAGES + 2 <= STEP_RING, "a step could be overwritten while it is in use");

struct Shared {
    Tile<KEY_TILE, HEAD> k[KEY_STAGES], v[KEY_STAGES];
    Tile<QUERY_TILE, HEAD> q[STAGES], d_out[STAGES];
    Tile<KEY_TILE, QUERY_TILE> ds[DS_STAGES];
    Share shares[SHARE_STAGES];
    RowTerms terms[STAGES][QUERY_TILE / 2];
    Step steps[STEP_RING];
    Addition additions[ANNOUNCEMENTS];
    Pipeline<KEY_STAGES> keys;
    Pipeline<STAGES> queries;
    Pipeline<DS_STAGES> gradients;
    // Share n lies in buffer n % SHARE_STAGES and goes to adder n % ADDERS: an adder is busy for longer than its buffer.
    // It is announced before it is computed, so that the adder waits for its rank without holding the buffer.
    Barrier share_announced[ANNOUNCEMENTS], share_ready[ADDERS], share_free[SHARE_STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SHARED_BYTES <= SHARED_LIMIT, "the tiles do not fit in shared memory");

INLINE void load_tiles(const Arguments &a, Shared &s) {
    const Problem &p = a.problem;
    u32 n = 0;
    for (u32 item = 0, ticket = a.schedule.draw(); a.schedule.is_work(ticket); item++) {
        u32 index, key_tile;
        a.schedule.locate(ticket, index, key_tile);
        const u32 batch = index / (p.key_heads * p.parts), part = index - batch * p.key_heads * p.parts;
        const i32 key = key_tile * KEY_TILE;
        const Span heads = p.heads_of(part), tiles = p.query_tiles<QUERY_TILE>(batch, key, KEY_TILE);
        const bool unseen = tiles.begin >= tiles.end;
        // Downwards, so that with a causal mask all key tiles start on the same queries, and each trails the one before.
        int tile = unseen ? 0 : tiles.end - 1, head = heads.begin;
        int left = unseen ? 1 : (tiles.end - tiles.begin) * (heads.end - heads.begin);
        for (bool first = true; left > 0; first = false, left--, n++) {
            // Drawn late, so that work goes to the block that will be free first, but with a wait left to hide it.
            if (left == 1) ticket = a.schedule.draw();
            const i32 query = tile * QUERY_TILE;
            const Span sharers = p.key_tiles<KEY_TILE>(batch, query, QUERY_TILE);
            const u32 flags = (first ? FIRST_OF_KEYS : 0) | (left == 1 ? LAST_OF_KEYS : 0) |
                              (unseen ? NO_SHARE : key_tile + 1 == sharers.end ? LAST_SHARE : 0);
            const u32 dq_tile = (batch * p.heads + head) * (p.padded_queries / QUERY_TILE) + tile;
            const Addition addition = {dq_tile * PANELS, key_tile - sharers.begin};
            s.steps[n % STEP_RING] = {flags, query, addition, head, (i32)batch, key, (i32)part};
            Barrier &done = s.queries.acquire(n);
            done.arrive_expecting(2 * sizeof s.q[0] + sizeof s.terms[0]);
            a.q.load(s.q[n % STAGES], done, query, head, batch);
            a.d_out.load(s.d_out[n % STAGES], done, query, head, batch);
            bulk_load(s.terms[n % STAGES], p.terms + (u64)dq_tile * (QUERY_TILE / 2), sizeof s.terms[0], done);
            if (first) {
                const int key_head = part / p.parts;
                Barrier &keys_done = s.keys.acquire(item);
                keys_done.arrive_expecting(2 * sizeof s.k[0]);
                a.k.load(s.k[item % KEY_STAGES], keys_done, key, key_head, batch);
                a.v.load(s.v[item % KEY_STAGES], keys_done, key, key_head, batch);
            }
            if (++head == heads.end) head = heads.begin, tile--;
        }
    }
    s.steps[n % STEP_RING].flags = STOP;
    s.queries.acquire(n).arrive();
}

// What one step reads.
struct Queries {
    const Step &step;
    const Tile<QUERY_TILE, HEAD> &q, &d_out;
    TermsByColumn terms;
    i32 first;
};

// A warp of a key group, while it works on one tile of keys.
struct KeyWarp {
    // The warp's first row in the tile, and its first panel of dK and dV.
    int row, first_panel;
    ScoreRows<true> rows;
    Accumulator<COLUMNS> dk, dv;
#if HEAD == 64
    // There is room for them in registers, which spares shared memory's bandwidth.
    Operand<HEAD> k, v;
#else
    SharedOperand<false, Tile<KEY_TILE, HEAD>::PANEL_BYTES> k, v;
#endif

    INLINE void take_keys(const Tile<KEY_TILE, HEAD> &k_tile, const Tile<KEY_TILE, HEAD> &v_tile) {
#if HEAD == 64
        k_tile.read_rows(k, row), v_tile.read_rows(v, row);
#else
        k = k_major(k_tile, row / 64 * 64), v = k_major(v_tile, row / 64 * 64);
#endif
    }

    // The first half of a step, in two forms. Each gives dS and leaves dV += P^T dO running, and calls `meanwhile` as
    // soon as dP is there. This one starts S and dP together.
    template <class Meanwhile>
    INLINE void differentiate_at_once(const Problem &p, const Queries &in, Operand<QUERY_TILE> &ds, Meanwhile meanwhile) {
        Accumulator<QUERY_TILE> scores, gradient;
        start_matmul<HEAD>(scores, k, k_major(in.q), false);
        start_matmul<HEAD>(gradient, v, k_major(in.d_out), false);
        Dropout<QUERY_TILE> dropout;
        dropout.draw<true>(p, in.step.batch, in.step.head, in.step.key + row, in.first);
        wait_matmuls<1>(scores);
        softmax_gradient(p, rows, in.first, in.terms, dropout, scores, gradient, [&] {
            wait_matmuls<0>(gradient);
            meanwhile();
        });
        Operand<QUERY_TILE> weights;
        weights.round_from(scores), ds.round_from(gradient);
        start_matmul(dv, weights, mn_major(in.d_out, first_panel), true);
    }

    // Beside 128 columns of dK and dV there are no registers for both S and dP. So P is rounded into half the registers
    // before dP is started, at the price of one more rounding in dS.
    template <class Meanwhile>
    INLINE void differentiate_in_turn(const Problem &p, const Queries &in, Operand<QUERY_TILE> &ds, Meanwhile meanwhile) {
        Accumulator<QUERY_TILE> scores, factors, gradient;
        start_matmul<HEAD>(scores, k, k_major(in.q), false);
        wait_matmuls<0>(scores);

        // What dP - D will be multiplied by: P times the cap's slope, negated where the weight is dropped.
        factors.fill(1);
        recompute_weights(p, rows, in.first, in.terms, scores, &factors);
        factors.multiply(scores);
        Dropout<QUERY_TILE> dropout;
        dropout.draw<true>(p, in.step.batch, in.step.head, in.step.key + row, in.first);
        UNROLL for (int i = 0; i < factors.COUNT; i++) factors.at[i] = dropout.keeps(i) ? factors.at[i] : -factors.at[i];
        Operand<QUERY_TILE> rounded;
        rounded.round_from(factors);

        constexpr bool FACTORS_ARE_WEIGHTS = !SOFT_CAP && !DROPOUT;
        if constexpr (!FACTORS_ARE_WEIGHTS) {
            Operand<QUERY_TILE> weights;
            dropout.apply(scores);
            weights.round_from(scores);
            start_matmul(dv, weights, mn_major(in.d_out, first_panel), true);
            wait_matmuls<0>(dv);
        }
        pin(rounded);
        start_matmul<HEAD>(gradient, v, k_major(in.d_out), false);
        if constexpr (FACTORS_ARE_WEIGHTS) start_matmul(dv, rounded, mn_major(in.d_out, first_panel), true);
        wait_matmuls<FACTORS_ARE_WEIGHTS ? 1 : 0>(gradient);
        meanwhile();

        rounded.widen_to(factors);
        UNROLL for (int i = 0; i < gradient.COUNT; i++) {
            const f32 factor = factors.at[i], delta = in.terms.delta(i);
            gradient.at[i] = DROPOUT ? fmaxf(factor, 0) * p.keep_scale * gradient.at[i] - fabsf(factor) * delta
                                     : factor * (gradient.at[i] - delta);
        }
        ds.round_from(gradient);
    }

    // Stores dK and dV after the steps before `n`.
    INLINE void store(const Arguments &a, Shared &s, u32 n) {
        const Problem &p = a.problem;
        const Step step = s.steps[(n - 1) % STEP_RING];
        dk.scale(p.scale);
        if (DROPOUT) dv.scale(p.keep_scale);
        if constexpr (SPLIT_COLUMNS) {
            store_slab(dk, p.dk, step.batch, step.part, step.key + row, p.keys, first_panel * PANEL, p.size);
            store_slab(dv, p.dv, step.batch, step.part, step.key + row, p.keys, first_panel * PANEL, p.size);
        } else {
            // They leave through the warp's own rows of the next two dS buffers.
            UNROLL for (int i = 0; i < 2 * PANELS; i++) {
                if (i < 2) s.gradients.acquire(n + i);
                else wait_panels_read<1>();
                const int column = i % PANELS * PANEL;
                store_panel(i < PANELS ? a.dv : a.dk, (i < PANELS ? dv : dk).at + column / 2,
                            s.ds[(n + i % 2) % DS_STAGES], row, column, step.key + row, step.part, step.batch);
            }
        }
    }
};

INLINE void compute_key_gradients(const Arguments &a, Shared &s, int warp) {
    const Problem &p = a.problem;
    u32 n = 0;
    for (u32 item = 0;; item++) {
        s.queries.wait(n);
        const Step &opening = s.steps[n % STEP_RING];
        u32 flags = opening.flags;
        i32 query = opening.query;
        if (flags & STOP) break;
        KeyWarp w;
        w.row = 16 * (SPLIT_COLUMNS ? warp % 4 : warp), w.first_panel = SPLIT_COLUMNS ? warp / 4 * (COLUMNS / PANEL) : 0;
        w.rows.set_rows(p, opening.batch, 0, opening.key + w.row);
        w.dk.fill(0), w.dv.fill(0);
        pin(w.dk), pin(w.dv);
        s.keys.wait(item);
        w.take_keys(s.k[item % KEY_STAGES], s.v[item % KEY_STAGES]);
        for (bool first = true, last = false; !last; first = false, n++) {
            const u32 stage = n % STAGES;
            const Queries in = {s.steps[n % STEP_RING], s.q[stage], s.d_out[stage], {s.terms[stage] + lane() % 4}, query};
            w.rows.set_head(in.step.head);
            Operand<QUERY_TILE> ds;
            bool ds_is_free;
            const auto ask_ahead = [&] { ds_is_free = s.gradients.is_free(n); };
            if constexpr (HEAD == 64) w.differentiate_at_once(p, in, ds, ask_ahead);
            else w.differentiate_in_turn(p, in, ds, ask_ahead);
            start_matmul(w.dk, ds, mn_major(in.q, w.first_panel), true);

            if (!ds_is_free) s.gradients.acquire(n);
            if (first) wait_panels_read<0>();
            if (!SPLIT_COLUMNS || warp < 4) write_rows(s.ds[n % DS_STAGES], w.row, ds.at);
            s.gradients.publish(n);

            last = flags & LAST_OF_KEYS;
            if (!last) {
                s.queries.wait(n + 1);
                flags = s.steps[(n + 1) % STEP_RING].flags, query = s.steps[(n + 1) % STEP_RING].query;
            }
            wait_matmuls<0>(w.dk, w.dv);
            s.queries.release(n);
        }
        s.keys.release(item);
        w.store(a, s, n);
    }
    // Passes the stop on to the dQ group.
    s.gradients.acquire(n);
    s.gradients.publish(n);
    wait_panels_read<0>();
}

INLINE void wait_for_rank(const u32 *counter, u32 rank) {
    spin_until([&] {
        u32 added;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(added) : "l"(counter) : "memory");
        return added == rank;
    });
}

// Reads the sum of the earlier shares.
INLINE void read_sum(const Share &sum, Accumulator<PANEL> &dq) {
    UNROLL for (int i = 0; i < PANEL / 8; i++) {
        const float4 quad = __ldcg(&sum.quads[i][threadIdx.x % WARPGROUP]);
        dq.at[4 * i] = quad.x, dq.at[4 * i + 1] = quad.y, dq.at[4 * i + 2] = quad.z, dq.at[4 * i + 3] = quad.w;
    }
}

// Drops the cache lines that this warp has read of a sum, so that they are never written back to DRAM.
INLINE void discard_sum(const Share &sum, int warp) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(&sum.quads[lane() / 4][32 * warp + lane() % 4 * 8]) : "memory");
}

INLINE void compute_query_gradients(const Arguments &a, Shared &s, int warp) {
    const Problem &p = a.problem;
    u32 handed = 0;
    const auto announce = [&](Addition addition) {
        if (warp == 0 && elect_one()) {
            s.additions[handed % ANNOUNCEMENTS] = addition;
            s.share_announced[handed % ANNOUNCEMENTS].arrive();
        }
    };
    for (u32 n = 0, item = 0;; n++) {
        s.gradients.wait(n);
        const Step &step = s.steps[n % STEP_RING];
        const u32 flags = step.flags;
        Addition addition = step.addition;
        // The reader fences for the writers of dS, who have less time to spare.
        fence_async_shared();
        if (flags & STOP) break;
        if (flags & FIRST_OF_KEYS) s.keys.wait(item);
        _Pragma("unroll 1") for (int panel = 0; panel < PANELS; panel++, addition.sum++) {
            Accumulator<PANEL> dq;
            const bool resumes = flags & LAST_SHARE && addition.rank > 0, hands_over = !(flags & (LAST_SHARE | NO_SHARE));
            if (resumes) {
                wait_for_rank(a.counters + addition.sum, addition.rank);
                read_sum(a.sums[addition.sum], dq);
            }
            pin(dq);
            start_matmul<KEY_TILE>(dq, mn_major(s.ds[n % DS_STAGES]), mn_major(s.k[item % KEY_STAGES], panel), resumes);
            if (hands_over) {
                announce(addition);
                s.share_free[handed % SHARE_STAGES].wait(~(handed / SHARE_STAGES) & 1);
            }
            wait_matmuls<0>(dq);
            if (panel == PANELS - 1) {
                s.gradients.release(n);
                if (flags & LAST_OF_KEYS) s.keys.release(item++);
            }
            if (hands_over) {
                UNROLL for (int i = 0; i < PANEL / 8; i++)
                    s.shares[handed % SHARE_STAGES].quads[i][threadIdx.x % WARPGROUP] = {dq.at[4 * i], dq.at[4 * i + 1],
                                                                                         dq.at[4 * i + 2], dq.at[4 * i + 3]};
                s.share_ready[handed++ % ADDERS].arrive();
            } else if (flags & LAST_SHARE) {
                if (resumes) discard_sum(a.sums[addition.sum], warp);
                dq.scale(p.scale);
                store_slab(dq, p.dq, step.batch, step.head, step.query + 16 * warp, p.queries, panel * PANEL, p.size);
            }
        }
    }
    for (int i = 0; i < ADDERS; i++, handed++) announce({NO_MORE, 0});
}

INLINE void add_shares(const Arguments &a, Shared &s, int adder) {
    for (u32 n = adder;; n += ADDERS) {
        s.share_announced[n % ANNOUNCEMENTS].wait(n / ANNOUNCEMENTS & 1);
        const Addition addition = s.additions[n % ANNOUNCEMENTS];
        if (addition.sum == NO_MORE) return;
        u32 *counter = a.counters + addition.sum;
        if (addition.rank > 0) {
            wait_for_rank(counter, addition.rank);
            fence_async_global();
        }
        s.share_ready[adder].wait(n / ADDERS & 1);
        fence_async_shared();
        const u32 buffer = n % SHARE_STAGES;
        if (addition.rank == 0) bulk_store(a.sums + addition.sum, &s.shares[buffer], sizeof(Share));
        else bulk_add_f32(a.sums + addition.sum, &s.shares[buffer], sizeof(Share));
        commit_stores();
        wait_stores_read<0>();
        s.share_free[buffer].arrive();
        wait_stores_written<0>();
        fence_async_global();
        asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
    }
}

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1) hopper_backward(const __grid_constant__ Arguments a) {
    Shared &s = shared_as<Shared>();
    constexpr int LOADER = KEY_WARPS + DQ_WARPS;
    const int warp = warp_index();
    if (warp == LOADER && elect_one()) {
        a.q.prefetch(), a.k.prefetch(), a.v.prefetch(), a.d_out.prefetch(), a.dk.prefetch(), a.dv.prefetch();
        s.keys.init(1, 3 * WARPGROUP), s.queries.init(1, 2 * WARPGROUP), s.gradients.init(2 * WARPGROUP, WARPGROUP);
        for (Barrier &announced : s.share_announced) announced.init(1);
        for (Barrier &ready : s.share_ready) ready.init(WARPGROUP);
        for (Barrier &free : s.share_free) free.init(1);
        fence_async_shared();
    }
    __syncthreads();
    pdl_wait();
    // wgmma in flight cannot use the first 24 registers or the last two, so these leave it 38 and 182.
    if (warp >= LOADER) {
        shrink_registers<32>();
        if (elect_one()) {
            if (warp == LOADER) load_tiles(a, s);
            else add_shares(a, s, warp - LOADER - 1);
        }
    } else if (warp >= KEY_WARPS) {
        shrink_registers<64>();
        compute_query_gradients(a, s, warp - KEY_WARPS);
    } else {
        grow_registers<208>();
        compute_key_gradients(a, s, warp);
    }
}
