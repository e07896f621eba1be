// From Q K^T to the softmax's input: the scale, soft-capping, the bias and the masks, in that order.

// Usually the scale is folded into the exponential's multiply-add, and the scores stay as the matmul gave them. Scores
// that are scaled early become exponents of 2 at once, so that subtracting the largest is exact however large it is.
constexpr bool SCALED_EARLY = SOFT_CAP || BIAS || ANY_SCALE;

// What the finished scores must still be multiplied by, to be exponents of 2.
INLINE f32 score_unit(const Problem &p) { return SCALED_EARLY ? 1.0f : p.scale * LOG2_E; }

INLINE f32 fast_tanh(f32 x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// A thread's two rows of the score matrix. Rows are queries and columns are keys, or the reverse if TRANSPOSED.
//
// Positions past the end of a tensor have zeros for data. Such keys are masked, since a score of 0 can dwarf the real
// ones. Such queries are not: their results are never stored, and their log-sum of UNATTENDED stops their gradients.
template <bool TRANSPOSED> struct ScoreRows {
    // Whether a row's visible columns can start late, and whether they can stop early.
    static constexpr bool TESTS_BEGIN = TRANSPOSED || WINDOW || DOCUMENTS || PADDING;
    static constexpr bool TESTS_END = !TRANSPOSED || WINDOW || DOCUMENTS;

    i32 batch, head[2], position[2];
    Span visible[2];
    bool has_holes;

    INLINE void set_row(const Problem &p, int half, int row_batch, int row_head, int row) {
        batch = row_batch, head[half] = row_head;
        if constexpr (TRANSPOSED) {
            position[half] = min(row, p.keys - 1);
            visible[half] = p.queries_of(batch, position[half]);
            if (row >= p.keys || (PADDING && !p.padding[(i64)batch * p.keys + position[half]])) visible[half].begin = 1 << 30;
        } else {
            position[half] = max(0, min(row, p.queries - 1));
            visible[half] = p.keys_of(batch, position[half]);
            has_holes = PADDING && p.real_keys[batch].has_holes;
        }
    }

    // The warp holds 16 consecutive rows of one head.
    INLINE void set_rows(const Problem &p, int row_batch, int row_head, int first) {
        UNROLL for (int half = 0; half < 2; half++) set_row(p, half, row_batch, row_head, first + thread_row(half));
    }

    INLINE void set_head(int row_head) { head[0] = head[1] = row_head; }

    // Finishes the scores of the columns from `column` on. A masked score becomes -inf. With SOFT_CAP, a `gradient` is
    // multiplied by the cap's slope.
    template <int N>
    INLINE void finish(const Problem &p, Accumulator<N> &scores, int column, Accumulator<N> *gradient = nullptr) const {
        if constexpr (SOFT_CAP) {
            const f32 inner = __fdividef(p.scale, p.cap);
            UNROLL for (int i = 0; i < scores.COUNT; i++) {
                const f32 capped = fast_tanh(scores.at[i] * inner);
                scores.at[i] = __fmul_rn(capped, p.cap * LOG2_E);
                if (gradient) gradient->at[i] *= 1 - capped * capped;
            }
        } else if constexpr (SCALED_EARLY) {
            UNROLL for (int i = 0; i < scores.COUNT; i++) scores.at[i] = __fmul_rn(scores.at[i], p.scale * LOG2_E);
        }
        if constexpr (BIAS)
            visit<N, BIAS_STEP>(p, p.bias, column, [&](int i, Bias bias) { scores.at[i] = fmaf(widen(bias), LOG2_E, scores.at[i]); });
        if constexpr (MASK)
            visit<N, MASK_STEP>(p, p.mask, column, [&](int i, u8 counts) { scores.at[i] = counts ? scores.at[i] : -INF; });
        if (PADDING && !TRANSPOSED && has_holes) mask_holes(p, scores, column);
        mask_spans(scores, column);
    }

    // Hands `use` each of the thread's elements of a [batch, head, query, key] tensor, or zero past the end.
    template <int N, i64 KEY_STEP, class T, class Use>
    INLINE void visit(const Problem &p, const Strided<const T> &tensor, int column, Use use) const {
        const int first = column + thread_column(), left = (TRANSPOSED ? p.queries : p.keys) - first;
        const i64 step = TRANSPOSED ? tensor.position_stride : KEY_STEP;
        const T *rows[2];
        UNROLL for (int half = 0; half < 2; half++)
            rows[half] = TRANSPOSED ? tensor.row(batch, head[half], first) + position[half] * KEY_STEP
                                    : tensor.row(batch, head[half], position[half]) + first * KEY_STEP;
        // Each load touches eight rows' cache lines, so where it can it takes two columns.
        const bool aligned = ((u64)rows[0] | (u64)rows[1]) % (2 * sizeof(T)) == 0;
        if (!TRANSPOSED && KEY_STEP == 1 && __all_sync(WHOLE_WARP, aligned && column + N <= p.keys)) {
            struct alignas(2 * sizeof(T)) Pair { T low, high; };
            UNROLL for (int i = 0; i < N / 2; i += 2) {
                const Pair pair = *(const Pair *)(rows[half_of(i)] + column_of(i));
                use(i, pair.low), use(i + 1, pair.high);
            }
            return;
        }
        UNROLL for (int i = 0; i < N / 2; i++) use(i, column_of(i) < left ? __ldg(rows[half_of(i)] + column_of(i) * step) : T(0));
    }

    template <int N> INLINE void mask_holes(const Problem &p, Accumulator<N> &scores, int column) const {
        u32 real[(N + 31) / 32];
        UNROLL for (int word = 0; word * 32 < N; word++) {
            const int key = min(column + word * 32 + lane(), p.keys - 1);
            real[word] = __ballot_sync(WHOLE_WARP, __ldg(p.padding + (i64)batch * p.keys + key)) >> thread_column();
        }
        UNROLL for (int i = 0; i < scores.COUNT; i++)
            if (!(real[column_of(i) / 32] & 1u << column_of(i) % 32)) scores.at[i] = -INF;
    }

    // Most tiles lie wholly inside the spans, and pay only for the vote.
    template <int N> INLINE void mask_spans(Accumulator<N> &scores, int column) const {
        const bool cut = (TESTS_BEGIN && max(visible[0].begin, visible[1].begin) > column) ||
                         (TESTS_END && min(visible[0].end, visible[1].end) < column + N);
        if (!__any_sync(WHOLE_WARP, cut)) return;
        const int first = column + thread_column();
        UNROLL for (int i = 0; i < scores.COUNT; i++) {
            const Span span = visible[half_of(i)];
            if ((TESTS_BEGIN && column_of(i) < span.begin - first) || (TESTS_END && column_of(i) >= span.end - first))
                scores.at[i] = -INF;
        }
    }
};

// Stores a warp's 16 positions from `first` on, out of `length`, and their columns from `column` on, out of `size`.
template <int COLUMNS>
INLINE void store_slab(const Accumulator<COLUMNS> &from, const Strided<u16> &to, int batch, int head, int first, int length,
                       int column, int size) {
    u16 *rows[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const int position = first + thread_row(half);
        rows[half] = position < length ? to.row(batch, head, position) + column : nullptr;
    }
    store_rows(from, rows, size - column);
}
