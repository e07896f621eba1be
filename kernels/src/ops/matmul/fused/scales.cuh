// The scales of fp8 operands. Sums are kept in units of the present pair's codes, and change units when that pair ends.
// Scales that are powers of two round nothing in that.
//
// FP8_PAIRS   how many of the PAIRS are in fp8; they come first

#if FP8_PAIRS
// Of A, and then of each product's B, which is null if there is none.
typedef const f32 *ScaleAddresses[SEGMENTS][FP8_PAIRS][1 + PRODUCTS];

struct Scales {
    // What takes sums from a pair's units to the next pair's, and to those of the result.
    f32 to_next[SEGMENTS][FP8_PAIRS][PRODUCTS], to_result[SEGMENTS][FP8_PAIRS][PRODUCTS];

    INLINE void find(const ScaleAddresses &addresses, int segment, int product) {
        f32 units[FP8_PAIRS], all = 0;
        UNROLL for (int i = 0; i < FP8_PAIRS; i++) {
            const f32 *a = addresses[segment][i][0], *b = addresses[segment][i][1 + product];
            all += units[i] = b ? *a * *b : 0.0f;
        }
        // In the units of a pair that is all zeros, the others' sums would overflow. A unit that is raised to this least
        // one adds less than 2^-38 of the largest unit, or 2^-84. NaN passes.
        const f32 least = FP8_PAIRS == 1 ? 0.0f : Max()(all * 0x1p-80f, 0x1p-126f);
        UNROLL for (int i = 0; i < FP8_PAIRS; i++) to_result[segment][i][product] = units[i] = Max()(units[i], least);
        UNROLL for (int i = 1; i < FP8_PAIRS; i++) to_next[segment][i - 1][product] = units[i - 1] / units[i];
    }
};
#endif
