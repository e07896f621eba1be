// An expression with no reduction: one vector for each thread.

KERNEL(THREADS) elementwise(const __grid_constant__ Params p) {
    Index position = (Index)blockIdx.x * THREADS + threadIdx.x;
    Offsets at;
    at.advance<0, RANK>(p, position);
    pdl_wait();
    if (position < p.kept()) evaluate(p, at);
}
