// The operands of a generated epilogue, and the loop that evaluates it. The generated text follows this file:
//
//     #define OPERANDS PerColumn<f32, 0>(), PerElement<bf16, 1>(), Stored<bf16, 2>()
//     INLINE void evaluate(const Place &p, f32 product, f32 bias, f32 residual, f32 &out) { out = product + bias + residual; }
//
// Each operand names its type and its slot in `Epilogue::operands`. With GATED, two products come before the operands.
//
// A warpgroup finishes a piece at a time: 128 rows by 128 bytes of products, which are f32 if WIDE and else rounded to
// 16 bits. Each warp has a strip of 32 rows, and each thread V adjacent columns of every fourth row. A thread works on
// BATCH of those rows at a time, while the inputs of the next batch are on their way.

constexpr int TILE_ROWS = 128, STRIP_ROWS = 32, STRIPS = TILE_ROWS / STRIP_ROWS;
constexpr int V = WIDE ? 4 : 8, PIECE_COLUMNS = 8 * V;
constexpr int PRODUCTS = GATED ? 2 : 1;
constexpr int MOST_OPERANDS = 12, MOST_CONSTANTS = 8;
constexpr int SUM_BARRIER = 1;

#define EACH UNROLL for (int i = 0; i < V; i++)

// A matrix with `stride` elements from one row to the next, or a vector. Its rows start on multiples of 16 bytes.
struct Matrix {
    void *data;
    u64 stride;
};

// `columns` is a multiple of 8.
struct Epilogue {
    Matrix operands[MOST_OPERANDS];
    u64 constants[MOST_CONSTANTS];
    u32 rows, columns;
};

// An element of the result. It may lie beyond the edges, so a body must not use it for an address.
struct Place {
    const Epilogue &epilogue;
    u32 row, column;

    INLINE u64 constant(int slot) const { return epilogue.constants[slot]; }
    INLINE Place moved(u32 down, u32 right) const { return {epilogue, row + down, column + right}; }
    INLINE bool has_row() const { return row < epilogue.rows; }
    INLINE bool has_column() const { return column < epilogue.columns; }
    INLINE bool is_inside() const { return has_row() & has_column(); }

    template <class T> INLINE T *in(int slot, u32 at_row, u32 at_column) const {
        const Matrix &matrix = epilogue.operands[slot];
        return (T *)matrix.data + ((u64)at_row * (u32)matrix.stride + at_column);
    }
};

// Where the four warps' column sums meet. Its two halves take turns, so one barrier for each use is enough.
struct SumExchange {
    f32 sums[2][STRIPS][PIECE_COLUMNS];
};

// A thread of the warpgroup.
struct Finisher {
    SumExchange &exchange;
    int strip;
    u32 turn = 0;

    // The thread's first element in the piece at (row, column).
    INLINE Place first_in(const Epilogue &epilogue, u32 row, u32 column) const {
        return {epilogue, row + STRIP_ROWS * strip + lane() / 8, column + lane() % 8 * V};
    }
};

// Predicated, since a branch would keep the compiler from overlapping one row's work with the next's.
#define IF_WANTED(access) "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " access "; }"

INLINE void store_if(u32 wanted, void *to, uint4 word) {
    asm volatile(IF_WANTED("st.global.v4.u32 [%1], {%2, %3, %4, %5}")::"r"(wanted), "l"(to), "r"(word.x), "r"(word.y),
                 "r"(word.z), "r"(word.w));
}
INLINE void store_if(u32 wanted, void *to, uint2 word) {
    asm volatile(IF_WANTED("st.global.v2.u32 [%1], {%2, %3}")::"r"(wanted), "l"(to), "r"(word.x), "r"(word.y));
}
INLINE void store_if(u32 wanted, void *to, u32 word) {
    asm volatile(IF_WANTED("st.global.u32 [%1], %2")::"r"(wanted), "l"(to), "r"(word));
}

// Reads V elements of a row. Beyond the edges it reads the last ones, whose results are not stored.
template <class T> INLINE void load_near(Pack<T, V> &to, const Place &p, int slot, u32 row) {
    const auto *from = (const typename Pack<T, V>::Type *)p.in<T>(slot, row, min(p.column, p.epilogue.columns - V));
    UNROLL for (int i = 0; i < to.WORDS; i++) to.words[i] = from[i];
}

template <class T> INLINE T element(const Pack<T, V> &pack, int i) { return pack.elements[i]; }

// Taken from whole words, a bf16 widens in one instruction and not three.
INLINE f32 element(const Pack<bf16, V> &pack, int i) {
    const u32 pair = ((const u32 *)pack.words)[i / 2];
    return __uint_as_float(i % 2 ? pair & 0xFFFF0000 : pair << 16);
}

// What an operand may do. `load` starts to read row j of the next batch, and `advance` makes that batch the present one.
// `at(j, i)` then gives `evaluate` the element for its row j and the thread's column i, and `store` follows each row.
struct Hooks {
    INLINE void prefetch(const Place &) {}
    INLINE void begin_piece() {}
    INLINE void load(const Place &, int) {}
    INLINE void advance() {}
    INLINE void store(const Place &) {}
    INLINE void end_piece(const Place &, Finisher &) {}
};

// An input shaped like the result. It may also be an output.
template <class T, int SLOT> struct PerElement : Hooks {
    Pack<T, V> now[BATCH], next[BATCH];

    // Brings one row of a piece to the L2 cache.
    INLINE void prefetch(const Place &p) {
        UNROLL for (int right = 0; right < PIECE_COLUMNS; right += 128 / sizeof(T))
            asm volatile(IF_WANTED("prefetch.global.L2 [%1]")::"r"((u32)p.moved(0, right).is_inside()),
                         "l"(p.in<T>(SLOT, p.row, p.column + right)));
    }
    INLINE void load(const Place &p, int j) { load_near(next[j], p, SLOT, min(p.row, p.epilogue.rows - 1)); }
    INLINE void advance() { UNROLL for (int j = 0; j < BATCH; j++) now[j] = next[j]; }
    INLINE auto at(int j, int i) const { return element(now[j], i); }
};

// An input with a value for each column, such as a bias.
template <class T, int SLOT> struct PerColumn : Hooks {
    Pack<T, V> now, next;

    INLINE void load(const Place &p, int j) {
        if (j == 0) load_near(next, p, SLOT, 0);
    }
    INLINE void advance() { now = next; }
    INLINE auto at(int, int i) const { return element(now, i); }
};

// An input with a value for each row, such as a scale or a label.
template <class T, int SLOT> struct PerRow : Hooks {
    T now[BATCH], next[BATCH];

    INLINE void load(const Place &p, int j) { next[j] = *p.in<T>(SLOT, 0, min(p.row, p.epilogue.rows - 1)); }
    INLINE void advance() { UNROLL for (int j = 0; j < BATCH; j++) now[j] = next[j]; }
    INLINE T at(int j, int) const { return now[j]; }
};

struct Output : Hooks {
    f32 values[V];

    INLINE f32 &at(int, int i) { return values[i]; }
};

// An output shaped like the result.
template <class T, int SLOT> struct Stored : Output {
    INLINE void store(const Place &p) {
        Pack<T, V> pack;
        narrow(values, pack);
        auto *to = (typename Pack<T, V>::Type *)p.in<T>(SLOT, p.row, p.column);
        UNROLL for (int i = 0; i < pack.WORDS; i++) store_if(p.is_inside(), to + i, pack.words[i]);
    }
};

// The sum of each column. Its slot gets a row of partial sums for each 128 rows, which `finish_sums` adds.
template <class T, int SLOT> struct ColumnSum : Output {
    T sums[V];

    INLINE void begin_piece() { EACH sums[i] = 0; }
    INLINE void store(const Place &p) {
        if (p.has_row()) EACH sums[i] += values[i];
    }
    INLINE void end_piece(const Place &p, Finisher &finisher) {
        auto &strips = finisher.exchange.sums[finisher.turn++ % 2];
        UNROLL for (int gap = 8; gap < 32; gap *= 2) EACH sums[i] += __shfl_xor_sync(WHOLE_WARP, sums[i], gap);
        if (lane() < 8) EACH strips[finisher.strip][lane() * V + i] = sums[i];
        asm volatile("bar.sync %0, 128;" ::"n"(SUM_BARRIER) : "memory");
        const u32 part = p.row / TILE_ROWS, offset = 32 * finisher.strip + lane();
        const u32 column = p.column - lane() % 8 * V + offset;
        if (offset < PIECE_COLUMNS && column < p.epilogue.columns && part * TILE_ROWS < p.epilogue.rows)
            *p.in<T>(SLOT, part, column) = (strips[0][offset] + strips[1][offset]) + (strips[2][offset] + strips[3][offset]);
    }
};

// The sum of each row. Its slot gets a row of partial sums for each PIECE_COLUMNS columns, which `finish_sums` adds.
template <class T, int SLOT> struct RowSum : Output {
    INLINE void store(const Place &p) {
        T sum = values[0];
        UNROLL for (int i = 1; i < V; i++) sum += values[i];
        sum = across<8>(p.has_column() ? sum : 0, Sum());
        store_if(p.is_inside() & lane() % 8 == 0, p.in<T>(SLOT, p.column / PIECE_COLUMNS, p.row), __float_as_uint(sum));
    }
};

#if WIDE
typedef Pack<f32, V> Products;
#elif F16
typedef Pack<f16, V> Products;
#else
typedef Pack<bf16, V> Products;
#endif

template <class... Operands> INLINE void load_batch(const Place &first, Operands &...operands) {
    UNROLL for (int j = 0; j < BATCH; j++) (operands.load(first.moved(4 * j, 0), j), ...);
}

// Finishes the piece in which this thread starts at `first`. Its first batch must have been loaded, and with `has_next`
// it loads that of the piece to its right. `source.wait()` returns once the products are there, and
// `source.read(which, down)` gives those that lie `down` rows below `first`.
template <class Source, class... Operands>
INLINE void finish_piece(const Place &first, bool has_next, Finisher &finisher, Source source, Operands &...operands) {
    (operands.begin_piece(), ...);
    _Pragma("unroll 1") for (int down = 0; down < STRIP_ROWS; down += 4 * BATCH) {
        (operands.advance(), ...);
        const bool is_last = down + 4 * BATCH == STRIP_ROWS;
        const Place next = first.moved((down + 4 * BATCH) % STRIP_ROWS, is_last * PIECE_COLUMNS);
        if (!is_last || has_next) load_batch(next, operands...);
        if (down == 0) source.wait();
        Products products[BATCH][PRODUCTS];
        UNROLL for (int j = 0; j < BATCH; j++)
            UNROLL for (int which = 0; which < PRODUCTS; which++) products[j][which] = source.read(which, down + 4 * j);
        UNROLL for (int j = 0; j < BATCH; j++) {
            const Place p = first.moved(down + 4 * j, 0);
            EACH {
                if constexpr (GATED)
                    evaluate(p.moved(0, i), element(products[j][0], i), element(products[j][1], i), operands.at(j, i)...);
                else
                    evaluate(p.moved(0, i), element(products[j][0], i), operands.at(j, i)...);
            }
            (operands.store(p), ...);
        }
    }
    source.release();
    (operands.end_piece(first, finisher), ...);
}
