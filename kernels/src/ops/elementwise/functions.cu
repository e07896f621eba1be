// The functions of an expression that CUDA lacks.

// These never become a fused multiply-add, so joining two expressions does not change their result.
INLINE f32 plus(f32 a, f32 b) { return __fadd_rn(a, b); }
INLINE f32 minus(f32 a, f32 b) { return __fsub_rn(a, b); }
INLINE f32 times(f32 a, f32 b) { return __fmul_rn(a, b); }

INLINE i64 plus(i64 a, i64 b) { return (u64)a + (u64)b; }
INLINE i64 minus(i64 a, i64 b) { return (u64)a - (u64)b; }
INLINE i64 times(i64 a, i64 b) { return (u64)a * (u64)b; }
INLINE i64 quotient(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? minus(0ll, a) : a / b; }
INLINE i64 truncated(f32 a) { return a == a ? __float2ll_rz(a) : 0; }

template <class T> INLINE f32 equal(T a, T b) { return a == b; }
template <class T> INLINE f32 less(T a, T b) { return a < b; }
template <class T> INLINE f32 at_most(T a, T b) { return a <= b; }

INLINE f32 sigmoid(f32 a) { return __fdividef(1.0f, 1.0f + __expf(-a)); }
