// Pooling and its gradient. Each thread writes V channels of one pixel, so no sum is shared.

#define EACH UNROLL for (int i = 0; i < V; i++)

KERNEL(THREADS) pool(const T *__restrict__ input, T *output, u16 *taps, u64 threads) {
    if (thread_index() >= threads) return;
    const Index thread = thread_index(), channel = thread % (CHANNELS / V) * V;
    const Place place(thread / (CHANNELS / V));
    // Dividing a mean's terms by a power of two is exact, and their sum then cannot overflow.
    constexpr f32 SHRINK = 1.0f / TAPS_CEILING;
    f32 results[V] = {}, values[V];
    u32 best[V] = {};
    bool is_first = true;
    EACH_TAP(tap) {
        const Index pixel = place.pixel(tap);
        load_pixel(input, pixel, CHANNELS, channel, values);
        if constexpr (IS_MAX) {
            EACH if (pixel >= 0 && (is_first || values[i] > results[i] || values[i] != values[i])) {
                results[i] = values[i];
                best[i] = tap;
            }
            is_first &= pixel < 0;
        } else EACH results[i] += values[i] * SHRINK;
    }
    if constexpr (IS_MAX) store(taps + thread * V, best);
    else EACH results[i] /= TAPS * SHRINK;
    store(output + thread * V, results);
}

// The most places along an axis whose window holds one pixel.
template <class Axis> constexpr Index OVERLAP = (Axis::SIZE + Axis::STRIDE - 1) / Axis::STRIDE;

KERNEL(THREADS) pool_gradient(const T *__restrict__ gradient, T *result, const u16 *__restrict__ taps, u64 threads) {
    if (thread_index() >= threads) return;
    const Index thread = thread_index(), channel = thread % (CHANNELS / V) * V;
    const Pixel pixel(thread / (CHANNELS / V));
    f32 sums[V] = {}, values[V];
    // Only taps that lie a whole number of strides from the pixel can read it.
    for (Index down = 0; down < OVERLAP<Down>; down++) {
        for (Index across = 0; across < OVERLAP<Across>; across++) {
            const Index row = pixel.y % Down::STRIDE + down * Down::STRIDE;
            const Index column = pixel.x % Across::STRIDE + across * Across::STRIDE;
            if (row >= Down::SIZE || column >= Across::SIZE) continue;
            const Index tap = row * Across::SIZE + column, place = pixel.place(tap);
            if (place < 0) continue;
            load(gradient + place * CHANNELS + channel, values);
            if constexpr (IS_MAX) {
                u32 best[V];
                load(taps + place * CHANNELS + channel, best);
                EACH sums[i] += best[i] == tap ? values[i] : 0.0f;
            } else EACH sums[i] += values[i] / TAPS;
        }
    }
    store(result + thread * V, sums);
}
