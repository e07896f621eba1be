// What goes before a pass: it resets the tickets, and turns the padding and the documents' ids into spans, so that
// hidden tiles are never visited. For documents a block takes THREADS keys, and otherwise a whole batch entry.

struct Arguments {
    Problem problem;
    // [batch, key]
    const i64 *ids;
    u32 *tickets;
};

INLINE void find_real_keys(const Problem &p, i64 batch) {
    i32 begin = p.keys, end = 0, count = 0;
    for (int key = threadIdx.x; key < p.keys; key += THREADS)
        if (p.padding[batch * p.keys + key]) begin = min(begin, key), end = key + 1, count++;
    begin = across<THREADS>(begin, Min()), end = across<THREADS>(end, Max()), count = across<THREADS>(count, Sum());
    if (threadIdx.x == 0) p.real_keys[batch] = {{begin, end}, count < end - begin};
}

// The spans of the keys from `first` on.
INLINE void find_documents(const i64 *ids, Span *documents, int first, int length) {
    constexpr int NONE = 1 << 30, WARPS = THREADS / 32;
    const int thread = threadIdx.x, lane = thread % 32;
    const auto starts = [&](int key) { return key <= 0 || key >= length || ids[key] != ids[key - 1]; };
    __shared__ u32 own_starts[WARPS];
    const u32 of_warp = __ballot_sync(0xFFFFFFFF, starts(first + thread));
    if (lane == 0) own_starts[thread / 32] = of_warp;
    // The nearest starts outside the block's keys, and then those among them.
    Span span = {-NONE, NONE};
    for (int key = first - 1 - thread; span.begin == -NONE; key -= THREADS)
        span.begin = across<THREADS>(starts(key) ? max(key, 0) : -NONE, Max());
    for (int key = first + THREADS + thread; span.end == NONE; key += THREADS)
        span.end = across<THREADS>(starts(key) ? min(key, length) : NONE, Min());
    __syncthreads();
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        const u32 so_far = warp < thread / 32 ? ~0u : warp == thread / 32 ? ~0u >> (31 - lane) : 0;
        const u32 before = own_starts[warp] & so_far, after = own_starts[warp] & ~so_far;
        if (before) span.begin = first + 32 * warp + 31 - __clz(before);
        if (after) span.end = min(span.end, first + 32 * warp + __ffs(after) - 1);
    }
    if (first + thread < length) documents[first + thread] = span;
}

KERNEL(THREADS) prepare(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    const i64 batch = blockIdx.x % p.batch;
    const int first = blockIdx.x / p.batch * THREADS;
    pdl_wait();
    if (blockIdx.x == 0 && threadIdx.x == 0) *a.tickets = 0;
    if (PADDING && first == 0) find_real_keys(p, batch);
    if (DOCUMENTS) find_documents(a.ids + batch * p.keys, p.documents + batch * p.keys, first, p.keys);
}
