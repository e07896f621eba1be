// Turns the boundaries of packed documents into the span of the document around each position. It runs once for a
// packing, and all layers share its result.

struct Arguments {
    // [batch, count], not falling along a row. A document starts at each; 0 and `length` are implied, and may be repeated
    // to fill a row. So cumulative lengths (cu_seqlens) serve as they are.
    const i32 *boundaries;
    // [batch, length]
    Span *documents;
    i32 batch, count, length;
};

extern "C" __device__ const u32 shared_bytes = 0;

extern "C" __global__ void __launch_bounds__(256) document_spans(const __grid_constant__ Arguments a) {
    const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    wait_for_previous_kernel();
    if (index >= (i64)a.batch * a.length) return;
    const i32 position = index % a.length, *boundaries = a.boundaries + index / a.length * a.count;
    // The span is the tightest pair of boundaries that the search met. Positions on the same side of each of those take
    // the same path, so even unsorted boundaries give a partition, on which the backward pass cannot hang.
    Span span = {0, a.length};
    for (int low = 0, high = a.count; low < high;) {
        const int middle = (low + high) / 2, boundary = boundaries[middle];
        if (boundary <= position) low = middle + 1, span.begin = max(span.begin, boundary);
        else high = middle, span.end = min(span.end, boundary);
    }
    a.documents[index] = span;
}
