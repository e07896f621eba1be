// What attention through cuDNN needs around it: padding as a bias, lengths, and summing a group's partial gradients.

// What a hidden key's scores are lowered by: 2^100, or the most that f16 holds. It is finite, so that the library never
// computes -inf minus -inf, and a power of two, so that scaling it leaves no rounding error to overflow an exponential.
INLINE T hidden() { return isinf((f32)T(-0x1p100f)) ? T(-65504.0f) : T(-0x1p100f); }

// One block for each item of the batch: its row of the bias, and the position of its first real key.
KERNEL(THREADS) padding_bias(const flag *mask, u64 keys, u64 stride, T *bias, u64 *firsts) {
    u64 item = blockIdx.x, first = keys;
    for (u64 key = threadIdx.x; key < stride; key += THREADS) {
        bool real = key < keys && mask[item * keys + key].bits != 0;
        bias[item * stride + key] = real ? T(0.0f) : hidden();
        if (real && key < first) first = key;
    }
    first = across<THREADS>(first, Min());
    if (threadIdx.x == 0) firsts[item] = first;
}

// One thread for each item of the batch.
KERNEL(THREADS) fill_lengths(u64 batch, u64 queries, u64 keys, u32 *query_lengths, u32 *key_lengths) {
    u64 item = thread_index();
    if (item >= batch) return;
    query_lengths[item] = queries;
    key_lengths[item] = keys;
}

// One thread for each statistic: a query with no real key in sight gets zeros, and no gradient later.
KERNEL(THREADS) clear_unattended(const u64 *firsts, u64 batch, u64 heads, u64 queries, u64 keys, u64 size,
                                 u64 causal, float unattended, T *output, float *stats) {
    u64 row = thread_index(), query = row % queries, head = row / queries % heads, item = row / queries / heads;
    if (item >= batch) return;
    u64 first = firsts[item];
    if (first < keys && (!causal || first <= query)) return;
    stats[row] = unattended;
    float zeros[8] = {};
    for (u64 at = 0; at < size; at += 8) store(output + ((item * queries + query) * heads + head) * size + at, zeros);
}

// One thread for each element of `total`, which is the sum of `count` tensors like it that lie `len` apart.
KERNEL(THREADS) add_parts(const T *parts, u64 count, u64 len, T *total) {
    u64 at = thread_index();
    if (at >= len) return;
    float sum = 0.0f;
    for (u64 part = 0; part < count; part++) sum += (float)parts[part * len + at];
    total[at] = T(sum);
}
