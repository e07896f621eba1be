// Scatters with a maximum. The bits of floats are compared as integers, in a total order, so the order of the atomics
// changes nothing.

struct Arguments {
    const f32 *base, *values;
    const u64 *positions;
    i32 *largest;
    u64 len, count;
};

INLINE i32 bits_of(f32 value) { return __float_as_int(value != value ? NOT_A_NUMBER : value); }

KERNEL(256) start_maxima(const __grid_constant__ Arguments a) {
    pdl_wait();
    if (thread_index() < a.len) a.largest[thread_index()] = bits_of(a.base[thread_index()]);
}

KERNEL(256) raise_maxima(const __grid_constant__ Arguments a) {
    pdl_wait();
    if (thread_index() >= a.count) return;
    const u64 position = a.positions[thread_index()];
    const i32 bits = bits_of(a.values[thread_index()]);
    if (position >= a.len) return;
    // Unsigned, negative floats come after all others, and the largest of them first.
    if (bits >= 0) atomicMax(a.largest + position, bits);
    else atomicMin((u32 *)a.largest + position, (u32)bits);
}
