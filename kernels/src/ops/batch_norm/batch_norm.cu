// Batch normalisation's statistics. Each column is V channels, and each row a pixel. The parts' results are
// [channels, parts], and one block joins each channel's.

#define EACH UNROLL for (int i = 0; i < V; i++)

constexpr u64 CHANNELS = (u64)COLUMNS * V;
// Rows whose loads are in flight at once.
constexpr int DEPTH = 8;

// A part's mean, its sum of squares around that, and its number of rows. Means count from the first
// row's values, so that a large offset costs them no digits; that origin comes fourth.
extern "C" __global__ void __launch_bounds__(THREADS, 2) statistics_parts(const T *images, float4 *parts, u64 rows) {
    const Column column;
    // The last rows come first: they were written last, and may still be in the cache.
    const T *from = images + (rows - 1 - column.first_row) * CHANNELS + column.index * V;
    const i64 step = -(i64)(column.row_step * CHANNELS);
    pdl_wait();
    f32 origins[V], means[V] = {}, squares[V] = {}, count = 0.0f;
    load(images + column.index * V, origins);
    for (u64 row = column.first_row; row < rows; row += DEPTH * column.row_step, from += DEPTH * step) {
        Pack<T, V> packs[DEPTH];
        UNROLL for (int d = 0; d < DEPTH; d++) packs[d] = *(const Pack<T, V> *)(from + (row + d * column.row_step < rows ? d * step : 0));
        // Welford's update for DEPTH rows at once, from their gaps to the mean so far.
        f32 values[V], sums[V] = {}, own_squares[V] = {};
        widen(packs[0], values);
        if (count == 0.0f) EACH means[i] = values[i] - origins[i];
        UNROLL for (int d = 0; d < DEPTH; d++) {
            if (row + d * column.row_step >= rows) continue;
            count++;
            widen(packs[d], values);
            EACH {
                const f32 gap = values[i] - origins[i] - means[i];
                sums[i] += gap, own_squares[i] += gap * gap;
            }
        }
        const f32 share = __fdividef(1.0f, count);
        EACH means[i] += sums[i] * share, squares[i] += own_squares[i] - sums[i] * (sums[i] * share);
    }
    f32 totals[V + 1];
    EACH totals[i] = means[i] * count;
    totals[V] = count;
    sum_lanes(totals);
    EACH {
        totals[i] /= totals[V];
        squares[i] += count * (means[i] - totals[i]) * (means[i] - totals[i]);
    }
    sum_lanes(squares);
    if (!column.writes) return;
    EACH parts[(column.index * V + i) * gridDim.y + blockIdx.y] = make_float4(totals[i], squares[i], totals[V], origins[i]);
}

// A channel's mean and sum of squares by way of f64, in which no square of an f32 overflows. Every thread must call it.
__noinline__ __device__ double2 in_f64(const T *channel, u64 rows) {
    double mean = 0, squares = 0;
    for (u64 row = threadIdx.x; row < rows; row += THREADS) mean += (f32)channel[row * CHANNELS];
    mean = across<THREADS>(mean, Sum()) / rows;
    for (u64 row = threadIdx.x; row < rows; row += THREADS) {
        const double gap = (f32)channel[row * CHANNELS] - mean;
        squares += gap * gap;
    }
    return make_double2(mean, across<THREADS>(squares, Sum()));
}

KERNEL(THREADS) statistics_join(const T *images, const f32 *weight,
                                const f32 *running_mean, const f32 *running_variance, f32 *means,
                                f32 *inverses, f32 *scales, f32 *new_mean, f32 *new_variance,
                                const float4 *parts, u64 count, u64 rows, f32 epsilon, f32 momentum) {
    const u64 channel = blockIdx.x;
    pdl_wait();
    parts += channel * count;
    // Read early, so that these loads wait together with those of the parts.
    const f32 gain = weight[channel], old_mean = running_mean[channel], old_variance = running_variance[channel];
    const f32 origin = parts[0].w;
    f32 mean = 0.0f, squares = 0.0f;
    for (u32 part = threadIdx.x; part < count; part += THREADS) mean += parts[part].x * parts[part].z;
    mean = across<THREADS>(mean, Sum()) / rows;
    for (u32 part = threadIdx.x; part < count; part += THREADS) {
        const float4 own = parts[part];
        squares += own.y + own.z * (own.x - mean) * (own.x - mean);
    }
    squares = across<THREADS>(squares, Sum());
    f32 inverse = 1.0f / sqrtf(squares / rows + epsilon), unbiased = squares / (rows - 1);
    mean += origin;
    if (!(squares < INF)) {
        const double2 wide = in_f64(images + channel, rows);
        mean = wide.x, inverse = rsqrt(wide.y / rows + epsilon), unbiased = wide.y / (rows - 1);
    }
    if (threadIdx.x != 0) return;

    means[channel] = mean;
    inverses[channel] = inverse;
    scales[channel] = inverse * gain;
    new_mean[channel] = unbiased < INF ? (1.0f - momentum) * old_mean + momentum * mean : old_mean;
    new_variance[channel] = unbiased < INF ? (1.0f - momentum) * old_variance + momentum * unbiased : old_variance;
}
