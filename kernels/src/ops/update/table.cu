// For kernels that work on many tensors at once. Each block takes one PIECE of one tensor.

struct Extent {
    u64 len;
    u32 first_block;
    // The gradient's type: 0 for f32, 1 for bf16, 2 for f16.
    u32 kind;

    INLINE u64 start_of(u32 piece) const { return (u64)(piece - first_block) * PIECE; }

    template <int N> INLINE void load_gradient(const void *gradient, u64 at, f32 (&to)[N]) const {
        if (kind == 0) load((const f32 *)gradient + at, to);
        else if (kind == 1) load((const bf16 *)gradient + at, to);
        else load((const f16 *)gradient + at, to);
    }
};

template <class Entry> struct Table {
    u64 count;
    Entry entries[CAPACITY];

    // The last entry that begins at or before `piece`, which passes over those with no elements.
    INLINE const Entry &holding(u32 piece) const {
        u32 low = 0, high = count;
        while (high - low > 1) {
            const u32 middle = (low + high) / 2;
            if (entries[middle].extent.first_block <= piece) low = middle;
            else high = middle;
        }
        return entries[low];
    }

    INLINE const Entry &own() const { return holding(blockIdx.x); }
};

template <int N> struct Width { static constexpr int VALUE = N; };

// Calls work(at, Width<N>) for this thread's share of a piece: in fours, and singly at a ragged end.
template <class Work> INLINE void for_piece(const Extent &extent, u32 piece, Work work) {
    const u64 start = extent.start_of(piece);
    if (start + PIECE <= extent.len) {
        UNROLL for (int turn = 0; turn < PIECE / THREADS / 4; turn++) work(start + (turn * THREADS + threadIdx.x) * 4, Width<4>());
        return;
    }
    const u64 whole = extent.len / 4 * 4;
    for (u64 at = start + threadIdx.x * 4; at < whole; at += THREADS * 4) work(at, Width<4>());
    if (whole + threadIdx.x < extent.len) work(whole + threadIdx.x, Width<1>());
}

template <class Work> INLINE void for_piece(const Extent &extent, Work work) { for_piece(extent, blockIdx.x, work); }
