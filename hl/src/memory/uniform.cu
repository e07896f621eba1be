// Writes `count` uniform numbers of the sequence of `seed`, from position `offset` on.
extern "C" __global__ void uniform(float *out, unsigned long long count, unsigned long long seed,
                                   unsigned long long offset) {
    unsigned long long thread = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    Philox philox;
    for (int word = 0; word < 4; word++) {
        // Positions before `offset` wrap round, and so fail the test too.
        unsigned long long index = 4 * thread + word - offset % 4;
        if (index < count) out[index] = philox.uniform(seed, offset + index);
    }
}
