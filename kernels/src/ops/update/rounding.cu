// Stochastic rounding to bf16, as `rounding.rs` has it.

INLINE f32 rounded(f32 value, u32 noise) {
    const u32 bits = __float_as_uint(value);
    return __uint_as_float(((bits & 0x7FFFFFFF) >= 0x7F7F0000 ? bits : bits + (noise & 0xFFFF)) & 0xFFFF0000);
}
