// Finds, for each batch entry, the span of keys outside of which all is padding, so that those tiles are never visited.
// It runs once for a batch, and all layers share its result. A warp takes one entry.

struct Arguments {
    // [batch, length]
    const u8 *padding;
    RealKeys *real_keys;
    i32 length;
};

extern "C" __device__ const u32 shared_bytes = 0;

extern "C" __global__ void __launch_bounds__(32) padding_spans(const __grid_constant__ Arguments a) {
    wait_for_previous_kernel();
    i32 begin = a.length, end = 0, count = 0;
    _Pragma("unroll 16") for (int key = lane(); key < a.length; key += 32)
        if (a.padding[(i64)blockIdx.x * a.length + key]) begin = min(begin, key), end = key + 1, count++;
    begin = __reduce_min_sync(WHOLE_WARP, begin), end = __reduce_max_sync(WHOLE_WARP, end);
    count = __reduce_add_sync(WHOLE_WARP, count);
    if (lane() == 0) a.real_keys[blockIdx.x] = {{begin, end}, count < end - begin};
}
