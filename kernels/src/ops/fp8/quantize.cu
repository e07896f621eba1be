// A matrix to fp8 codes, as it lies and transposed, in one pass. A block takes 128 x 128, and a thread 8 x 8.

// As `Fp8::scale_for`.
KERNEL(1024) find_scale(const f32 *maxima, f32 *scale, u64 count) {
    pdl_wait();
    // The bits of magnitudes order as they do, with NaN above all.
    u32 bits = 0;
    _Pragma("unroll 16") for (u64 index = threadIdx.x; index < count; index += 1024)
        bits = max(bits, __float_as_uint(maxima[index]) & 0x7FFFFFFF);
    bits = __float_as_uint((f32)(bf16)__uint_as_float(across<1024>(bits, Max())));
    const i32 exponent = (i32)((bits + 0x1FFFFF) >> 23) - TOP;
    if (threadIdx.x == 0) *scale = bits < 0x7F800000 ? __uint_as_float(max(exponent, 1) << 23) : NOT_A_NUMBER;
}

// Two bf16, times `factor`.
INLINE u32 pair_of_codes(u32 pair, f32 factor) {
    const f32 low = __uint_as_float(pair << 16) * factor, high = __uint_as_float(pair & 0xFFFF0000) * factor;
    u16 codes;
    if constexpr (TOP == 8) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
}

INLINE uint2 codes_of(uint2 codes, f32) { return codes; }

INLINE uint2 codes_of(uint4 pairs, f32 factor) {
    return {pair_of_codes(pairs.x, factor) | pair_of_codes(pairs.y, factor) << 16,
            pair_of_codes(pairs.z, factor) | pair_of_codes(pairs.w, factor) << 16};
}

INLINE uint4 rounded(const f32 (&values)[8]) {
    Pack<bf16, 8> pack;
    narrow(values, pack);
    return pack.words[0];
}

struct Matrix {
    const T *from[MATRICES];
    // Those of the EXPRESSION, and then the distance between rows.
    u64 constants[CONSTANTS + 1];
};

// Eight elements, as codes or as bf16.
template <class Element> INLINE auto run_at(const Matrix &matrix, u64 row, u64 column) {
    const u64 at = row * matrix.constants[CONSTANTS] + column;
    f32 values[8];
#ifdef EXPRESSION
    EXPRESSION
    return rounded(values);
#else
    if constexpr (sizeof(Element) == 4) {
        load((const Element *)matrix.from[0] + at, values);
        return rounded(values);
    } else {
        return *(const typename Word<8 * sizeof(Element)>::Type *)(matrix.from[0] + at);
    }
#endif
}

// Byte `column` of each of four words.
INLINE u32 column_of(u32 a, u32 b, u32 c, u32 d, int column) {
    const u32 halves = column < 2 ? 0x5140 : 0x7362;
    return __byte_perm(__byte_perm(a, b, halves), __byte_perm(c, d, halves), column % 2 ? 0x7632 : 0x5410);
}

KERNEL(256) quantize(const Matrix matrix, const f32 *scale, u8 *plain, u8 *transposed, u64 rows, u64 columns) {
    // From the end, which the kernel before has left in the cache.
    const u32 tiles = divide_up(columns, 128), tile = gridDim.x - 1 - blockIdx.x, x = threadIdx.x % 16, y = threadIdx.x / 16;
    const u64 top = tile / tiles * 128ull, left = tile % tiles * 128ull, row = top + 8 * y, column = left + 8 * x;
    pdl_wait();
    uint2 codes[8] = {};
    if (row < rows && column < columns) {
        decltype(run_at<T>(matrix, 0, 0)) runs[8];
        UNROLL for (int i = 0; i < 8; i++) runs[i] = run_at<T>(matrix, row + i, column);
        const f32 factor = sizeof(T) == 1 ? 1.0f : 1.0f / *scale;
        UNROLL for (int i = 0; i < 8; i++) {
            codes[i] = codes_of(runs[i], factor);
            if constexpr (PLAIN) *(uint2 *)(plain + (row + i) * columns + column) = codes[i];
        }
    }
    if constexpr (TRANSPOSED) {
        // Half a warp writes, and reads, 16 different slots.
        __shared__ uint2 lines[128][16];
        UNROLL for (int i = 0; i < 8; i++) {
            const auto word = [&](int at) { return i < 4 ? codes[at].x : codes[at].y; };
            lines[8 * x + i][x ^ y] = {column_of(word(0), word(1), word(2), word(3), i % 4), column_of(word(4), word(5), word(6), word(7), i % 4)};
        }
        __syncthreads();
        if (left + 8 * y < columns && top + 8 * x < rows)
            UNROLL for (int i = 0; i < 8; i++) *(uint2 *)(transposed + (left + 8 * y + i) * rows + top + 8 * x) = lines[8 * y + i][x ^ y];
    }
}
