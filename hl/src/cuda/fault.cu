// A stream's error record. `flag` is in device memory, where later kernels read it cheaply.
// `report` is in pinned host memory, where the host reads it without a copy.
struct Fault {
    unsigned *flag;
    volatile long long *report;
    long long code;

    __device__ bool is_raised() const { return *(volatile unsigned *)flag != 0; }

    // Only the first fault is kept. The values fill {0}, {1} and {2} in the code's message.
    __device__ void raise(long long first = 0, long long second = 0, long long third = 0) const {
        if (atomicCAS(flag, 0u, 1u) != 0) return;
        report[1] = first;
        report[2] = second;
        report[3] = third;
        __threadfence_system();
        report[0] = code;
    }
};
