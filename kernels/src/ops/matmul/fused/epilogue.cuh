// The loop that evaluates a generated epilogue, and what its text calls.
//
// A warpgroup finishes a piece at a time: 128 rows by 128 bytes of products, which are f32 if WIDE and else rounded to
// 16 bits. Each warp has a strip of 32 rows, and each thread V adjacent columns of every fourth row. A thread works on
// BATCH of those rows at a time, while the inputs of the next batch are on their way.
//
// Each segment has an `Epilogue` with:
//
//     BATCH          its rows at a time
//     SUMS, MAXIMA   how many column sums it has, and how many largest magnitudes
//     SPAN           the neighbouring pieces that it reads together, as rotary pairs 64 columns apart need
//     FIRST_WORD     where its rows, its columns and the addresses of the parts of those stand in `Params`
//     Fetched        the inputs of a batch, and `read`, which starts to load those of its row `j`
//     Products       the same for what it takes from shared memory
//     hint           asks the L2 cache for one row of a piece of its inputs
//     evaluate       computes and stores row `j` of a batch

constexpr int STRIP_ROWS = 32, STRIPS = TILE_ROWS / STRIP_ROWS, PIECE_COLUMNS = 8 * V;
typedef NamedBarrier<1, WARPGROUP> SumBarrier;

template <int SEGMENT> struct Epilogue;

struct Params {
    u64 words[WORDS];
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

template <class T> INLINE void load_pack(Pack<T, V> &to, const T *from) {
    UNROLL for (int i = 0; i < to.WORDS; i++) to.words[i] = ((const typename Pack<T, V>::Type *)from)[i];
}

// Asks for the lines of one row of a piece that starts at `from` and has `columns` left.
template <class T> INLINE void prefetch_row(const T *from, u32 columns) {
    UNROLL for (int right = 0; right < PIECE_COLUMNS; right += 128 / sizeof(T))
        asm volatile(IF_WANTED("prefetch.global.L2 [%1]")::"r"((u32)(right < columns)), "l"(from + right));
}

template <class T> INLINE T element(const Pack<T, V> &pack, int i) { return pack.elements[i]; }

// Taken from whole words, a bf16 widens in one instruction and not three.
INLINE f32 element(const Pack<bf16, V> &pack, int i) {
    const u32 pair = ((const u32 *)pack.words)[i / 2];
    return __uint_as_float(i % 2 ? pair & 0xFFFF0000 : pair << 16);
}

// A thread's first element in a row of a piece. It may lie beyond the edges, where nothing is stored.
struct Place {
    u32 row, column, rows, columns;

    INLINE Place moved(u32 down, u32 right) const { return {row + down, column + right, rows, columns}; }
    INLINE bool has_row() const { return row < rows; }
    INLINE bool has_column() const { return column < columns; }
    INLINE bool is_inside() const { return has_row() & has_column(); }

    template <class T, class Value> INLINE void store(T *result, Value value) const {
        decltype(value(0)) values[V];
        EACH values[i] = value(i);
        Pack<T, V> pack;
        narrow(values, pack);
        auto *to = (typename Pack<T, V>::Type *)(result + ((u64)row * columns + column));
        UNROLL for (int i = 0; i < pack.WORDS; i++) store_if(is_inside(), to + i, pack.words[i]);
    }

    // The sum over this row of the piece.
    template <class Value> INLINE f32 total(Value value) const {
        f32 sum = value(0);
        UNROLL for (int i = 1; i < V; i++) sum += value(i);
        return across<8>(has_column() ? sum : 0.0f, Sum());
    }

    // `parts` has a number for each row, one piece after the other.
    INLINE void store_part(f32 *parts, f32 part) const {
        store_if(is_inside() & lane() % 8 == 0, parts + ((u64)(column / PIECE_COLUMNS) * rows + row), __float_as_uint(part));
    }

    template <class Value> INLINE void sum_row(f32 *parts, Value value) const { store_part(parts, total(value)); }

    // Squares that overflow are summed again at a smaller scale, so that finite values have a finite norm.
    template <class Value> INLINE void store_norm(f32 *parts, Value value) const {
        f32 norm = sqrtf(total(AT_EACH(value(i) * value(i))));
        if (__any_sync(WHOLE_WARP, norm == INF)) {
            const f32 smaller = sqrtf(total(AT_EACH(value(i) * 0x1p-70f * (value(i) * 0x1p-70f))));
            if (norm == INF && smaller < INF) norm = fminf(smaller * 0x1p70f, 0x1.fffffep127f);
        }
        store_part(parts, norm);
    }

    template <class Value> INLINE void raise(f32 &maximum, Value value) const {
        f32 raised = maximum;
        EACH raised = Max()(raised, fabsf(value(i)));
        maximum = is_inside() ? raised : maximum;
    }

    // `parts` has a number for each strip, one piece after the other. The bits of magnitudes order as they do, with NaN above all.
    INLINE void store_maximum(f32 *parts, f32 maximum) const {
        const u32 bits = __reduce_max_sync(WHOLE_WARP, __float_as_uint((f32)(bf16)maximum) & 0x7FFFFFFF);
        store_if(is_inside() & lane() == 0, parts + ((u64)(column / PIECE_COLUMNS) * divide_up(rows, STRIP_ROWS) + row / STRIP_ROWS), bits);
    }
};

typedef Tile<STRIP_ROWS, PANEL> Slot;

// Where the four warps' column sums meet. Its two halves take turns, so one barrier for each use is enough.
struct SumExchange {
    f32 sums[2][STRIPS][PIECE_COLUMNS];
};

// An epilogue warp's end of its strip's ring of pieces.
struct Strip {
    Slot (&slots)[SLOTS];
    Pipeline<SLOTS> &ring;
    SumExchange &exchange;
    int number;
    u32 use = 0, turn = 0;

    template <int COUNT> INLINE void wait() { UNROLL for (int i = 0; i < COUNT; i++) ring.wait(use + i); }
    template <int COUNT> INLINE void release() { UNROLL for (int i = 0; i < COUNT; i++) ring.release(use++); }

    // `column` counts through the pieces that have been waited for.
    INLINE u32 address(int down, u32 column) const {
        const u32 chunk = swizzle(down % 8 + lane() / 8, column % PIECE_COLUMNS / V);
        return slots[(use + column / PIECE_COLUMNS) % SLOTS].address(chunk, down / 8 * 8, 0);
    }

    template <class T> INLINE void read(Pack<T, V> &to, int down, u32 column) const {
        uint4 &word = to.words[0];
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                     : "r"(address(down, column))
                     : "memory");
    }

    template <class T> INLINE void read_one(T &to, int down, u32 column) const {
        asm volatile("ld.shared.u16 %0, [%1];" : "=h"(to.bits) : "r"(address(down, column) + column % V * 2) : "memory");
    }

    // Adds up the piece's column sums. `parts` has a vector of them for each 128 rows.
    INLINE void sum_columns(f32 (&sums)[V], f32 *parts, const Place &first) {
        auto &strips = exchange.sums[turn++ % 2];
        UNROLL for (int gap = 8; gap < 32; gap *= 2) EACH sums[i] += __shfl_xor_sync(WHOLE_WARP, sums[i], gap);
        if (lane() < 8) EACH strips[number][lane() * V + i] = sums[i];
        SumBarrier::sync();
        const u32 offset = 32 * number + lane(), column = first.column - lane() % 8 * V + offset;
        if (offset < PIECE_COLUMNS && column < first.columns)
            parts[(u64)(first.row / TILE_ROWS) * first.columns + column] =
                (strips[0][offset] + strips[1][offset]) + (strips[2][offset] + strips[3][offset]);
    }
};

// Finishes this warp's strip of the tile at `corner`. The block's next tile is at `following`.
template <class E> INLINE void finish_tile(const Params &p, Strip &strip, const Corner &corner, const Corner &following) {
    const u32 rows = p.words[E::FIRST_WORD], columns = p.words[E::FIRST_WORD + 1], top = STRIP_ROWS * strip.number;
    typename E::Fetched next;
    // Beyond the edges it reads the last elements.
    const auto fetch = [&](const Place &at) {
        UNROLL for (int j = 0; j < E::BATCH; j++) next.read(p, min(at.row + 4 * j, rows - 1), min(at.column, columns - V), j);
    };
    Place first{corner.row + top + lane() / 8, corner.column + lane() % 8 * V, rows, columns};
    fetch(first);
    // No matmul hides the last tile's epilogue, so all its inputs are asked for while its own matmul runs.
    if (following.segment == SEGMENTS)
        _Pragma("unroll 1") for (u32 column = corner.column; column < min(corner.column + RESULT_COLUMNS, columns); column += PIECE_COLUMNS)
            E::hint(p, min(corner.row + top + lane(), rows - 1), column, columns - column);
    _Pragma("unroll 1") for (int right = 0; right < RESULT_COLUMNS; right += PIECE_COLUMNS, first.column += PIECE_COLUMNS) {
        const bool has_next = right + PIECE_COLUMNS < RESULT_COLUMNS;
        const Corner ahead = has_next ? Corner{corner.segment, corner.row, corner.column + right + PIECE_COLUMNS} : following;
        if (PREFETCH && ahead.segment == corner.segment && ahead.column < columns)
            E::hint(p, min(ahead.row + top + lane(), rows - 1), ahead.column, columns - ahead.column);

        const u32 within = (u32)right % (E::SPAN * PIECE_COLUMNS);
        f32 sums[E::SUMS ? E::SUMS : 1][V] = {}, maxima[E::MAXIMA ? E::MAXIMA : 1] = {};
        _Pragma("unroll 1") for (int down = 0; down < STRIP_ROWS; down += 4 * E::BATCH) {
            const typename E::Fetched fetched = next;
            const bool is_last = down + 4 * E::BATCH == STRIP_ROWS;
            if (!is_last || has_next) fetch(first.moved((down + 4 * E::BATCH) % STRIP_ROWS, is_last * PIECE_COLUMNS));
            if (down == 0 && within == 0) strip.wait<PRODUCTS * E::SPAN>();
            typename E::Products products;
            UNROLL for (int j = 0; j < E::BATCH; j++) products.read(strip, down + 4 * j, within + lane() % 8 * V, j);
            UNROLL for (int j = 0; j < E::BATCH; j++) E::evaluate(p, first.moved(down + 4 * j, 0), fetched, products, j, sums, maxima);
        }
        if (within == (E::SPAN - 1) * PIECE_COLUMNS) strip.release<PRODUCTS * E::SPAN>();
        UNROLL for (int sum = 0; sum < E::SUMS; sum++) strip.sum_columns(sums[sum], (f32 *)p.words[E::FIRST_WORD + 2 + sum], first);
        UNROLL for (int i = 0; i < E::MAXIMA; i++) first.store_maximum((f32 *)p.words[E::FIRST_WORD + 2 + E::SUMS + i], maxima[i]);
    }
}
