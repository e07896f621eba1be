// Tiles of 16-bit elements in shared memory, and the register fragments that tensor cores read and write. mma.sync and
// wgmma lay out a warp's fragments alike, so what is written on these types serves both. F16 selects f16 over bf16.

#if F16
#define ELEMENT "f16"
#else
#define ELEMENT "bf16"
#endif

constexpr u32 WHOLE_WARP = 0xFFFFFFFF;

INLINE int lane() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the index is the same across the warp, so what follows from it can live in
// uniform registers.
INLINE int warp_index() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0); }

INLINE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The block's dynamic shared memory.
template <class Layout> INLINE Layout &shared_as() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return *(Layout *)dynamic_shared;
}

INLINE u32 pack(f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE f32 widen(f32 value) { return value; }
INLINE f32 widen(u16 element) {
#if F16
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(element));
    return value;
#else
    return __uint_as_float((u32)element << 16);
#endif
}

// Element 0 or 1 of a pair.
INLINE f32 widen(u32 pair, int which) {
    return F16 ? widen((u16)(pair >> 16 * which)) : __uint_as_float(which ? pair & 0xFFFF0000 : pair << 16);
}

// A warp holds 16 rows of a matrix. Each thread has two of them, and two adjacent columns out of every eight, so the
// four lanes of a quad share their rows. Value `i` of a thread lies in row `thread_row(half_of(i))` and column
// `thread_column() + column_of(i)`.
INLINE constexpr int half_of(int i) { return i / 2 % 2; }
INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
INLINE int thread_row(int half) { return lane() / 4 + 8 * half; }
INLINE int thread_column() { return lane() % 4 * 2; }

// A warp's 16 x COLUMNS of a matmul's result.
template <int COLUMNS> struct Accumulator {
    static constexpr int COUNT = COLUMNS / 2;
    f32 at[COUNT];

    INLINE void fill(f32 value) { UNROLL for (int i = 0; i < COUNT; i++) at[i] = value; }
    INLINE void scale(f32 factor) { UNROLL for (int i = 0; i < COUNT; i++) at[i] *= factor; }
    INLINE void multiply(const Accumulator &other) { UNROLL for (int i = 0; i < COUNT; i++) at[i] *= other.at[i]; }
    INLINE void scale_rows(const f32 (&factors)[2]) { UNROLL for (int i = 0; i < COUNT; i++) at[i] *= factors[half_of(i)]; }
};

// A warp's 16 x COLUMNS of a matmul's left operand: an accumulator's layout, with two elements in a register.
template <int COLUMNS> struct Operand {
    static constexpr int COUNT = COLUMNS / 4;
    u32 at[COUNT];

    INLINE void round_from(const Accumulator<COLUMNS> &from) {
        UNROLL for (int i = 0; i < COUNT; i++) at[i] = pack(from.at[2 * i], from.at[2 * i + 1]);
    }

    INLINE void widen_to(Accumulator<COLUMNS> &to) const {
        UNROLL for (int i = 0; i < 2 * COUNT; i++) to.at[i] = widen(at[i / 2], i % 2);
    }
};

// d += a b for 16 x 8 x 16 with mma.sync, where `b` has a register for each half of the inner axis.
INLINE void mma_16x8(f32 *d, const u32 *a, u32 b_first, u32 b_second) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second));
}

// The columns that fill the 128 bytes over which a row is swizzled.
constexpr int PANEL = 64;

// The byte offset of a 16-byte chunk in a panel of a Tile.
INLINE u32 swizzle(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// The chunk whose address this lane gives to ldmatrix or stmatrix, for a 16 x 16 block in an operand's order.
INLINE u32 block_chunk() { return swizzle(lane() % 16, lane() / 16); }

// A row-major matrix in shared memory, stored as panels of 64 columns. The 16-byte chunks of each row are permuted by
// the row's low three bits, which is TMA's and wgmma's 128-byte swizzle and frees ldmatrix of bank conflicts.
template <int ROWS, int COLUMNS> struct alignas(1024) Tile {
    static constexpr int PANEL_BYTES = ROWS * 128;
    u16 elements[ROWS * COLUMNS];

    // The address of a `swizzle` offset after a move by a multiple of 8 rows and by columns whose chunk has no bit in
    // common with the offset's. Split so, the part that varies by lane is computed once.
    INLINE u32 address(u32 swizzled, u32 row, u32 column) const {
        return shared_address(this) + column / PANEL * PANEL_BYTES + row * 128 + (swizzled ^ column % PANEL * 2);
    }

    // Reads the 16 x 16 block at (row, column) as four registers of an operand.
    INLINE void read_block(u32 *to, int row, int column) const {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(address(block_chunk(), row, column))
                     : "memory");
    }

    INLINE void read_rows(Operand<COLUMNS> &to, int row) const {
        UNROLL for (int column = 0; column < COLUMNS; column += 16) read_block(to.at + column / 4, row, column);
    }
};

// Stores a warp's rows to global memory: each thread names the starts of its two rows, or null for a row to skip. Only
// the first `width` columns are written, a multiple of 8.
template <int COLUMNS> INLINE void store_rows(const Accumulator<COLUMNS> &from, u16 *const (&rows)[2], int width) {
    // Neighbouring lanes trade a pair, so that a quad writes a whole 32-byte sector.
    const bool odd = lane() % 2;
    const int start = (odd ? 8 : 0) + lane() % 4 / 2 * 4;
    UNROLL for (int column = 0; column < COLUMNS; column += 16)
        UNROLL for (int half = 0; half < 2; half++) {
            const f32 *values = from.at + column / 2 + 2 * half;
            const u32 left = pack(values[0], values[1]), right = pack(values[4], values[5]);
            const u32 traded = __shfl_xor_sync(WHOLE_WARP, odd ? left : right, 1);
            const uint2 four = odd ? make_uint2(traded, right) : make_uint2(left, traded);
            if (rows[half] && column + start < width) *(uint2 *)(rows[half] + start + column) = four;
        }
}
