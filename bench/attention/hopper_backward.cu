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

constexpr int QUERY_TILE = TERMS_TILE, PANELS = HEAD / PANEL;
// At size 256, dK and dV of 64 keys fill two warpgroups' registers. Then both groups compute the same scores, and each
// keeps half of the columns.
constexpr bool SPLIT_COLUMNS = HEAD == 256;
constexpr int COLUMNS = SPLIT_COLUMNS ? HEAD / 2 : HEAD;
static_assert(KEY_TILE == (SPLIT_COLUMNS ? 64 : 128), "each key group has 64 keys");
constexpr int KEY_WARPS = 8, DQ_WARPS = 4, ADDERS = 3;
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
    // Key tiles before this one walk the query tiles downwards, and the others upwards. With a causal mask the tiles of
    // each kind then read the same queries at about the same time, from the L2 cache.
    u32 turn;
};

enum StepFlags : u32 {
    LAST_OF_KEYS = 1,  // dK and dV are complete after this step
    LAST_SHARE = 2,    // dQ is complete after this step
    NO_SHARE = 4,      // no query sees these keys; the step is wholly masked, and only gives dK and dV their zeros
    STOP = 8,
};

struct alignas(16) Step {
    u32 flags;
    i32 query, head, batch;
    i32 key, key_head;
    // The index of the dQ tile's first panel in `sums`, and the number of shares that go before this one.
    u32 sum, rank;
};

// Steps have no barriers of their own: the ring is longer than the loader can be ahead of the last reader.
constexpr int STEP_RING = 16;
static_assert(STAGES + DS_STAGES + 2 <= STEP_RING, "a step could be overwritten while it is in use");

struct Addition {
    u32 sum, rank;
};
constexpr u32 NO_MORE = ~0u;

struct Shared {
    Tile<KEY_TILE, HEAD> k[KEY_STAGES], v[KEY_STAGES];
    Tile<QUERY_TILE, HEAD> q[STAGES], d_out[STAGES];
    Tile<KEY_TILE, QUERY_TILE> ds[DS_STAGES];
    Share shares[SHARE_STAGES];
    RowTerms terms[STAGES][QUERY_TILE / 2];
    Step steps[STEP_RING];
    Addition additions[ADDERS];
    Pipeline<KEY_STAGES> keys;
    Pipeline<STAGES> queries;
    Pipeline<DS_STAGES> gradients;
    // Share n lies in buffer n % SHARE_STAGES and goes to adder n % ADDERS: an adder is busy for longer than its buffer.
    Barrier share_ready[ADDERS], share_free[SHARE_STAGES];
};
static_assert(sizeof(Shared) <= SHARED_LIMIT, "the tiles do not fit in shared memory");
extern "C" __device__ const u32 shared_bytes = sizeof(Shared);

INLINE void load_tiles(const Arguments &a, Shared &s) {
    const Problem &p = a.problem;
    u32 n = 0;
    for (u32 item = 0, ticket = a.schedule.draw(); a.schedule.is_work(ticket); item++) {
        u32 head, key_tile;
        a.schedule.locate(ticket, head, key_tile);
        const i32 batch = head / p.key_heads, key_head = head - batch * p.key_heads, key = key_tile * KEY_TILE;
        const Span tiles = p.query_tiles<QUERY_TILE>(batch, key, KEY_TILE);
        const bool unseen = tiles.begin >= tiles.end, upwards = key_tile >= a.turn;
        int tile = unseen ? 0 : upwards ? tiles.begin : tiles.end - 1, member = 0;
        int left = unseen ? 1 : (tiles.end - tiles.begin) * p.group;
        for (bool first = true; left > 0; first = false, left--, n++) {
            // Drawn late, so that work goes to the block that will be free first, but with a wait left to hide it.
            if (left == 1) ticket = a.schedule.draw();
            const i32 query = tile * QUERY_TILE, query_head = key_head * p.group + member;
            const Span sharers = p.key_tiles<KEY_TILE>(batch, query, QUERY_TILE);
            const u32 flags = (left == 1 ? LAST_OF_KEYS : 0) | (unseen ? NO_SHARE : key_tile + 1 == sharers.end ? LAST_SHARE : 0);
            const u32 dq_tile = (batch * p.heads + query_head) * (p.padded_queries / QUERY_TILE) + tile;
            s.steps[n % STEP_RING] = {flags, query, query_head, batch, key, key_head, dq_tile * PANELS, key_tile - sharers.begin};
            Barrier &done = s.queries.acquire(n);
            done.arrive_expecting(2 * sizeof s.q[0] + sizeof s.terms[0]);
            a.q.load(s.q[n % STAGES], done, query, query_head, batch);
            a.d_out.load(s.d_out[n % STAGES], done, query, query_head, batch);
            bulk_load(s.terms[n % STAGES], p.terms + (u64)dq_tile * (QUERY_TILE / 2), sizeof s.terms[0], done);
            if (first) {
                Barrier &keys_done = s.keys.acquire(item);
                keys_done.arrive_expecting(2 * sizeof s.k[0]);
                a.k.load(s.k[item % KEY_STAGES], keys_done, key, key_head, batch);
                a.v.load(s.v[item % KEY_STAGES], keys_done, key, key_head, batch);
            }
            if (++member == p.group) member = 0, tile += upwards ? 1 : -1;
        }
    }
    s.steps[n % STEP_RING].flags = STOP;
    s.queries.acquire(n).arrive();
}

// Stores a warp's rows of dK and dV after the steps before `n`.
INLINE void store_key_gradients(const Arguments &a, Shared &s, int warp, u32 n, Accumulator<COLUMNS> &dk, Accumulator<COLUMNS> &dv) {
    const Problem &p = a.problem;
    const Step step = s.steps[(n - 1) % STEP_RING];
    dk.scale(p.scale);
    if (DROPOUT) dv.scale(p.keep_scale);
    if constexpr (SPLIT_COLUMNS) {
        const int first = step.key + warp % 4 * 16, column = warp / 4 * COLUMNS;
        store_slab(dk, p.dk, step.batch, step.key_head, first, p.keys, column, p.size);
        store_slab(dv, p.dv, step.batch, step.key_head, first, p.keys, column, p.size);
    } else {
        // They leave through the warp's own rows of the next two dS buffers.
        UNROLL for (int i = 0; i < 2 * PANELS; i++) {
            if (i < 2) s.gradients.acquire(n + i);
            else wait_panels_read<1>();
            const int panel = i % PANELS;
            store_panel(i < PANELS ? a.dv : a.dk, (i < PANELS ? dv : dk).at + panel * PANEL / 2, s.ds[(n + i % 2) % DS_STAGES],
                        16 * warp, panel * PANEL, step.key + 16 * warp, step.key_head, step.batch);
        }
    }
}

INLINE void compute_key_gradients(const Arguments &a, Shared &s, int warp) {
    const Problem &p = a.problem;
    const int row = 16 * (SPLIT_COLUMNS ? warp % 4 : warp);
    const int first_panel = SPLIT_COLUMNS ? warp / 4 * (COLUMNS / PANEL) : 0;
    u32 n = 0;
    for (u32 item = 0;; item++) {
        s.queries.wait(n);
        const Step &opening = s.steps[n % STEP_RING];
        if (opening.flags & STOP) break;
        ScoreRows<true> rows;
        rows.set_rows(p, opening.batch, 0, opening.key + row);
        Accumulator<COLUMNS> dk, dv;
        dk.fill(0), dv.fill(0);
        pin(dk), pin(dv);
        s.keys.wait(item);
#if KEYS_IN_REGISTERS
        Operand<HEAD> k, v;
        s.k[item % KEY_STAGES].read_rows(k, row), s.v[item % KEY_STAGES].read_rows(v, row);
#else
        auto k = k_major(s.k[item % KEY_STAGES], row / 64 * 64), v = k_major(s.v[item % KEY_STAGES], row / 64 * 64);
#endif
        for (bool first = true;; first = false) {
            const Step &step = s.steps[n % STEP_RING];
            const u32 stage = n % STAGES;
            const auto q = k_major(s.q[stage]), d_out = k_major(s.d_out[stage]);
            const TermsByColumn terms = {s.terms[stage]};
            Accumulator<QUERY_TILE> scores, gradient;
            Operand<QUERY_TILE> weights, ds;
            Dropout<QUERY_TILE> dropout;
            start_matmul<HEAD>(scores, k, q, false);
            if (!ROUND_EARLY) start_matmul<HEAD>(gradient, v, d_out, false);
            const int query = step.query;
            const bool last = step.flags & LAST_OF_KEYS;
            rows.set_head(step.head);
            dropout.draw<true>(p, step.batch, step.head, step.key + row, query);
            wait_matmuls<ROUND_EARLY ? 0 : 1>(scores);
            if (DEFER && !first) s.queries.release(n - 1);
            const auto start_dv = [&] { start_matmul(dv, weights, mn_major(s.d_out[stage], first_panel), true); };
            if constexpr (ROUND_EARLY) {
                Accumulator<QUERY_TILE> factors;
                Operand<QUERY_TILE> rounded;
                factors.fill(1);
                recompute_weights(p, rows, query, terms, scores, &factors);
                factors.multiply(scores);
                rounded.round_from(factors);
                if constexpr (SOFT_CAP || DROPOUT) {
                    dropout.apply(scores);
                    weights.round_from(scores);
                    start_dv();
                    wait_matmuls<0>(dv, rounded);
                    start_matmul<HEAD>(gradient, v, d_out, false);
                    wait_matmuls<0>(gradient);
                } else {
                    pin(rounded);
                    start_matmul<HEAD>(gradient, v, d_out, false);
                    start_matmul(dv, rounded, mn_major(s.d_out[stage], first_panel), true);
                    wait_matmuls<1>(gradient);
                }
                centre_gradient(p, terms, dropout, gradient);
                rounded.widen_to(factors);
                gradient.multiply(factors);
                ds.round_from(gradient);
            } else {
                softmax_gradient(p, rows, query, terms, dropout, scores, gradient, [&] {
                    if (HOLD) pin(scores), s.queries.wait(n);
                    wait_matmuls<0>(gradient);
                });
                weights.round_from(scores), ds.round_from(gradient);
                start_dv();
            }
            if (!STORE_EARLY) start_matmul(dk, ds, mn_major(s.q[stage], first_panel), true);

            Barrier &written = s.gradients.acquire(n);
            if (first) wait_panels_read<0>();
            if (!SPLIT_COLUMNS || warp < 4) write_rows(s.ds[n % DS_STAGES], row, ds.at);
            if (STORE_EARLY) start_matmul(dk, ds, mn_major(s.q[stage], first_panel), true);
            fence_async_shared();
            written.arrive_as_warp();

            if (!DEFER) {
                wait_matmuls<0>(dk, dv);
                s.queries.release(n);
            }
            n++;
            if (last) break;
            s.queries.wait(n);
        }
        s.keys.release(item);
        if (DEFER) {
            wait_matmuls<0>(dk, dv);
            s.queries.release(n - 1);
        }
        store_key_gradients(a, s, warp, n, dk, dv);
    }
    s.gradients.acquire(n).arrive_as_warp();
    wait_panels_read<0>();
}

INLINE void wait_for_rank(const u32 *counter, u32 rank) {
    spin_until([&] {
        u32 added;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(added) : "l"(counter) : "memory");
        return added == rank;
    });
}

INLINE void compute_query_gradients(const Arguments &a, Shared &s) {
    const Problem &p = a.problem;
    const int thread = threadIdx.x % WARPGROUP;
    u32 handed = 0;
    const auto hand_over = [&](Addition addition, auto fill) {
        s.share_free[handed % SHARE_STAGES].wait(~(handed / SHARE_STAGES) & 1);
        fill(s.shares[handed % SHARE_STAGES]);
        if (thread == 0) s.additions[handed % ADDERS] = addition;
        fence_async_shared();
        s.share_ready[handed % ADDERS].arrive_as_warp();
        handed++;
    };
    for (u32 n = 0, item = 0;; n++) {
        s.gradients.wait(n);
        const Step &step = s.steps[n % STEP_RING];
        const u32 flags = step.flags;
        if (flags & STOP) break;
        s.keys.wait(item);
        _Pragma("unroll 1") for (int panel = 0; panel < PANELS; panel++) {
            Accumulator<PANEL> dq;
            const bool resumes = flags & LAST_SHARE && step.rank > 0;
            if (resumes) {
                wait_for_rank(a.counters + step.sum + panel, step.rank);
                const Share &sum = a.sums[step.sum + panel];
                UNROLL for (int i = 0; i < PANEL / 8; i++) {
                    const float4 quad = __ldcg(&sum.quads[i][thread]);
                    dq.at[4 * i] = quad.x, dq.at[4 * i + 1] = quad.y, dq.at[4 * i + 2] = quad.z, dq.at[4 * i + 3] = quad.w;
                }
            }
            pin(dq);
            start_matmul<KEY_TILE>(dq, mn_major(s.ds[n % DS_STAGES]), mn_major(s.k[item % KEY_STAGES], panel), resumes);
            wait_matmuls<0>(dq);
            if (panel == PANELS - 1) {
                s.gradients.release(n);
                if (flags & LAST_OF_KEYS) s.keys.release(item++);
            }
#if DISCARD
            if (resumes) asm volatile("discard.global.L2 [%0], 128;" ::"l"(&a.sums[step.sum + panel].quads[lane() / 4][thread / 32 * 32 + lane() % 4 * 8]) : "memory");
#endif
            if (flags & LAST_SHARE) {
                dq.scale(p.scale);
                store_slab(dq, p.dq, step.batch, step.head, step.query + thread / 32 * 16, p.queries, panel * PANEL, p.size);
            } else if (!(flags & NO_SHARE)) {
                hand_over({step.sum + panel, step.rank}, [&](Share &share) {
                    UNROLL for (int i = 0; i < PANEL / 8; i++)
                        share.quads[i][thread] = make_float4(dq.at[4 * i], dq.at[4 * i + 1], dq.at[4 * i + 2], dq.at[4 * i + 3]);
                });
            }
        }
    }
    for (int i = 0; i < ADDERS; i++) hand_over({NO_MORE, 0}, [](Share &) {});
}

INLINE void add_shares(const Arguments &a, Shared &s, int adder) {
    for (u32 n = adder;; n += ADDERS) {
        s.share_ready[adder].wait(n / ADDERS & 1);
        const Addition addition = s.additions[adder];
        const u32 buffer = n % SHARE_STAGES;
        if (addition.sum == NO_MORE) return s.share_free[buffer].arrive();
        u32 *counter = a.counters + addition.sum;
        if (addition.rank == 0) {
            bulk_store(a.sums + addition.sum, &s.shares[buffer], sizeof(Share));
        } else {
            if (!UNORDERED) wait_for_rank(counter, addition.rank);
            fence_async_global();
            bulk_add_f32(a.sums + addition.sum, &s.shares[buffer], sizeof(Share));
        }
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
        s.keys.init(1, KEY_WARPS + DQ_WARPS), s.queries.init(1, KEY_WARPS), s.gradients.init(KEY_WARPS, DQ_WARPS);
        for (Barrier &ready : s.share_ready) ready.init(DQ_WARPS);
        for (Barrier &free : s.share_free) free.init(1);
        fence_async_shared();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (warp >= LOADER) {
        shrink_registers<512 - 2 * KEY_REGISTERS - DQ_REGISTERS>();
        if (elect_one()) {
            if (warp == LOADER) load_tiles(a, s);
            else add_shares(a, s, warp - LOADER - 1);
        }
    } else if (warp >= KEY_WARPS) {
        shrink_registers<DQ_REGISTERS>();
        compute_query_gradients(a, s);
    } else {
        grow_registers<KEY_REGISTERS>();
        compute_key_gradients(a, s, warp);
    }
}
