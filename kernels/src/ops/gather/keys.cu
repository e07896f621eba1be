// A key holds an index above its position. Bad indices and the padding get `rows`, and so sort last.

KERNEL(256) make_keys(const i64 *indices, u64 *keys, u64 count, u64 rows, u32 shift, Fault fault) {
    u64 position = thread_index();
    if (position >> shift) return;
    u64 index = position < count ? indices[position] : rows;
    if (position < count && index >= rows) fault.raise(position, index, rows);
    keys[position] = Min()(index, rows) << shift | position;
}
