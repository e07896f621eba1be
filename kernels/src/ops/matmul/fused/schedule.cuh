// Which tiles a block of the GEMM takes, and which of their steps.
//
// SEGMENTS      several results share the launch: side by side, or one below the other if STACKED
// PAIRS         the products of several pairs of operands are summed, one pair's steps after the other's
// SPLIT_K       some tiles are divided along K
// ZEROS         from a position that is known only on the device, A's rows (1) or the positions along K (2) are zeros

constexpr int TILE_ROWS = 128, STEP = 64, RESULT_COLUMNS = TILE_COLUMNS / PRODUCTS;

// The steps of a tile that one block multiplies.
struct Unit {
    u32 tile, part, first_step, end_step;
    bool is_split;
};

// A tile's first element in its segment.
struct Corner {
    u32 segment, row, column;
};

// Blocks take the first `whole_tiles` in turn. The other `split_tiles` would leave blocks idle in the last wave, so each is
// divided into `parts` units. Its owner does the first `owner_steps`, and the spare blocks take turns at the other parts.
// Those are shorter, so that they are usually in memory by the time that the owner ends.
struct Schedule {
    // How many positions are not known to be zeros, of which `passed` belong to earlier launches.
    const f32 *live;
    u32 passed;
    u32 tiles_down, tiles_across, band;
    u32 whole_tiles, split_tiles, parts, units;
    // Steps from `long_steps` on have only SHORT_STEP positions.
    u32 steps, owner_steps, long_steps;
    // In steps, and in tiles.
    u32 pair_starts[PAIRS], segment_starts[SEGMENTS];

    INLINE u32 live_positions() const { return ZEROS ? __shfl_sync(WHOLE_WARP, max((u32)*live, passed) - passed, 0) : 0; }

    INLINE u32 after(u32 index) const {
        if (!SPLIT_K || index < whole_tiles || gridDim.x <= split_tiles) return index + gridDim.x;
        return index < whole_tiles + split_tiles ? units : index + gridDim.x - split_tiles;
    }

    // Units that run together have the same part, so they share their operands in the L2 cache.
    INLINE Unit whole_unit(u32 index) const {
        if (!SPLIT_K || index < whole_tiles) return {index, 0, 0, steps, false};
        const u32 part = (index - whole_tiles) / split_tiles;
        const auto end_of = [&](u32 part) { return owner_steps + part * (steps - owner_steps) / (parts - 1); };
        return {index - part * split_tiles, part, part ? end_of(part - 1) : 0, end_of(part), true};
    }

    // Of the steps that only add zeros, a unit keeps at most its first, which clears the accumulators.
    INLINE Unit unit(u32 index, u32 live) const {
        Unit own = whole_unit(index);
        if (ZEROS == 1 && corner(own.tile).row >= live) own.end_step = own.first_step + 1;
        if (ZEROS == 2) own.end_step = max(own.first_step + 1, min(own.end_step, divide_up(live, STEP)));
        return own;
    }

    // Tiles go down one band of columns and up the next, so that a wave covers a near square.
    INLINE Corner corner(u32 tile) const {
        const u32 number = tile / (band * tiles_down), within = tile - number * band * tiles_down;
        const u32 width = min(band, tiles_across - number * band), along = within / width;
        u32 down = number % 2 ? tiles_down - 1 - along : along, across = number * band + within - along * width;
        u32 &joined = STACKED ? down : across, segment = 0;
        UNROLL for (int i = 1; i < SEGMENTS; i++) segment += joined >= segment_starts[i];
        if (SEGMENTS > 1) joined -= segment_starts[segment];
        return {segment, down * TILE_ROWS, across * RESULT_COLUMNS};
    }
};
