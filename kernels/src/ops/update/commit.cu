// Copies many tensors, or none of them. An extent of kind 0 counts words, and any other bytes.

struct Entry {
    Extent extent;
    const void *from;
    void *to;
};

template <class T> INLINE void copy_piece(const Entry &entry) {
    for_piece(entry.extent, [&](u64 at, auto width) {
        T values[width.VALUE];
        load((const T *)entry.from + at, values);
        store((T *)entry.to + at, values);
    });
}

KERNEL(THREADS) copy_if(const __grid_constant__ Table<Entry> table, Fault record, u64 faulted) {
    const Entry &entry = table.own();
    pdl_wait();
    if (record.is_raised() != (faulted != 0)) return;
    if (entry.extent.kind == 0) copy_piece<u32>(entry);
    else copy_piece<u8>(entry);
}
