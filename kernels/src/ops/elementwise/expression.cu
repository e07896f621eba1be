// What the printed statements of an expression call. A thread has K pieces of V neighbouring elements.

constexpr int N = K * V;

#define EACH UNROLL for (int i = 0; i < N; i++)
#define PIECES UNROLL for (int k = 0; k < K; k++)
#define AT_EACH(value) [&](int i) { return value; }
#define IN_PIECE(value) [&](int within) { const int i = k * V + within; return value; }

// V elements that lie `stride` apart, or in as few aligned words as hold them.
template <class T, bool PACKED> struct Piece {
    typedef typename Pack<T, V>::Type Whole;
    Pack<T, V> pack;

    template <class Stride> static INLINE Piece read(const T *from, Stride stride) {
        Piece piece;
        if constexpr (PACKED) UNROLL for (int i = 0; i < Pack<T, V>::WORDS; i++) piece.pack.words[i] = ((const Whole *)from)[i];
        else UNROLL for (int i = 0; i < V; i++) piece.pack.elements[i] = from[i * stride];
        return piece;
    }

    template <class Wide> INLINE void widen(Wide *to) const { UNROLL for (int i = 0; i < V; i++) to[i] = (Wide)pack.elements[i]; }

    template <class Stride, class Value> static INLINE void write(T *to, Stride stride, int k, Value value) {
        decltype(value(0)) values[V];
        UNROLL for (int i = 0; i < V; i++) values[i] = value(k * V + i);
        if constexpr (PACKED) store(to, values);
        else UNROLL for (int i = 0; i < V; i++) to[i * stride] = (T)values[i];
    }
};

// A position below 2^31 over a size, whose word also holds its reciprocal. That takes three instructions and not twenty.
INLINE u32 divided(u32 position, u64 size) { return __umulhi(2 * position, size >> 32) >> (32 - __clz((u32)size - 1)); }
INLINE u32 left_over(u32 position, u64 size) { return position - divided(position, size) * (u32)size; }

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
