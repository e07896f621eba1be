// One row times a matrix whose K terms for each output lie side by side. LANES threads sum each output.

struct Arguments {
    const T *vector, *matrix;
    // A bias and an addend, of which EXTRAS are there.
    const Out *extras[2];
    Out *out;
    u64 outputs, leading;
};

constexpr int VECTOR = 16 / sizeof(T);
// The loads of a thread in each round.
constexpr int DEPTH = 8;

KERNEL(THREADS) gemv(const __grid_constant__ Arguments a) {
    const Row row(a.outputs);
    const T *weights = a.matrix + row.index * a.leading;
    pdl_wait();

    f32 sums[VECTOR] = {};
    for (int first = 0; first < K; first += DEPTH * LANES * VECTOR) {
        const auto place = [&](int piece) { return first + (piece * LANES + (int)row.lane) * VECTOR; };
        const auto is_inside = [&](int piece) { return K % (DEPTH * LANES * VECTOR) == 0 || place(piece) < K; };
        Pack<T, VECTOR> packs[DEPTH];
        UNROLL for (int piece = 0; piece < DEPTH; piece++)
            if (is_inside(piece)) packs[piece].words[0] = __ldcs((const uint4 *)(weights + place(piece)));
        UNROLL for (int piece = 0; piece < DEPTH; piece++) {
            if (!is_inside(piece)) break;
            f32 terms[VECTOR];
            load(a.vector + place(piece), terms);
            UNROLL for (int i = 0; i < VECTOR; i++) sums[i] = fmaf(terms[i], packs[piece].elements[i], sums[i]);
        }
    }
    f32 sum = sums[0];
    UNROLL for (int i = 1; i < VECTOR; i++) sum += sums[i];
    sum = across<LANES>(sum, Sum());
    if (!row.is_real || row.lane != 0) return;
    UNROLL for (int extra = 0; extra < EXTRAS; extra++) sum += (f32)a.extras[extra][row.index];
    a.out[row.index] = (Out)sum;
}
