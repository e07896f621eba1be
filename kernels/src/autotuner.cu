// Makes the data of a trial, and boils its result down to one word.

INLINE u64 mixed(u64 bits) {
    bits = (bits ^ bits >> 31) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 29) * 0xBF58476D1CE4E5B9ull;
    return bits ^ bits >> 32;
}

// Sizes that spread over eight octaves make sums inexact, so that their order shows in the result.
KERNEL(256) fill(T *to, u64 len, u64 seed) {
    for (u64 at = thread_index(); at < len; at += (u64)gridDim.x * blockDim.x) {
        const u64 bits = mixed(mixed(seed) + at);
        to[at] = (T)((f32)(i32)bits * 0x1p-31f / (1 << (bits >> 61)));
    }
}

// The order of an integer sum does not matter.
KERNEL(256) digest(const u16 *from, u64 len, u64 *total) {
    u64 own = 0;
    for (u64 at = thread_index(); at < len; at += (u64)gridDim.x * blockDim.x) own += mixed(at << 16 | from[at]);
    own = across<256>(own, Sum());
    if (threadIdx.x == 0) atomicAdd(total, own);
}
