// One block checks and counts the labels, so that it is the first bad one that is reported.

KERNEL(1024) targets(const i64 *__restrict__ labels, i64 *__restrict__ targets, f32 *out_count, u64 rows, u64 classes, u32 has_ignored,
                     i64 ignored, Fault fault) {
    u64 count = 0, first_bad = rows;
#pragma unroll 8
    for (u64 row = threadIdx.x; row < rows; row += 1024) {
        const i64 label = labels[row];
        const i64 target = has_ignored && label == ignored ? IGNORED : (u64)label < classes ? label : BAD;
        targets[row] = target;
        count += target != IGNORED;
        if (target == BAD) first_bad = Min()(first_bad, row);
    }
    count = across<1024>(count, Sum());
    first_bad = across<1024>(first_bad, Min());
    if (threadIdx.x != 0) return;
    *out_count = count;
    if (first_bad < rows) fault.raise(first_bad, labels[first_bad], classes);
}
