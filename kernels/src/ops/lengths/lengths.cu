// One block, so that it is always the first bad length that is reported.
KERNEL(256) check_lengths(const i64 *lengths, i64 *out, u64 batch, i64 steps, Fault fault) {
    u64 first_bad = batch;
    for (u64 sequence = threadIdx.x; sequence < batch; sequence += 256) {
        const i64 length = lengths[sequence], clamped = length < 0 ? 0 : Min()(length, steps);
        out[sequence] = clamped;
        if (clamped != length) first_bad = Min()(first_bad, sequence);
    }
    first_bad = across<256>(first_bad, Min());
    if (threadIdx.x == 0 && first_bad < batch) fault.raise(first_bad, lengths[first_bad], steps);
}
