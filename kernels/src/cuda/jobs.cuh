// One launch for up to JOBS jobs of one kind, each of which is too small to fill a GPU. JOBS is a power of two.

template <class Job> struct Jobs {
    u64 first_blocks[JOBS];
    Job all[JOBS];

    // The job of this block, and the block's number within that.
    INLINE const Job &own(u32 &block) const {
        u32 which = 0;
        UNROLL for (u32 gap = JOBS / 2; gap > 0; gap /= 2) which += first_blocks[which + gap] <= blockIdx.x ? gap : 0;
        block = blockIdx.x - first_blocks[which];
        return all[which];
    }
};
