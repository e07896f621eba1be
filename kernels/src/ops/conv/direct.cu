// A convolution's output and its input's gradient. Each thread sums a tile of PIXELS pixels in registers,
// reading C channels and F filters at a time.

#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

// Only thin filters unroll over their taps: the others have a long loop inside each.
constexpr int OUTPUT_UNROLLED = GROUP_CHANNELS <= 2 ? TAPS_UNROLLED : 1;

INLINE void load_weights(const T *weight, Index filter, Index tap, Index channel, f32 (&to)[F][C]) {
    EACH(f, F) load(weight + ((filter + f) * TAPS + tap) * GROUP_CHANNELS + channel, to[f]);
}

KERNEL(THREADS) conv_output(const T *__restrict__ input, const T *__restrict__ weight, T *output, i64 places) {
    const Index thread = thread_index(), first = thread / (FILTERS / F) * PIXELS, filter = thread % (FILTERS / F) * F;
    if (first >= places) return;
    const Index first_channel = filter / GROUP_FILTERS * GROUP_CHANNELS;
    Place own[PIXELS];
    EACH(p, PIXELS) own[p] = Place(Min()(first + p, (Index)places - 1));

    f32 sums[PIXELS][F] = {};
#pragma unroll OUTPUT_UNROLLED
    for (Index tap = 0; tap < TAPS; tap++) {
        for (Index channel = 0; channel < GROUP_CHANNELS; channel += C) {
            f32 weights[F][C], values[C];
            load_weights(weight, filter, tap, channel, weights);
            EACH(p, PIXELS) {
                load_pixel(input, own[p].pixel(tap), CHANNELS, first_channel + channel, values);
                EACH(f, F) EACH(c, C) sums[p][f] += values[c] * weights[f][c];
            }
        }
    }
    EACH(p, PIXELS) if (first + p < places) store(output + (first + p) * FILTERS + filter, sums[p]);
}

KERNEL(THREADS) conv_input_gradient(const T *__restrict__ weight, const T *__restrict__ gradient, T *result, i64 pixels) {
    const Index thread = thread_index(), first = thread / (CHANNELS / C) * PIXELS, channel = thread % (CHANNELS / C) * C;
    if (first >= pixels) return;
    const Index first_filter = channel / GROUP_CHANNELS * GROUP_FILTERS;
    Pixel own[PIXELS];
    EACH(p, PIXELS) own[p] = Pixel(Min()(first + p, (Index)pixels - 1));

    f32 sums[PIXELS][C] = {};
#pragma unroll 1
    for (Index tap = 0; tap < TAPS; tap++) {
        for (Index filter = first_filter; filter < first_filter + GROUP_FILTERS; filter += F) {
            f32 weights[F][C], values[F];
            load_weights(weight, filter, tap, channel % GROUP_CHANNELS, weights);
            EACH(p, PIXELS) {
                load_pixel(gradient, own[p].place(tap), FILTERS, filter, values);
                EACH(f, F) EACH(c, C) sums[p][c] += values[f] * weights[f][c];
            }
        }
    }
    EACH(p, PIXELS) if (first + p < pixels) store(result + (first + p) * CHANNELS + channel, sums[p]);
}
