// Shorter forms of an expression's functions, since only four warps evaluate an epilogue. Their errors are far below one
// rounding to 16 bits. Results below 2^-126 become zero.

INLINE f32 power_of_two(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}

INLINE f32 short_exp(f32 x) { return power_of_two(x * 1.44269504f); }

INLINE f32 short_sigmoid(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + short_exp(-x)));
    return x;
}

// A minimax fit of log2(erfc(t)) / t. The error is below 1e-6, and below 4e-5 of the result.
INLINE f32 short_erf(f32 x) {
    const f32 t = fabsf(x);
    const f32 fit = fmaf(fmaf(fmaf(fmaf(-0.00294410274f, t, 0.0295898598f), t, -0.148665428f), t, -0.918509424f), t, -1.62788904f);
    const f32 far = copysignf(1 - power_of_two(t * fit), x), near = x * 1.12837917f;
    return t >= 0x1p-7f ? far : near;
}

struct ShortMax : Max {
    using Max::operator();
    INLINE f32 operator()(f32 a, f32 b) const {
        asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
        return a;
    }
};

#define expf short_exp
#define sigmoid short_sigmoid
#define erff short_erf
#define Max ShortMax
