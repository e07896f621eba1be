// An expression and its reduction. Some lanes of a block share each output, and join their results in
// a fixed order. Each value of blockIdx.y takes one part of the reduced axes, and has its own outputs.

KERNEL(THREADS) elementwise(const __grid_constant__ Params p) {
    constexpr int OUTPUT = OPERANDS - 1, TOTALS = KEPT_IS_INNER ? V : 1;
    const Index reduced = p.tail(0), part_len = p.tail(1);
    const u32 lane = KEPT_IS_INNER ? threadIdx.y : threadIdx.x, lanes = KEPT_IS_INNER ? blockDim.y : blockDim.x;
    const Index row = KEPT_IS_INNER ? (Index)blockIdx.x * blockDim.x + threadIdx.x : (Index)blockIdx.x * blockDim.y + threadIdx.y;
    const bool is_real = row < p.kept();
    const Combine combine;
    // A mean's terms are divided by the power of two at or above its divisor. That is exact, and their sum cannot overflow.
    const f32 shrink = __uint_as_float(0x7F000000u - (((u32)p.tail(3) + 0x7FFFFFu) & 0x7F800000u));

    pdl_wait();
    Offsets first;
    Value totals[V];
    EACH totals[i] = START;
    if (is_real) {
        first.advance<0, KEPT>(p, row);
        const Index end = Min()(reduced, (Index)((blockIdx.y + 1) * part_len));
#pragma unroll 4
        for (Index position = blockIdx.y * part_len + lane; position < end; position += lanes) {
            Offsets at = first;
            at.advance<KEPT, RANK>(p, position);
            Value values[V];
            evaluate(p, at, values);
            if constexpr (IS_MEAN) EACH values[i] *= shrink;
            EACH totals[i] = combine(totals[i], values[i]);
        }
    }
    UNROLL for (int i = TOTALS; i < V; i++) totals[0] = combine(totals[0], totals[i]);

    __shared__ Value shared[TOTALS][THREADS];
    const u32 thread = threadIdx.y * blockDim.x + threadIdx.x, next_lane = KEPT_IS_INNER ? blockDim.x : 1;
    for (u32 half = lanes / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half) UNROLL for (int i = 0; i < TOTALS; i++) shared[i][thread] = totals[i];
        __syncthreads();
        if (lane < half) UNROLL for (int i = 0; i < TOTALS; i++) totals[i] = combine(totals[i], shared[i][thread + half * next_lane]);
    }

    if (lane != 0 || !is_real) return;
    Output *to = (Output *)p.base(OUTPUT) + blockIdx.y * p.tail(2) + first.of[OUTPUT];
    UNROLL for (int i = 0; i < TOTALS; i++) {
        if constexpr (IS_MEAN) totals[i] /= __uint_as_float(p.tail(3)) * shrink;
        to[i * p.step(OUTPUT)] = (Output)totals[i];
    }
}
