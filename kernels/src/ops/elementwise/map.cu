// An expression with no reduction: one vector for each thread.

KERNEL(THREADS) elementwise(const __grid_constant__ Params p) {
    Index position = (Index)blockIdx.x * THREADS + threadIdx.x;
    pdl_wait();
    if (position >= p.kept()) return;
    Offsets at;
    at.advance<0, RANK>(p, position);
    evaluate(p, at);
}
