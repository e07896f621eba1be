// One thread runs before each NCCL call, and one after it. The counts are in pinned host memory.
struct Counts {
    unsigned long long entered, left, operation, failure;
};

extern "C" __global__ void collective_begins(Counts *counts, unsigned long long operation) {
    *(volatile unsigned long long *)&counts->operation = operation;
    __threadfence_system();
    atomicAdd(&counts->entered, 1ull);
}

// A collective ends with garbage in its result if it is aborted, or if the ranks' calls differ. `signature` is the
// largest of the ranks' signatures and the largest of their negatives. The fault keeps garbage from the weights and
// the host.
extern "C" __global__ void collective_ends(Counts *counts, const volatile int *signature, Fault fault) {
    atomicAdd(&counts->left, 1ull);
    const unsigned long long failure = *(volatile unsigned long long *)&counts->failure;
    if (failure != 0) fault.code = failure;
    if (failure != 0 || signature[0] + signature[1] != 0) fault.raise();
}
