// Where one elementwise operation finds its operands. Each thread takes V neighbours along the inner axis.

constexpr int INNER = KEPT_IS_INNER ? KEPT - 1 : RANK - 1;

// Sizes and strides along the inner axis count whole vectors.
struct Params {
    u64 words[OPERANDS + CONSTANTS + 1 + RANK + OPERANDS * RANK + (REDUCES ? 4 : 0)];

    INLINE u64 base(int operand) const { return words[operand]; }
    INLINE u64 constant(int slot) const { return words[OPERANDS + slot]; }
    INLINE Index kept() const { return constant(CONSTANTS); }
    INLINE Index size(int axis) const { return constant(CONSTANTS + 1 + axis); }
    INLINE Index over_size(Index position, int axis) const {
        return sizeof(Index) == 8 ? position / size(axis) : divided(position, constant(CONSTANTS + 1 + axis));
    }
    INLINE Index stride(int operand, int axis) const { return constant(CONSTANTS + 1 + RANK + operand * RANK + axis); }
    INLINE Index step(int operand) const { return stride(operand, INNER) / V; }
    INLINE u64 tail(int index) const { return constant(CONSTANTS + 1 + RANK + OPERANDS * RANK + index); }
};

// An offset in elements for each operand.
struct Offsets {
    Index of[OPERANDS] = {};

    template <class T> INLINE T *address(const Params &p, int operand) const { return (T *)p.base(operand) + of[operand]; }

    // Moves to a position that counts through the axes from FIRST up to END.
    template <int FIRST, int END> INLINE void advance(const Params &p, Index position) {
        UNROLL for (int axis = END - 1; axis >= FIRST; axis--) {
            Index outer = axis == FIRST ? 0 : p.over_size(position, axis);
            Index own = position - outer * p.size(axis);
            UNROLL for (int operand = 0; operand < OPERANDS; operand++) of[operand] += own * p.stride(operand, axis);
            position = outer;
        }
    }
};
