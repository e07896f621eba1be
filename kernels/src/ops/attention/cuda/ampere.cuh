// cp.async and mma.sync on the types of tile.cuh, for compute capability 8.0 and later. A block has WARPS warps.
// In the kernels, each warp owns SLABS slabs of 16 rows and takes STREAMED positions of the other side at a time. At
// least BLOCKS blocks share a multiprocessor.

constexpr int THREADS = 32 * WARPS, BLOCKS = WARPS > 1 ? 2 : 1;
// The most that a block may have on compute capability 8.6, 8.9 and 12.0.
constexpr int SHARED_LIMIT = 99 * 1024;

// Starts a copy of 16 bytes, or writes zeros without reading if they are not `present`.
INLINE void copy_async(u32 to, const void *from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// Waits for the whole block's copies. After it, no warp still reads what it read before.
INLINE void wait_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Starts filling a tile from `rows` rows of `width` elements, and with zeros beyond. `row_at(row, skip)` gives the
// start of row `row + skip`, where `skip` is a constant.
template <int ROWS, int COLUMNS, class RowAt>
INLINE void gather_tile(Tile<ROWS, COLUMNS> &to, int rows, int width, RowAt row_at) {
    constexpr int AT_ONCE = THREADS / 8;
    static_assert(ROWS % AT_ONCE == 0, "the threads must cover the tile evenly");
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    UNROLL for (int skip = 0; skip < ROWS; skip += AT_ONCE) {
        const u16 *from = row_at(row, skip) + chunk * 8;
        UNROLL for (int column = 0; column < COLUMNS; column += PANEL)
            copy_async(to.address(swizzle(row + skip % 8, chunk), skip / 8 * 8, column), from + column,
                       skip < rows - row && column < width - chunk * 8);
    }
}

// The same for the consecutive positions from `first` of one head, out of `length`.
template <int ROWS, int COLUMNS>
INLINE void load_tile(Tile<ROWS, COLUMNS> &to, const Strided<u16> &from, int batch, int head, int first, int length, int width) {
    gather_tile(to, length - first, width,
                [&](int row, int skip) { return from.row(batch, head, first + row) + skip * from.position_stride; });
}

// d += a b for 16 x 16 x 16, given b as two operands of 8 columns.
INLINE void mma(f32 *d, const u32 *a, const u32 (&b)[4]) {
    UNROLL for (int i = 0; i < 2; i++) mma_16x8(d + 4 * i, a, b[2 * i], b[2 * i + 1]);
}

// A warp works on M slabs of 16 rows. Each read of `b` serves them all, and those reads are what limits mma.sync.

// d = a b^T, for the rows of `a` from `row` on.
template <int M, int N, int ROWS, int INNER>
INLINE void matmul_transposed(Accumulator<N> (&d)[M], const Tile<ROWS, INNER> &a, int row, const Tile<N, INNER> &b) {
    const u32 swizzled = swizzle(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
    UNROLL for (int slab = 0; slab < M; slab++) d[slab].fill(0);
    UNROLL for (int k = 0; k < INNER; k += 16) {
        u32 left[M][4], right[4];
        UNROLL for (int slab = 0; slab < M; slab++) a.read_block(left[slab], row + 16 * slab, k);
        UNROLL for (int column = 0; column < N; column += 16) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(right[0]), "=r"(right[1]), "=r"(right[2]), "=r"(right[3])
                         : "r"(b.address(swizzled, column, k))
                         : "memory");
            UNROLL for (int slab = 0; slab < M; slab++) mma(d[slab].at + column / 2, left[slab], right);
        }
    }
}

// d += a b, for the columns of `b` from `first_panel` on.
template <int M, int N, int INNER, int COLUMNS>
INLINE void matmul_add(Accumulator<N> (&d)[M], const Operand<INNER> (&a)[M], const Tile<INNER, COLUMNS> &b,
                       int first_panel = 0) {
    const u32 swizzled = block_chunk() + first_panel * b.PANEL_BYTES;
    UNROLL for (int k = 0; k < INNER; k += 16)
        UNROLL for (int column = 0; column < N; column += 16) {
            u32 right[4];
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(right[0]), "=r"(right[1]), "=r"(right[2]), "=r"(right[3])
                         : "r"(b.address(swizzled, k, column))
                         : "memory");
            UNROLL for (int slab = 0; slab < M; slab++) mma(d[slab].at + column / 2, a[slab].at + k / 4, right);
        }
}
