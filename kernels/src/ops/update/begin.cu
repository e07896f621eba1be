// One block decides whether this update goes ahead, and counts it. A verdict has its reason above its low word,
// which is the complement of a parameter's position. The last reason is the loss.

struct Faults {
    Fault each[REASONS];
};

KERNEL(256) begin_update(const f32 *loss, const u8 *used, i64 *step, i64 *counts, i64 *verdict, u8 *active, u64 len,
                         const __grid_constant__ Faults faults) {
    __shared__ bool proceed;
    pdl_wait();
    // All loads start together, since this kernel's time goes to waiting for them.
    const bool is_first_used = threadIdx.x < len && used[threadIdx.x];
    const i64 first_count = threadIdx.x < len ? counts[threadIdx.x] : 0;
    if (threadIdx.x == 0) {
        const i64 found = *verdict, done = *step;
        const bool is_faulted = faults.each[0].is_raised();
        const int reason = isfinite(*loss) ? found >> 32 : REASONS;
        if (reason != 0) faults.each[reason - 1].raise(done + 1, ~(u32)found);
        proceed = reason == 0 && !is_faulted;
        *step = done + proceed;
        *verdict = 0;
    }
    __syncthreads();
    for (u64 index = threadIdx.x; index < len; index += blockDim.x) {
        const bool is_first = index == threadIdx.x, is_active = proceed && (is_first ? is_first_used : used[index]);
        active[index] = is_active;
        counts[index] = (is_first ? first_count : counts[index]) + is_active;
    }
}
