// One thread: what this rank tells the others of its error record.

KERNEL(32) own_fault(const void *, f32 *flags, u64 rank, u64 ranks, Fault fault) {
    for (u64 index = 0; index < ranks; index++) flags[index] = index == rank && fault.is_raised();
}
