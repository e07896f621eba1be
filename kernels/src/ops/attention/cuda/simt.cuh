// Attention in f32 arithmetic with no tensor cores, for any card, type and head size. A block works on square tiles of
// scores, of which each thread has 4 x 4, and on one slice of COLUMNS of a head. Statistics are in base e.

constexpr int TILE = 64, THREADS = 256, DEPTH = 32;

typedef f32 Square[4][4];
typedef f32 Slice[4][COLUMNS / 16];

#define EACH_ROW UNROLL for (int i = 0; i < 4; i++)
#define EACH_SCORE EACH_ROW UNROLL for (int j = 0; j < 4; j++)
#define EACH_COLUMN UNROLL for (int j = 0; j < COLUMNS / 16; j++)

// The 16 neighbouring threads that share their rows are half a warp.
INLINE int row_of(int i) { return threadIdx.x / 16 * 4 + i; }
INLINE int column_of(int j) { return j / 4 * TILE + threadIdx.x % 16 * 4 + j % 4; }

// The left and right operands of a matmul, by their inner position.
struct Shared {
    alignas(16) f32 left[TILE][TILE + 4], right[DEPTH][COLUMNS + 4];
};

// Up to TILE positions of one head, and zeros past them.
struct Rows {
    const Stored *first;
    i64 stride, step;
    int count, size;

    INLINE Rows(const Problem &p, const Strided<Stored> &of, i64 step, int batch, int head, int position, int length)
        : first(of.row(batch, head, position)), stride(of.position_stride), step(step), count(length - position), size(p.size) {}

    INLINE f32 at(int row, int column) const { return row < count && column < size ? (f32)first[row * stride + column * step] : 0.0f; }
};

// Adds DEPTH terms to each element of `d`, with the left operand's from `first` on.
template <int N> INLINE void multiply_add(f32 (&d)[4][N], const Shared &s, int first) {
    __syncthreads();
    _Pragma("unroll 8") for (int k = 0; k < DEPTH; k++) {
        f32 a[4], b[4];
        load(&s.left[first + k][row_of(0)], a);
        UNROLL for (int part = 0; part < N; part += 4) {
            load(&s.right[k][column_of(part)], b);
            EACH_SCORE d[i][part + j] = fmaf(a[i], b[j], d[i][part + j]);
        }
    }
    __syncthreads();
}

// d = a b^T
INLINE void dots(Square &d, Shared &s, const Rows &a, const Rows &b) {
    EACH_SCORE d[i][j] = 0;
    for (int first = 0; first < a.size; first += DEPTH) {
        const int k = threadIdx.x % DEPTH;
        UNROLL for (int skip = 0; skip < TILE; skip += THREADS / DEPTH) {
            const int row = skip + threadIdx.x / DEPTH;
            s.left[k][row] = a.at(row, first + k), s.right[k][row] = b.at(row, first + k);
        }
        multiply_add(d, s, 0);
    }
}

// d += weights b, or weights^T b, for the slice of `b` from `column` on.
template <bool TRANSPOSED> INLINE void mix(Slice &d, Shared &s, const Square &weights, const Rows &b, int column) {
    EACH_SCORE (TRANSPOSED ? s.left[row_of(i)][column_of(j)] : s.left[column_of(j)][row_of(i)]) = weights[i][j];
    _Pragma("unroll 1") for (int first = 0; first < TILE; first += DEPTH) {
        UNROLL for (int skip = 0; skip < DEPTH; skip += THREADS / COLUMNS) {
            const int k = skip + threadIdx.x / COLUMNS;
            s.right[k][threadIdx.x % COLUMNS] = b.at(first + k, column + threadIdx.x % COLUMNS);
        }
        multiply_add(d, s, first);
    }
}

// A block's slice of one tile of one head. Blocks count through the slices, the tiles and then the heads.
struct Work {
    int batch, head, first, column;

    INLINE Work(const Problem &p, int heads, int length, bool last_first) {
        const u32 slices = divide_up(p.size, COLUMNS), tiles = divide_up(length, TILE), tile = blockIdx.x / slices % tiles;
        batch = blockIdx.x / slices / tiles / heads, head = blockIdx.x / slices / tiles % heads;
        first = (last_first ? tiles - 1 - tile : tile) * TILE, column = blockIdx.x % slices * COLUMNS;
    }

    INLINE void store(const Problem &p, const Slice &from, const Strided<Stored> &to, int length, f32 factor) const {
        EACH_ROW EACH_COLUMN if (first + row_of(i) < length && column + column_of(j) < p.size)
            to.row(batch, head, first + row_of(i))[column + column_of(j)] = (Stored)(from[i][j] * factor);
    }
};

// One tile of scores.
struct Scores {
    const Problem &p;
    int batch, head, query, key;

    INLINE Rows q() const { return {p, p.q, Q_STEP, batch, head, query, p.queries}; }
    INLINE Rows d_out() const { return {p, p.d_out, 1, batch, head, query, p.queries}; }
    INLINE Rows k() const { return {p, p.k, K_STEP, batch, head / p.group, key, p.keys}; }
    INLINE Rows v() const { return {p, p.v, V_STEP, batch, head / p.group, key, p.keys}; }

    // The finished scores, which are -inf where they are hidden, and the soft cap's slopes. No fused multiply-add may
    // round them differently in the two passes.
    INLINE void compute(Shared &s, Square &scores, Square &slopes) const {
        dots(scores, s, q(), k());
        EACH_ROW {
            const int row = query + row_of(i);
            const Span visible = row < p.queries ? p.keys_of(batch, row) : Span{0, 0};
            UNROLL for (int j = 0; j < 4; j++) {
                const i64 column = key + column_of(j);
                f32 score = __fmul_rn(scores[i][j], p.scale), capped = 0;
                if (SOFT_CAP) capped = tanhf(score / p.cap), score = __fmul_rn(capped, p.cap);
                bool counts = visible.begin <= column && column < visible.end;
                if (PADDING && counts) counts = p.padding[(i64)batch * p.keys + column];
                if (MASK && counts) counts = p.mask.row(batch, head, row)[column * MASK_STEP];
                if (BIAS && counts) score = __fadd_rn(score, p.bias.row(batch, head, row)[column * BIAS_STEP]);
                scores[i][j] = counts ? score : -INF, slopes[i][j] = 1 - capped * capped;
            }
        }
    }

    // What dropout multiplies a weight by. The bits are those of dropout.cuh.
    INLINE f32 kept(int i, int j) const {
        if (!DROPOUT) return 1;
        const u32 row = query + row_of(i), column = key + column_of(j);
        u32 words[4];
        philox(words, p.generator[0], p.first_block(batch, head, row, column) + row % 8 * 4 + column % 8 / 2);
        const u32 word = column & 8 ? (row & 8 ? words[3] : words[2]) : (row & 8 ? words[1] : words[0]);
        return (word >> j % 2 * 16 & 0xFFFF) < p.drop_below ? 0.0f : p.keep_scale;
    }
};
