// The gradient of a convolution's weight. Each column is a tile of F filters, OWN_TAPS taps and C
// channels, and each row a place of the window.

#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

constexpr Index WEIGHTS = FILTERS * TAPS * GROUP_CHANNELS;

// Writes [parts, WEIGHTS] partial sums.
KERNEL(THREADS) conv_weight_parts(const T *__restrict__ input, const T *__restrict__ gradient, f32 *parts, i64 places) {
    const Column column;
    const Index tile = column.index / (GROUP_CHANNELS / C), channel = column.index % (GROUP_CHANNELS / C) * C;
    const Index first_tap = tile % (TAPS / OWN_TAPS) * OWN_TAPS, filter = tile / (TAPS / OWN_TAPS) * F;
    const Index first_channel = filter / GROUP_FILTERS * GROUP_CHANNELS + channel;

    f32 sums[F * OWN_TAPS * C] = {};
#pragma unroll 2
    for (Index row = column.first_row; row < (Index)places; row += column.row_step) {
        const Place place(row);
        f32 gradients[F], values[C];
        load(gradient + row * FILTERS + filter, gradients);
        EACH(t, OWN_TAPS) {
            load_pixel(input, place.pixel(first_tap + t), CHANNELS, first_channel, values);
            EACH(f, F) EACH(c, C) sums[(f * OWN_TAPS + t) * C + c] += gradients[f] * values[c];
        }
    }
    sum_lanes(sums);
    if (!column.writes) return;
    EACH(f, F) EACH(t, OWN_TAPS) EACH(c, C) {
        const u64 weight = ((filter + f) * TAPS + first_tap + t) * GROUP_CHANNELS + channel + c;
        parts[(u64)blockIdx.y * WEIGHTS + weight] = sums[(f * OWN_TAPS + t) * C + c];
    }
}
