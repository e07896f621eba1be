// What every attention kernel is told, and which keys a query may attend to.
//
// HEAD is the head size rounded up to 64, 128 or 256. Each of these is 0 or 1, and costs nothing at 0:
// CAUSAL, WINDOW, OFFSET, DOCUMENTS, PADDING, MASK, BIAS, BIAS_F32, SOFT_CAP, DROPOUT, and ANY_SCALE for a scale that
// is not positive.

// [batch, head, position, last] with a dense last dimension. Strides count elements, and are 0 where it is broadcast.
template <class T> struct Strided {
    T *data;
    i64 batch_stride, head_stride, position_stride;

    INLINE T *row(int batch, int head, int position) const {
        return data + batch * batch_stride + head * head_stride + position * position_stride;
    }
};

// Stores a warp's 16 positions from `first` on, out of `length`, and their columns from `column` on, out of `size`.
template <int COLUMNS>
INLINE void store_slab(const Accumulator<COLUMNS> &from, const Strided<u16> &to, int batch, int head, int first, int length,
                       int column, int size) {
    u16 *rows[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const int position = first + thread_row(half);
        rows[half] = position < length ? to.row(batch, head, position) + column : nullptr;
    }
    store_rows(from, rows, size - column);
}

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

#if BIAS_F32
typedef f32 Bias;
#else
typedef u16 Bias;
#endif

struct Problem {
    // Their rows start at multiples of 16 bytes.
    Strided<u16> q, k, v, out, d_out, dq, dk, dv;
    // [batch, head, query, key]. A key counts where the mask is not 0.
    Strided<const u8> mask;
    Strided<const Bias> bias;
    // [batch, head, query]: the natural logarithm of the softmax's denominator, or UNATTENDED.
    f32 *stats;
    // [batch, head, padded_queries / 2]
    RowTerms *terms;
    // [batch, key]: 0 for a key that is padding.
    const u8 *padding;
    // [batch]
    const RealKeys *real_keys;
    // [batch, key]: the document that holds each position.
    const Span *documents;
    // [batch], by `offset_stride`: the position of query 0 among the keys.
    const i32 *offsets;
    // The seed, and the index of the first Philox block to use.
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
    // A sliding window reaches this many positions before and after the query's own. Each is at most 2^30.
    i32 before, after;
    // A weight is dropped when its 16 random bits are below this. The rest are multiplied by `keep_scale`.
    u32 drop_below;
    f32 keep_scale, scale, cap;

    INLINE i32 offset(int b) const { return OFFSET ? offsets[b * offset_stride] : 0; }
    INLINE i64 head_index(int b, int head) const { return (i64)b * heads + head; }
    INLINE RowTerms *terms_at(int b, int head, int query) const {
        return terms + head_index(b, head) * (padded_queries / 2) + query / 2;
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
        if (WINDOW) span = {max(span.begin, position - before), min(span.end, position + after + 1)};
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
        if (WINDOW) span = {max(span.begin, key - shift - after), min(span.end, key - shift + before + 1)};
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

// The statistic of a query that attends to nothing. It makes each of that query's weights zero.
constexpr f32 UNATTENDED = 1e30f;
constexpr int TERMS_TILE = 64;
constexpr f32 LOG2_E = 1.44269504f, LN_2 = 0.693147181f;
