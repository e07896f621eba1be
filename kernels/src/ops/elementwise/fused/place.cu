// Where a fused reduction's threads stand in its matrix.

constexpr int THREADS = ROWS * LANES, WARPS = (LANES + 31) / 32;

struct Params { u64 words[WORDS]; };
typedef f32 Sums[SUMS > 0 ? SUMS : 1][N];

// Starts a line on its way to the second-level cache. Unlike a load, this holds no register.
INLINE void prefetch(const void *from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// A mean's term, divided by a power of two. That is exact, and the row's sum cannot overflow.
INLINE f32 shrunk(f32 term) { return term * (1.0f / WIDTH_CEILING); }

// The mean, from the total of a row's shrunk terms. One correction rounds it as a division would, whose branch would
// keep two reductions from overlapping.
INLINE f32 per_column(f32 total) {
    constexpr f32 COUNT = (f32)WIDTH / WIDTH_CEILING, SHARE = 1.0f / COUNT;
    const f32 near = __fmul_rn(total, SHARE);
    return fabsf(near) < INF ? fmaf(fmaf(-near, COUNT, total), SHARE, near) : near;
}

// Threads past the end of the matrix read its edge and write nothing, since all must join each reduction.
struct Place {
    u32 lane, first, columns[K], round = 0;
    bool has_row = true;

    INLINE Place() : lane(threadIdx.x % LANES), first((blockIdx.x % TILES * LANES + lane) * V) {
        PIECES columns[k] = has_columns(k) ? first + k * LANES * V : 0;
    }

    INLINE bool has_columns(int k) const { return WIDTH % (LANES * V) == 0 || first + k * LANES * V < WIDTH; }
    INLINE bool has(int k) const { return has_row && has_columns(k); }
    INLINE bool leads() const { return has_row && first == 0; }

    // Combines the row's values in a fixed order, and gives all its threads the result.
    template <int ID, class Combine, class T, class Value> INLINE T reduce(T total, Value value) const {
        const Combine combine;
        EACH if (has_columns(i / V)) total = combine(total, (T)value(i));
        total = across<(LANES < 32 ? LANES : 32)>(total, combine);
        if constexpr (LANES > 32) {
            // Rounds alternate between two arrays, so that one barrier is enough.
            __shared__ T warps[2][ROWS][WARPS];
            T(&own)[WARPS] = warps[round % 2][threadIdx.x / LANES];
            if (lane % 32 == 0) own[lane / 32] = total;
            __syncthreads();
            total = own[0];
            UNROLL for (int warp = 1; warp < WARPS; warp++) total = combine(total, own[warp]);
        }
        return total;
    }
};
