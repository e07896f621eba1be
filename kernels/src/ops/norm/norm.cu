// Layer norm and RMS norm over dense rows of T. A row is read more than once, but from the cache.

#define EACH UNROLL for (int i = 0; i < V; i++)
#define EACH_PIECE _Pragma("unroll 4") for (u64 column = row.lane * V; column < width; column += LANES * V)

struct Statistics { f32 mean, residue, scale; };

// A row's statistics by way of f64, in which no square of an f32 overflows or underflows. Every thread must call it.
INLINE Statistics in_f64(const T *in, u64 width, u32 lane, f32 epsilon) {
    double mean = 0, squares = 0;
    if constexpr (CENTRED) {
#pragma unroll 1
        for (u64 column = lane; column < width; column += LANES) mean += (f32)in[column];
        mean = across<LANES>(mean, Sum()) / width;
    }
#pragma unroll 1
    for (u64 column = lane; column < width; column += LANES) squares += ((f32)in[column] - mean) * ((f32)in[column] - mean);
    return {(f32)mean, (f32)(mean - (f32)mean), (f32)rsqrt(across<LANES>(squares, Sum()) / width + epsilon)};
}

KERNEL(THREADS) forward(const T *__restrict__ in, const f32 *__restrict__ weight, const f32 *__restrict__ bias, T *__restrict__ out,
                        f32 *means, f32 *residues, f32 *scales, u64 rows, u64 width, f32 epsilon) {
    const Row row(rows);
    in += row.index * width, out += row.index * width;
    f32 x[V], mean = 0, squares = 0;
    // Centre first: E[x^2] - E[x]^2 cancels to noise once the mean is large.
    if constexpr (CENTRED) {
        EACH_PIECE {
            load(in + column, x);
            EACH mean += x[i];
        }
        mean = across<LANES>(mean, Sum()) / width;
    }
    EACH_PIECE {
        load(in + column, x);
        EACH squares += (x[i] - mean) * (x[i] - mean);
    }
    const f32 variance = across<LANES>(squares, Sum()) / width;
    const bool is_trusted = variance + epsilon >= SMALLEST_VARIANCE && variance < INF && mean * mean / LARGEST_MEAN <= variance;
    Statistics own = {mean, 0.0f, 1.0f / sqrtf(variance + epsilon)};
    // Rows that share a warp go in together. A row that spans warps has the block to itself, and its threads agree.
    if (__any_sync(0xFFFFFFFF, !is_trusted)) {
        const Statistics wide = in_f64(in, width, row.lane, epsilon);
        if (!is_trusted) own = wide;
    }
    if (!row.is_real) return;
    if (row.lane == 0) means[row.index] = own.mean, residues[row.index] = own.residue, scales[row.index] = own.scale;
    EACH_PIECE {
        f32 w[V], b[V];
        load(in + column, x), load(weight + column, w), load(bias + column, b);
        EACH x[i] = (x[i] - own.mean - own.residue) * own.scale * w[i] + b[i];
        store(out + column, x);
    }
}

KERNEL(THREADS) backward(const T *__restrict__ in, const f32 *__restrict__ weight, const f32 *means, const f32 *residues,
                         const f32 *scales, const T *__restrict__ gradient, T *__restrict__ out, u64 rows, u64 width, f32) {
    const Row row(rows);
    in += row.index * width, gradient += row.index * width, out += row.index * width;
    const f32 mean = means[row.index], residue = residues[row.index], scale = scales[row.index];
    f32 normed[V], slope[V], mean_slope = 0, mean_product = 0;
    const auto read = [&](u64 column) {
        f32 w[V];
        load(in + column, normed), load(gradient + column, slope), load(weight + column, w);
        EACH normed[i] = (normed[i] - mean - residue) * scale, slope[i] *= w[i];
    };
    EACH_PIECE {
        read(column);
        EACH mean_slope += slope[i], mean_product += slope[i] * normed[i];
    }
    mean_slope = CENTRED ? across<LANES>(mean_slope, Sum()) / width : 0.0f;
    mean_product = across<LANES>(mean_product, Sum()) / width;
    if (!row.is_real) return;
    EACH_PIECE {
        read(column);
        EACH slope[i] = (slope[i] - mean_slope - normed[i] * mean_product) * scale;
        store(out + column, slope);
    }
}
