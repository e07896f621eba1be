// What an expression's generated code calls. Each thread takes V neighbours along the inner axis.

#define EACH UNROLL for (int i = 0; i < V; i++)

constexpr int INNER = KEPT_IS_INNER ? KEPT - 1 : RANK - 1;

// Sizes and strides along the inner axis count whole vectors.
struct Params {
    u64 words[OPERANDS + CONSTANTS + 1 + RANK + OPERANDS * RANK + (REDUCES ? 4 : 0)];

    INLINE u64 base(int operand) const { return words[operand]; }
    INLINE u64 constant(int slot) const { return words[OPERANDS + slot]; }
    INLINE Index kept() const { return constant(CONSTANTS); }
    INLINE Index size(int axis) const { return constant(CONSTANTS + 1 + axis); }
    INLINE Index stride(int operand, int axis) const { return constant(CONSTANTS + 1 + RANK + operand * RANK + axis); }
    INLINE u64 tail(int index) const { return constant(CONSTANTS + 1 + RANK + OPERANDS * RANK + index); }
};

// An offset in elements for each operand.
struct Offsets {
    Index of[OPERANDS] = {};

    // Moves to a position that counts through the axes from FIRST up to END.
    template <int FIRST, int END> INLINE void advance(const Params &p, Index position) {
        UNROLL for (int axis = END - 1; axis >= FIRST; axis--) {
            Index outer = axis == FIRST ? 0 : position / p.size(axis);
            Index own = position - outer * p.size(axis);
            UNROLL for (int operand = 0; operand < OPERANDS; operand++) of[operand] += own * p.stride(operand, axis);
            position = outer;
        }
    }
};

enum Access { Same, Packed, Strided };

template <class T, Access ACCESS, int OPERAND, class Wide> INLINE void read(const Params &p, const Offsets &at, Wide (&to)[V]) {
    const T *from = (const T *)p.base(OPERAND) + at.of[OPERAND];
    if constexpr (ACCESS == Packed) load(from, to);
    else EACH to[i] = (Wide)from[ACCESS == Same ? 0 : i * (p.stride(OPERAND, INNER) / V)];
}

template <class T, Access ACCESS, int OPERAND, class Wide> INLINE void write(const Params &p, const Offsets &at, const Wide (&from)[V]) {
    T *to = (T *)p.base(OPERAND) + at.of[OPERAND];
    if constexpr (ACCESS == Packed) store(to, from);
    else EACH to[i * (p.stride(OPERAND, INNER) / V)] = (T)from[i];
}

template <int OPERAND> INLINE void ramp(const Params &p, const Offsets &at, i64 (&to)[V]) {
    EACH to[i] = p.base(OPERAND) + (at.of[OPERAND] + i * (p.stride(OPERAND, INNER) / V));
}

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
