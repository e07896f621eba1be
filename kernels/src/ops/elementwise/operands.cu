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
