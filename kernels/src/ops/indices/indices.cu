// One block checks and counts the indices, so that it is the first bad one that is reported.

KERNEL(1024) check_indices(const i64 *__restrict__ indices, i64 *__restrict__ results, f32 *out_count, u64 len, u64 bound, u32 inclusive,
                           u32 has_ignored, i64 ignored, Fault fault) {
    u64 count = 0, first_bad = len;
#pragma unroll 8
    for (u64 at = threadIdx.x; at < len; at += 1024) {
        const i64 index = indices[at];
        const i64 result = has_ignored && index == ignored ? IGNORED : (u64)index < bound + inclusive ? index : BAD;
        results[at] = result;
        count += result != IGNORED;
        if (result == BAD) first_bad = Min()(first_bad, at);
    }
    count = across<1024>(count, Sum());
    first_bad = across<1024>(first_bad, Min());
    if (threadIdx.x != 0) return;
    *out_count = count;
    if (first_bad < len) fault.raise(first_bad, indices[first_bad], bound);
}
