// The forward pass on Hopper, after FlashAttention-3: persistent blocks of one loading thread and GROUPS math
// warpgroups, each of which owns 64 queries and streams over tiles of KEY_TILE keys.
//
// A step starts S = Q K^T for its own key tile and O += P V for the step before, and does its softmax while the second
// runs. Steps overlap in this way from one query tile to the next too, which is what short sequences need.
//
// The rings' depths are QUERY_STAGES for Q, STAGES for K and for V, and OUT_BUFFERS for each warp's results.

constexpr int QUERY_TILE = 64 * GROUPS, MATH_WARPS = 4 * GROUPS;

struct Arguments {
    TensorMap q, k, v, out;
    Problem problem;
    Schedule schedule;
};

// One tile of queries, and the keys that it visits. No keys means no more work.
struct Work {
    i32 batch, head, query, first_key, end_key;
};

struct Shared {
    Tile<QUERY_TILE, HEAD> q[QUERY_STAGES];
    Tile<KEY_TILE, HEAD> k[STAGES], v[STAGES];
    Tile<16, PANEL> out[MATH_WARPS][OUT_BUFFERS];
    Work work[QUERY_STAGES];
    Pipeline<QUERY_STAGES> queries;
    Pipeline<STAGES> keys, values;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SHARED_BYTES <= SHARED_LIMIT, "the tiles do not fit in shared memory");

INLINE Work find_work(const Arguments &a, u32 ticket) {
    const Problem &p = a.problem;
    u32 head, tile;
    a.schedule.locate(ticket, head, tile);
    // Tiles are counted from the end, so a short one falls where a causal mask leaves the fewest keys.
    const i32 batch = head / p.heads, query = p.padded_queries - (tile + 1) * QUERY_TILE;
    Span tiles = p.key_tiles<KEY_TILE>(batch, query, QUERY_TILE);
    // Queries that see nothing still need their zeros, and get them from one tile that is wholly masked.
    if (tiles.begin >= tiles.end) tiles = {0, 1};
    return {batch, (i32)(head - batch * p.heads), query, tiles.begin * KEY_TILE, tiles.end * KEY_TILE};
}

INLINE void load_tiles(const Arguments &a, Shared &s) {
    u32 item = 0, step = 0;
    for (u32 ticket = a.schedule.draw(); a.schedule.is_work(ticket); item++) {
        const Work work = find_work(a, ticket);
        const int key_head = (u32)work.head / a.problem.group;
        Barrier &q_done = s.queries.acquire(item);
        s.work[item % QUERY_STAGES] = work;
        q_done.arrive_expecting(sizeof s.q[0]);
        a.q.load(s.q[item % QUERY_STAGES], q_done, work.query, work.head, work.batch);
        for (int key = work.first_key; key < work.end_key; key += KEY_TILE, step++) {
            // Drawn late, so that work goes to the block that will be free first, but with a wait left to hide it.
            if (key + KEY_TILE == work.end_key) ticket = a.schedule.draw();
            Barrier &k_done = s.keys.acquire(step);
            k_done.arrive_expecting(sizeof s.k[0]);
            a.k.load(s.k[step % STAGES], k_done, key, key_head, work.batch);
            Barrier &v_done = s.values.acquire(step);
            v_done.arrive_expecting(sizeof s.v[0]);
            a.v.load(s.v[step % STAGES], v_done, key, key_head, work.batch);
        }
    }
    Barrier &done = s.queries.acquire(item);
    s.work[item % QUERY_STAGES] = {};
    done.arrive();
}

INLINE void store_result(const Arguments &a, Shared &s, int warp, const Work &work, const OnlineSoftmax &softmax,
                         Accumulator<HEAD> &out) {
    const Problem &p = a.problem;
    const int first = work.query + 16 * warp;
    f32 normalise[2];
    float2 stats[2];
    softmax.finish(p, normalise, stats);
    if (first < 0 || first >= p.queries) return;
    UNROLL for (int panel = 0; panel < HEAD / PANEL; panel++) {
        f32 values[PANEL / 2];
        UNROLL for (int i = 0; i < PANEL / 2; i++) values[i] = out.at[panel * PANEL / 2 + i] * normalise[half_of(i)];
        wait_panels_read<OUT_BUFFERS - 1>();
        store_panel(a.out, values, s.out[warp][panel % OUT_BUFFERS], 0, panel * PANEL, first, work.head, work.batch);
    }
    const int half = lane() % 4, query = first + thread_row(half);
    if (half < 2 && query < p.queries) p.stats_at(work.batch, work.head, query) = half ? stats[1] : stats[0];
}

INLINE void attend(const Arguments &a, Shared &s, int warp) {
    const Problem &p = a.problem;
    Accumulator<KEY_TILE> scores;
    Operand<KEY_TILE> weights;
    Accumulator<HEAD> out;
    OnlineSoftmax softmax;
    ScoreRows<false> rows;
    Work work;
    u32 item = 0, step = 0;
    int key;
    f32 rescale[2];
    // Never read, but if it is undefined the NVRTC of CUDA 12 serialises the matmuls.
    out.fill(0);
    pin(out);

    const auto take_work = [&] {
        s.queries.wait(item);
        work = s.work[item % QUERY_STAGES];
        key = work.first_key;
        rows.set_rows(p, work.batch, work.head, work.query + 16 * warp);
        return work.end_key != 0;
    };
    if (!take_work()) return;
    const PingPong<GROUPS> turns(warp / 4);

    const auto start_scores = [&] {
        s.keys.wait(step);
        turns.wait();
        start_matmul<HEAD>(scores, k_major(s.q[item % QUERY_STAGES], warp / 4 * 64), k_major(s.k[step % STAGES]), false);
    };
    const auto start_values = [&](bool add) {
        s.values.wait(step - 1);
        start_matmul(out, weights, mn_major(s.v[(step - 1) % STAGES]), add);
    };
    const auto weigh = [&] {
        s.keys.release(step);
        if (key + KEY_TILE == work.end_key) s.queries.release(item);
        rows.finish(p, scores, key);
        softmax.absorb(p, scores, rescale);
        Dropout<KEY_TILE> dropout;
        dropout.draw<false>(p, work.batch, work.head, work.query + 16 * warp, key);
        dropout.apply(scores);
        pin(scores);
    };
    const auto finish_values = [&] {
        wait_matmuls<0>(out);
        s.values.release(step - 1);
    };
    // Weighs this step's keys, while `out` takes in the weights of the step before.
    const auto overlap = [&](bool add) {
        start_scores();
        start_values(add);
        turns.pass();
        wait_matmuls<1>(scores);
        weigh();
        finish_values();
    };
    const auto advance = [&] {
        weights.round_from(scores);
        key += KEY_TILE, step++;
    };

    start_scores();
    turns.pass();
    wait_matmuls<0>(scores);
    weigh();
    advance();
    for (;;) {
        // Here the work's first key tile has been weighed, and `out` is free.
        bool add = false;
        for (; key < work.end_key; add = true) {
            overlap(add);
            out.scale_rows(rescale);
            pin(out);
            advance();
        }
        const Work ended = work;
        const OnlineSoftmax ended_softmax = softmax;
        softmax = {};
        item++;
        if (!take_work()) {
            start_values(add);
            finish_values();
            store_result(a, s, warp, ended, ended_softmax, out);
            break;
        }
        overlap(add);
        advance();
        store_result(a, s, warp, ended, ended_softmax, out);
    }
    turns.finish();
    wait_panels_read<0>();
}

extern "C" __global__ void __launch_bounds__((GROUPS + 1) * WARPGROUP, 1) hopper_forward(const __grid_constant__ Arguments a) {
    Shared &s = shared_as<Shared>();
    const int warp = warp_index();
    if (warp == MATH_WARPS && elect_one()) {
        a.q.prefetch(), a.k.prefetch(), a.v.prefetch(), a.out.prefetch();
        s.queries.init(1, 32 * MATH_WARPS), s.keys.init(1, 32 * MATH_WARPS), s.values.init(1, 32 * MATH_WARPS);
        fence_async_shared();
    }
    __syncthreads();
    pdl_wait();
    if (warp >= MATH_WARPS) {
        shrink_registers<GROUPS == 2 ? 40 : 32>();
        if (warp == MATH_WARPS && elect_one()) load_tiles(a, s);
    } else {
        grow_registers<GROUPS == 2 ? 232 : 160>();
        attend(a, s, warp);
    }
}
