// Packs 16-bit elements as cuSPARSELt does for the H100: all kept values by rows, and then their places.
//
// A group's two places take four bits. Tiles of 64 rows and 32 columns follow each other by rows, and a thread
// writes one 16-bit word of a tile: for two rows that lie 8 apart, two groups that lie 16 columns apart.

KERNEL(256) pack(const u16 *from, u32 *values, u64 rows, u64 columns) {
    const u64 word = thread_index(), tile = word / 128, across = columns / 32;
    if (word >= rows * columns / 16) return;
    const u64 top = tile / across * 64 + word % 128 / 32 * 16 + word % 32 / 4, left = tile % across * 32 + word % 4 * 4;
    u32 places = 0;
    UNROLL for (int part = 0; part < 4; part++) {
        const u64 row = top + part % 2 * 8, column = left + part / 2 * 16;
        u16 group[4];
        if constexpr (IS_TRANSPOSED) {
            UNROLL for (int i = 0; i < 4; i++) group[i] = from[(column + i) * rows + row];
        } else {
            load(from + row * columns + column, group);
        }
        // With fewer than two nonzeros, the last zeros fill up.
        const bool a = group[0] & 0x7FFF, b = group[1] & 0x7FFF, c = group[2] & 0x7FFF;
        const u32 first = a ? 0 : b ? 1 : 2, second = a && b ? 1 : (a || b) && c ? 2 : 3;
        const u32 low = a ? group[0] : b ? group[1] : group[2];
        const u32 high = second == 1 ? group[1] : second == 2 ? group[2] : group[3];
        values[(row * columns + column) / 4] = low | high << 16;
        places |= (first | second << 2) << 4 * part;
    }
    ((u16 *)values)[rows * columns / 2 + word] = places;
}
