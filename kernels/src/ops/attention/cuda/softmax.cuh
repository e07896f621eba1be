// The online softmax of the forward pass, and its gradient. Statistics are in base 2.

INLINE f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The running state of a thread's two rows.
struct OnlineSoftmax {
    // The largest exponent so far. It starts finite, so that a row with only masked scores never computes inf - inf.
    f32 peak[2] = {-UNATTENDED, -UNATTENDED};
    // This thread's share of the sum of exp2(exponent - peak). The quad's shares meet only at the end.
    f32 sum[2] = {0, 0};

    // Turns finished scores into unnormalised weights, and gives the factors that bring earlier results to the new peaks.
    template <int N> INLINE void absorb(const Problem &p, Accumulator<N> &scores, f32 (&rescale)[2]) {
        const f32 unit = score_unit(p);
        // Two chains to a row, since each step of one waits for the last.
        f32 chains[4];
        UNROLL for (int i = 0; i < scores.COUNT; i++) chains[i % 4] = i < 4 ? scores.at[i] : fmaxf(chains[i % 4], scores.at[i]);
        UNROLL for (int half = 0; half < 2; half++) {
            f32 top = fmaxf(chains[2 * half], chains[2 * half + 1]);
            UNROLL for (int gap = 1; gap < 4; gap *= 2) top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, gap));
            top = fmaxf(top * unit, peak[half]);
            rescale[half] = fast_exp2(peak[half] - top);
            peak[half] = top;
            sum[half] *= rescale[half];
        }
        UNROLL for (int i = 0; i < scores.COUNT; i++) {
            scores.at[i] = fast_exp2(fmaf(scores.at[i], unit, -peak[half_of(i)]));
            sum[half_of(i)] += scores.at[i];
        }
    }

    // Gives the factors that normalise the rows' results, and their statistics.
    INLINE void finish(const Problem &p, f32 (&normalise)[2], float2 (&stats)[2]) const {
        UNROLL for (int half = 0; half < 2; half++) {
            f32 total = sum[half];
            UNROLL for (int gap = 1; gap < 4; gap *= 2) total += __shfl_xor_sync(WHOLE_WARP, total, gap);
            // A sum that underflows beside a real peak gives NaN, and not the zeros of a hidden row.
            const bool is_hidden = total == 0 && peak[half] == -UNATTENDED;
            normalise[half] = is_hidden ? 0.0f : __fdividef(DROPOUT ? p.keep_scale : 1.0f, total);
            stats[half] = is_hidden ? float2{UNATTENDED, 0} : float2{peak[half], __log2f(total)};
        }
    }
};

// The RowTerms of transposed scores, whose columns are queries. They are read from shared memory as they are needed.
struct TermsByColumn {
    // Those of the thread's first two columns.
    const RowTerms *terms;

    static INLINE f32 pick(float2 both, int i) { return i % 2 ? both.y : both.x; }
    INLINE f32 log_sum(int i) const { return pick(terms[i / 4 * 4].log_sum, i); }
    INLINE f32 delta(int i) const { return pick(terms[i / 4 * 4].delta, i); }
};

// The RowTerms of a thread's two queries, in a warp that holds 16 from `first` on.
struct TermsByRow {
    f32 log_sums[2] = {UNATTENDED, UNATTENDED}, deltas[2] = {0, 0};

    INLINE void load(const Problem &p, int batch, int head, int first) {
        UNROLL for (int half = 0; half < 2; half++) {
            const int query = first + thread_row(half);
            if (query >= p.queries) continue;
            const RowTerms pair = *p.terms_at(batch, head, query);
            log_sums[half] = query % 2 ? pair.log_sum.y : pair.log_sum.x;
            deltas[half] = query % 2 ? pair.delta.y : pair.delta.x;
        }
    }
    INLINE f32 log_sum(int i) const { return log_sums[half_of(i)]; }
    INLINE f32 delta(int i) const { return deltas[half_of(i)]; }
};

// Turns Q K^T into the weights P. With SOFT_CAP, `sloped` is multiplied by the cap's slope, if it is given.
template <bool TRANSPOSED, int N, class Terms>
INLINE void recompute_weights(const Problem &p, const ScoreRows<TRANSPOSED> &rows, int column, const Terms &terms,
                              Accumulator<N> &scores, Accumulator<N> *sloped = nullptr) {
    rows.finish(p, scores, column, sloped);
    const f32 unit = score_unit(p);
    UNROLL for (int i = 0; i < scores.COUNT; i++) scores.at[i] = fast_exp2(fmaf(scores.at[i], unit, -terms.log_sum(i)));
}

// Turns Q K^T in `scores` into the weights that dropout keeps, and dO V^T in `gradient` into dS = P (dP - D), the
// gradient of the scaled scores. `gradient` is not touched before `await_gradient` is called, so its matmul can overlap
// the exponentials.
template <bool TRANSPOSED, int N, class Terms, class Await>
INLINE void softmax_gradient(const Problem &p, const ScoreRows<TRANSPOSED> &rows, int column, const Terms &terms,
                             const Dropout<N> &dropout, Accumulator<N> &scores, Accumulator<N> &gradient, Await await_gradient,
                             bool through_cap = SOFT_CAP) {
    // There are no registers in which to hold the cap's slopes, so they go straight into the gradient.
    if (!through_cap) recompute_weights(p, rows, column, terms, scores);
    await_gradient();
    UNROLL for (int i = 0; i < gradient.COUNT; i++)
        gradient.at[i] = gradient.at[i] * (!DROPOUT ? 1.0f : dropout.keeps(i) ? p.keep_scale : 0.0f) - terms.delta(i);
    if (through_cap) recompute_weights(p, rows, column, terms, scores, &gradient);
    gradient.multiply(scores);
    dropout.apply(scores);
}
