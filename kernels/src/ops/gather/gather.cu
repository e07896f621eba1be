// Each thread copies one aligned piece of BYTES. `width` and `stride` count such pieces.

typedef Word<BYTES>::Type Piece;

KERNEL(256) gather(const Piece *table, const i64 *indices, Piece *out, u64 count, u64 rows, u64 width, u64 stride, Fault fault) {
    u64 thread = thread_index();
    if (thread >= count * width) return;
    u64 position = thread / width, column = thread - position * width;
    i64 index = indices[position];
    Piece piece = {};
    if ((u64)index < rows) piece = table[index * stride + column];
    else if (column == 0) fault.raise(position, index, rows);
    out[thread] = piece;
}
