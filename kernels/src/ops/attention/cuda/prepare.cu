// What goes before a pass: it resets the tickets, and turns the padding and the documents' ids into spans, so that
// hidden tiles are never visited. A block takes one batch entry.

struct Arguments {
    Problem problem;
    // [batch, key]
    const i64 *ids;
    u32 *tickets;
};

INLINE void find_real_keys(const Problem &p) {
    i32 begin = p.keys, end = 0, count = 0;
    for (int key = threadIdx.x; key < p.keys; key += THREADS)
        if (p.padding[(i64)blockIdx.x * p.keys + key]) begin = min(begin, key), end = key + 1, count++;
    begin = across<THREADS>(begin, Min()), end = across<THREADS>(end, Max()), count = across<THREADS>(count, Sum());
    if (threadIdx.x == 0) p.real_keys[blockIdx.x] = {{begin, end}, count < end - begin};
}

// Each thread takes a run of positions, and a scan tells it where the documents at its two ends begin and end.
INLINE void find_documents(const i64 *ids, Span *documents, int length) {
    const int thread = threadIdx.x, each = divide_up(length, THREADS), first = min(thread * each, length), end = min(first + each, length);
    const auto starts = [&](int key) { return key > 0 && ids[key] != ids[key - 1]; };
    // The last start in this run or an earlier one, and the first in this run or a later one.
    __shared__ Span around[THREADS];
    Span own = {0, length};
    for (int key = first; key < end; key++)
        if (starts(key)) own = {key, min(own.end, key)};
    for (int gap = 1;; gap *= 2) {
        around[thread] = own;
        __syncthreads();
        if (gap == THREADS) break;
        own = {max(own.begin, around[max(thread - gap, 0)].begin), min(own.end, around[min(thread + gap, THREADS - 1)].end)};
        __syncthreads();
    }
    own = {thread > 0 ? around[thread - 1].begin : 0, thread + 1 < THREADS ? around[thread + 1].end : length};
    for (int key = first; key < end; key++) documents[key].begin = own.begin = starts(key) ? key : own.begin;
    for (int key = end - 1; key >= first; key--) documents[key].end = own.end, own.end = starts(key) ? key : own.end;
}

KERNEL(THREADS) prepare(const __grid_constant__ Arguments a) {
    const Problem &p = a.problem;
    pdl_wait();
    if (blockIdx.x == 0 && threadIdx.x == 0) *a.tickets = 0;
    if constexpr (PADDING) find_real_keys(p);
    if constexpr (DOCUMENTS) find_documents(a.ids + (i64)blockIdx.x * p.keys, p.documents + (i64)blockIdx.x * p.keys, p.keys);
}
