// Which attention weights dropout keeps. The backward pass draws the same bits again, so none are stored.
//
// Each 16 x 16 square of a head's [query, key] matrix takes 32 consecutive Philox blocks, squares and heads in row-major
// order. The weight at (r, c) of a square uses block 4 (r % 8) + c % 8 / 2, its word r / 8 + 2 (c / 8), and that word's
// low 16 bits if c is even or its high ones if c is odd. So one block is just what one thread holds of the square.

// Transposes an 8 x 8 matrix of 16-bit values that is spread over the warp.
INLINE u32 transpose_8x8(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Sixteen random bits for each value of an Accumulator<COLUMNS>.
template <int COLUMNS> struct Dropout {
    u32 pairs[COLUMNS / 4], limit;

    // The accumulator starts at (row, column): a query and a key, or if TRANSPOSED a key and a query.
    template <bool TRANSPOSED> INLINE void draw(const Problem &p, int batch, int head, int row, int column) {
        if (!DROPOUT) return;
        const u32 query = TRANSPOSED ? column : row, key = TRANSPOSED ? row : column;
        const u32 across = divide_up(p.keys, 16);
        limit = p.drop_below << 16;
        const u64 seed = p.generator[0];
        u64 block = p.first_block(batch, head, query, key) + lane();
        UNROLL for (int first = 0; first < COLUMNS / 4; first += 4, block += TRANSPOSED ? across * 32 : 32) {
            u32 words[4];
            philox(words, seed, block);
            UNROLL for (int i = 0; i < 4; i++) pairs[first + i] = TRANSPOSED ? transpose_8x8(words[i % 2 * 2 + i / 2]) : words[i];
        }
    }

    INLINE bool keeps(int i) const { return !DROPOUT || pairs[i / 2] << (i % 2 ? 0 : 16) >= limit; }

    // Zeroes what is dropped. The caller scales its result by `keep_scale`, once.
    INLINE void apply(Accumulator<COLUMNS> &weights) const {
        UNROLL for (int i = 0; i < weights.COUNT; i++) weights.at[i] = keeps(i) ? weights.at[i] : 0.0f;
    }
};
