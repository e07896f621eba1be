// Several copies in one launch, one for each blockIdx.y. A length of all ones stores `from` itself.

struct Transfers {
    struct { u64 from, to, len; } each[COUNT];
};

template <class T> INLINE void copy(u64 from, u64 to, u64 len) {
    for (u64 at = thread_index(); at < len / sizeof(T); at += (u64)gridDim.x * blockDim.x) ((T *)to)[at] = ((const T *)from)[at];
}

KERNEL(256) transfer(const __grid_constant__ Transfers transfers) {
    const auto [from, to, len] = transfers.each[blockIdx.y];
    pdl_wait();
    if (len == ~0ull) {
        if (thread_index() == 0) *(u64 *)to = from;
    } else if ((from | len) % 16 == 0) {
        copy<uint4>(from, to, len);
    } else if ((from | len) % 4 == 0) {
        copy<u32>(from, to, len);
    } else {
        copy<u8>(from, to, len);
    }
}
