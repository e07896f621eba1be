// Ranking by sorted keys. A key holds a value, with its bits arranged to rise as it falls, above its position.

KERNEL(256) make_keys(const T *values, u64 *keys, u64 rows, u64 width, u64 padded) {
    const u64 row = thread_index() / padded, position = thread_index() % padded;
    if (row >= rows) return;
    u64 key = ~0ull;
    if (position < width) {
        const f32 value = values[row * width + position];
        const u32 bits = value != value ? 0x7FFFFFFF : value == 0.0f ? 0 : __float_as_uint(value);
        key = (u64)(bits >> 31 ? bits : bits ^ 0x7FFFFFFF) << 32 | position;
    }
    keys[thread_index()] = key;
}

KERNEL(256) take_positions(const u64 *keys, i64 *positions, u64 rows, u64 k, u64 padded) {
    const u64 row = thread_index() / k;
    if (row < rows) positions[thread_index()] = (u32)keys[row * padded + thread_index() % k];
}
