// A block takes one sample through its steps and back. The forward sums wait in the posteriors' place.

struct Arguments {
    const f32 *emissions;
    const i64 *classes;
    const u64 *step_counts, *label_counts;
    f32 *losses, *posteriors;
    // Two rows for each sample, which take turns.
    f32 *sums;
    u64 steps, width;
};

// Of the paths that stay in a state, come from its neighbour, or skip a blank between two different labels.
INLINE f32 reaching(const f32 *sums, const i64 *classes, u32 states, u32 state, int direction) {
    const u32 near = state + direction, far = near + direction;
    const f32 a = sums[state], b = near < states ? sums[near] : -INF;
    const f32 c = far < states && classes[far] != classes[state] ? sums[far] : -INF;
    const f32 largest = fmaxf(fmaxf(a, b), fmaxf(c, -3.4028235e38f));
    return logf(expf(a - largest) + expf(b - largest) + expf(c - largest)) + largest;
}

KERNEL(1024) ctc(const __grid_constant__ Arguments a) {
    pdl_wait();
    const u64 sample = blockIdx.x, width = a.width, steps = Min()(a.step_counts[sample], a.steps);
    const u32 states = 2 * Min()(a.label_counts[sample], width / 2) + 1;
    const f32 *emissions = a.emissions + sample * a.steps * width;
    const i64 *classes = a.classes + sample * width;
    f32 *posteriors = a.posteriors + sample * a.steps * width, *sums = a.sums + 2 * sample * width, *next = sums + width;
    // Fills the next row, and makes it the present one. A thread has the same states each time.
    const auto advance = [&](auto sum_of) {
        for (u32 state = threadIdx.x; state < states; state += blockDim.x) next[state] = sum_of(state);
        f32 *old = sums;
        sums = next, next = old;
        __syncthreads();
    };

    for (u64 at = threadIdx.x; at < a.steps * width; at += blockDim.x) posteriors[at] = 0;
    advance([&](u32 state) { return state == 0 ? 0.0f : -INF; });
    for (u64 row = 0; row < steps * width; row += width)
        advance([&](u32 state) { return posteriors[row + state] = reaching(sums, classes, states, state, -1) + emissions[row + state]; });
    const f32 total = reaching(sums, classes, states, states - 1, -1);
    if (threadIdx.x == 0) a.losses[sample] = -total;
    advance([&](u32 state) { return state == states - 1 ? 0.0f : -INF; });
    for (u64 end = steps * width; end > 0; end -= width)
        advance([&](u32 state) {
            const u64 at = end - width + state;
            const f32 after = reaching(sums, classes, states, state, 1);
            posteriors[at] = total == -INF ? 0.0f : expf(posteriors[at] + after - total);
            return after + emissions[at];
        });
}
