// Sets split-K's counters to zero, since a workspace holds what the kernels before left there.

struct Arguments {
    u32 *counters;
    u64 count;
};

KERNEL(256) clear_counters(const Arguments a) {
    pdl_wait();
    for (u64 at = threadIdx.x; at < a.count; at += 256) a.counters[at] = 0;
}
