// Chooses what each 4 x 4 tile keeps, a thread to a tile. Sums and ties are as in prune.rs.

INLINE u32 choose(const f32 (&sizes)[4][4]) {
    u32 kept = 0;
    if constexpr (IS_TILE && GROUP == 4) {
        f32 sums[4][6], heaviest = -1.0f;
        UNROLL for (int row = 0; row < 4; row++) {
            int choice = 0;
            UNROLL for (int first = 0; first < 3; first++)
                UNROLL for (int second = first + 1; second < 4; second++)
                    sums[row][choice++] = sizes[row][first] + sizes[row][second];
        }
#define TRY(a, b, c, d, bits) { \
        const f32 weight = (sums[0][a] + sums[1][b]) + (sums[2][c] + sums[3][d]); \
        if (weight > heaviest) heaviest = weight, kept = bits; }
        EACH_TILE
    } else if constexpr (IS_TILE) {
        UNROLL for (int row = 0; row < 4; row += 2)
            UNROLL for (int column = 0; column < 4; column += 2) {
                const f32 *upper = sizes[row] + column, *lower = sizes[row + 1] + column;
                kept |= (upper[0] + lower[1] >= upper[1] + lower[0] ? 0x21 : 0x12) << (4 * row + column);
            }
    } else {
        UNROLL for (int at = 0; at < 16; at++) {
            const f32 *row = sizes[at / 4];
            const int own = at % 4, first = own / GROUP * GROUP;
            int beaten = 0;
            UNROLL for (int other = first; other < first + GROUP; other++)
                beaten += row[other] > row[own] || (row[other] == row[own] && other < own);
            kept |= (u32)(beaten < GROUP / 2) << at;
        }
    }
    return kept;
}

// With an `older` mask, it copies that.
INLINE void mask_tile(const T *from, const u8 *older, u8 *to, u64 tiles, u64 rows, u64 columns) {
    const u64 tile = thread_index(), across = (columns + 3) / 4, bands = (rows + 3) / 4;
    if (tile >= tiles) return;
    const u64 band = tile / across, top = band % bands * 4, left = tile % across * 4;
    const u64 start = (band / bands * rows + top) * columns + left;
    u32 kept = 0;
    if (!older) {
        f32 sizes[4][4] = {};
        UNROLL for (int row = 0; row < 4; row++) {
            if (top + row >= rows) continue;
            const T *line = from + start + row * columns;
            if constexpr (IS_WHOLE) load(line, sizes[row]);
            UNROLL for (int i = 0; i < 4; i++) {
                if (!IS_WHOLE && left + i < columns) sizes[row][i] = line[i];
                sizes[row][i] = sizes[row][i] != sizes[row][i] ? INF : fabsf(sizes[row][i]);
            }
        }
        kept = choose(sizes);
    }
    UNROLL for (int row = 0; row < 4; row++) {
        if (top + row >= rows) continue;
        const u64 at = start + row * columns;
        const u32 bits = kept >> 4 * row & 15;
        if constexpr (IS_WHOLE) {
            // The product spreads four bits over four bytes.
            *(u32 *)(to + at) = older ? *(const u32 *)(older + at) : bits * 0x00204081 & 0x01010101;
        } else {
            for (int i = 0; i < 4 && left + i < columns; i++) to[at + i] = older ? older[at + i] : bits >> i & 1;
        }
    }
}

KERNEL(256) mask(const T *from, u8 *to, u64 tiles, u64 rows, u64 columns) {
    mask_tile(from, nullptr, to, tiles, rows, columns);
}

KERNEL(256) renew_mask(const T *from, const u8 *older, const u8 *due, u8 *to, u64 tiles, u64 rows, u64 columns) {
    mask_tile(from, *due ? nullptr : older, to, tiles, rows, columns);
}
