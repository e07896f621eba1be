// To and from the portable compressed form, a thread to eight elements of a row.

KERNEL(256) compress(const Bits *from, Bits *values, u8 *places, u64 len, u64 columns, Fault fault) {
    const u64 eight = thread_index(), eights = (columns + 7) / 8, row = eight / eights, left = eight % eights * 8;
    if (eight >= len) return;
    u32 bits = 0;
    UNROLL for (int first = 0; first < 8; first += GROUP) {
        Bits *to = values + eight * 4 + first / 2;
        int count = 0;
        for (int at = first; at < first + GROUP && left + at < columns; at++) {
            const Bits value = from[row * columns + left + at];
            if ((value & SIZE_BITS) == 0) continue;
            if (count == GROUP / 2) {
                fault.raise(row, left + first);
                break;
            }
            to[count++] = value;
            bits |= 1 << at;
        }
        while (count < GROUP / 2) to[count++] = 0;
    }
    places[eight] = bits;
}

KERNEL(256) expand(const Bits *values, const u8 *places, Bits *to, u64 len, u64 columns) {
    const u64 eight = thread_index(), eights = (columns + 7) / 8, row = eight / eights, left = eight % eights * 8;
    if (eight >= len) return;
    const u32 bits = places[eight];
    UNROLL for (int first = 0; first < 8; first += GROUP) {
        int count = 0;
        for (int at = first; at < first + GROUP && left + at < columns; at++) {
            const bool is_kept = (bits >> at & 1) && count < GROUP / 2;
            to[row * columns + left + at] = is_kept ? values[eight * 4 + first / 2 + count++] : 0;
        }
    }
}
