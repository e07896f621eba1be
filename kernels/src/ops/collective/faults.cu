// One thread each: what this rank tells the others of its error record, and what it does with their answer.

KERNEL(32) own_fault(const void *, f32 *flags, u64 rank, u64 ranks, Fault fault) {
    for (u64 index = 0; index < ranks; index++) flags[index] = index == rank && fault.is_raised();
}

KERNEL(32) shared_fault(const f32 *flags, const f32 *loss, f32 *out, u64 ranks, Fault fault) {
    *out = *loss;
    for (u64 index = 0; index < ranks; index++)
        if (flags[index] != 0.0f) return fault.raise(index);
}
