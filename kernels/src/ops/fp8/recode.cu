// To and from floats of one byte, in integers, since cards before compute capability 8.9 have no instruction.

constexpr f32 PER_STEP = 1 << (BIAS - 1 + FRACTION);
constexpr u32 DROPPED = 23 - FRACTION, REBIAS = (127 - BIAS) << FRACTION;

#if SCALED
#define SCALE_ARGUMENT const f32 *scale,
#define SCALE *scale
#else
#define SCALE_ARGUMENT
#define SCALE 1.0f
#endif

KERNEL(256) encode(const T *from, SCALE_ARGUMENT u8 *to, u64 len) {
    if (thread_index() >= len) return;
    const f32 value = (f32)from[thread_index()] / SCALE;
    const u32 bits = __float_as_uint(value) & 0x7FFFFFFF;
    u32 code = min(((bits + (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED) - REBIAS, (u32)LARGEST);
    if (bits < (128 - BIAS) << 23) code = __float2uint_rn(fabsf(value) * PER_STEP);
    to[thread_index()] = (value != value ? 0x7F : code) | __float_as_uint(value) >> 31 << 7;
}

KERNEL(256) decode(const u8 *from, SCALE_ARGUMENT bf16 *to, u64 len) {
    if (thread_index() >= len) return;
    const u32 code = from[thread_index()], size = code & 0x7F;
    f32 value = size >> FRACTION == 0 ? size / PER_STEP : __uint_as_float((size + REBIAS) << DROPPED);
    if (size > LARGEST) value = size == 0x7C ? INF : NOT_A_NUMBER;
    to[thread_index()] = (code < 0x80 ? value : -value) * SCALE;
}
