// What every attention kernel is told, and which keys a query may attend to.
//
// Each of these is 0 or 1, and costs nothing at 0: CAUSAL, WINDOW, OFFSET, DOCUMENTS, PADDING, MASK, BIAS, SOFT_CAP,
// DROPOUT, and ANY_SCALE for a scale that is not positive. MASK_STEP and BIAS_STEP are the strides along the keys. On
// tensor cores, Stored is u16 and HEAD is the head size rounded up to 64, 128 or 256.

// [batch, head, position, last] with a dense last dimension. Strides count elements, and are 0 where it is broadcast.
template <class T> struct Strided {
    T *data;
    i64 batch_stride, head_stride, position_stride;

    INLINE T *row(int batch, int head, int position) const {
        return data + batch * batch_stride + head * head_stride + position * position_stride;
    }
};

// The half-open range of positions from `begin` to `end`.
struct alignas(8) Span {
    i32 begin, end;
};

// The first and last keys of a batch entry that are not padding, and whether there is padding between them.
struct alignas(16) RealKeys {
    Span span;
    bool has_holes;
};

// What the backward pass needs of two adjacent queries: the softmax's log-sum-exp in base 2, and D = rowsum(dO * O).
struct alignas(16) RowTerms {
    float2 log_sum, delta;
};

struct Problem {
    // On tensor cores, their rows start at multiples of 16 bytes.
    Strided<Stored> q, k, v, out, d_out, dq, dk, dv;
    // [batch, head, query, key]. A key counts where the mask is not 0.
    Strided<const u8> mask;
    Strided<const Bias> bias;
    // [batch, head, query]: the largest score or UNATTENDED, and the logarithm of the denominator after that is subtracted.
    float2 *stats;
    // [batch, head, padded_queries / 2]
    RowTerms *terms;
    // [batch, key]: 0 for a key that is padding.
    const u8 *padding;
    // [batch]
    RealKeys *real_keys;
    // [batch, key]: the document that holds each position.
    Span *documents;
    // [batch], by `offset_stride`: the position of query 0 among the keys.
    const i64 *offsets;
    // The seed, and the position of the first random number that is set aside.
    const u64 *generator;

    i32 batch, heads, key_heads, queries, keys, size;
    // Query heads to a key head (GQA).
    i32 group;
    // The backward pass divides a group between this many blocks, so that few key heads can still fill the GPU. If it is
    // above 1, dk and dv have a head for each part, and sum_parts.cu adds those up.
    i32 parts;
    // `queries` rounded up to a multiple of TERMS_TILE.
    i32 padded_queries;
    i32 offset_stride;
    // A sliding window reaches this many positions before and after the query's own. It is at most 2^29.
    i32 reach;
    // A weight is dropped when its 16 random bits are below this. The rest are multiplied by `keep_scale`.
    u32 drop_below;
    f32 keep_scale, scale, cap;

    INLINE i32 offset(int b) const { return OFFSET ? (i32)max(-(1ll << 29), min(offsets[b * offset_stride], 1ll << 29)) : 0; }
    INLINE i64 head_index(int b, int head) const { return (i64)b * heads + head; }
    INLINE float2 &stats_at(int b, int head, int query) const { return stats[head_index(b, head) * queries + query]; }
    INLINE RowTerms *terms_at(int b, int head, int query) const {
        return terms + head_index(b, head) * (padded_queries / 2) + query / 2;
    }

    // The first of the 32 Philox blocks for the 16 x 16 square that holds this score.
    INLINE u64 first_block(int b, int head, u32 query, u32 key) const {
        const u64 square = (head_index(b, head) * divide_up(queries, 16) + query / 16) * divide_up(keys, 16) + key / 16;
        return (generator[1] + 3) / 4 + square * 32;
    }

    // The query heads that go into one head of dk and dv.
    INLINE Span heads_of(u32 part) const { return {(i32)(part * group / parts), (i32)((part + 1) * group / parts)}; }

    // The causal mask, the window, the documents and padding leave each query one span of keys, and each key one span of
    // queries. Neither end ever falls as the position rises. The two functions must be exact inverses even where a span
    // is empty, or the backward pass would wait for a tile that never comes.
    INLINE Span keys_of(int b, int query) const {
        const i32 position = query + offset(b);
        Span span = {0, keys};
        if (DOCUMENTS)
            span = position < 0 ? Span{0, 0} : position >= keys ? Span{keys, keys} : documents[(i64)b * keys + position];
        if (CAUSAL) span.end = min(span.end, position + 1);
        if (WINDOW) span = {max(span.begin, position - reach), min(span.end, position + reach + 1)};
        if (PADDING) span = {max(span.begin, real_keys[b].span.begin), min(span.end, real_keys[b].span.end)};
        return span;
    }

    INLINE Span queries_of(int b, int key) const {
        const i32 shift = offset(b);
        Span span = {0, queries};
        if (DOCUMENTS) {
            const Span document = documents[(i64)b * keys + key];
            span = {max(0, document.begin - shift), min(queries, document.end - shift)};
        }
        if (CAUSAL) span.begin = max(span.begin, key - shift);
        if (WINDOW) span = {max(span.begin, key - shift - reach), min(span.end, key - shift + reach + 1)};
        if (PADDING && key < real_keys[b].span.begin) span.end = 0;
        if (PADDING && key >= real_keys[b].span.end) span.begin = queries;
        return span;
    }

    // The tiles of TILE keys that `count` queries from `query` must visit, and the reverse. Empty if begin >= end.
    template <int TILE> INLINE Span key_tiles(int b, int query, int count) const {
        return tiles<TILE>(keys_of(b, max(query, 0)).begin, keys_of(b, min(query + count, queries) - 1).end, keys);
    }

    template <int TILE> INLINE Span query_tiles(int b, int key, int count) const {
        return tiles<TILE>(queries_of(b, key).begin, queries_of(b, min(key + count, keys) - 1).end, queries);
    }

    template <int TILE> static INLINE Span tiles(i32 begin, i32 end, i32 length) {
        if (begin >= length || end <= 0) return {0, 0};
        return {(i32)((u32)begin / TILE), (i32)divide_up(end, TILE)};
    }
};

// The argument of a kernel whose blocks each own a tile of the bias's gradient. A block computes dS again for each batch
// entry, head and query that the bias is broadcast over. So the sum has a fixed order, and no dS is ever stored.
struct BiasGradient {
    Problem problem;
    // Dense [batch, heads, queries, key]. Each of the three is 1 or the problem's own.
    f32 *d_bias;
    i32 batch, heads, queries;

    struct Corner { int matrix, query, key; };

    template <int ROWS, int KEYS> INLINE Corner corner() const {
        const u32 across = divide_up(problem.keys, KEYS), down = divide_up(queries, ROWS);
        return {(int)(blockIdx.x / across / down), (int)(blockIdx.x / across % down * ROWS), (int)(blockIdx.x % across * KEYS)};
    }

    // Calls `add(batch, head, query, key)` for each tile of scores that counts for the block's.
    template <int ROWS, int KEYS, class Add> INLINE void visit(Add add) const {
        const Corner own = corner<ROWS, KEYS>();
        for (int b = own.matrix / heads; b < problem.batch; b += batch)
            for (int query = own.query; query < problem.queries; query += divide_up(queries, ROWS) * ROWS) {
                const Span tiles = problem.key_tiles<KEYS>(b, query, ROWS);
                if (own.key < tiles.begin * KEYS || own.key >= tiles.end * KEYS) continue;
                for (int head = own.matrix % heads; head < problem.heads; head += heads) add(b, head, query, own.key);
            }
    }

    // Stores the total, which the threads have written to shared memory. A bias with one row gets the sum of its rows.
    template <int ROWS, int KEYS, class Total> INLINE void store(const Total &total) const {
        __syncthreads();
        const Corner own = corner<ROWS, KEYS>();
        const int column = threadIdx.x % KEYS;
        if (own.key + column >= problem.keys) return;
        for (int row = threadIdx.x / KEYS; row < min(ROWS, queries - own.query); row += blockDim.x / KEYS) {
            f32 value = total[row][column];
            for (int other = 1; queries == 1 && other < ROWS; other++) value += total[other][column];
            d_bias[((i64)own.matrix * queries + own.query + row) * problem.keys + own.key + column] = value;
        }
    }
};

// Scores below minus this count as hidden. As the shift of a query that attends to nothing, it makes each weight zero.
constexpr f32 UNATTENDED = 1e30f;
constexpr int TERMS_TILE = 64;
constexpr f32 LOG2_E = 1.44269504f;
