// An epilogue as a kernel of its own, on products that a GEMM has stored: what fusing replaces. A block has one piece.

struct Arguments {
    Epilogue epilogue;
};
extern "C" __device__ const u32 shared_bytes = 0;

// The products are the last operands.
struct StoredProducts {
    const Place &first;

    INLINE void wait() {}
    INLINE void release() {}
    INLINE Products read(int which, int down) const {
        Products products;
        load_near(products, first, MOST_OPERANDS - PRODUCTS + which, min(first.row + down, first.epilogue.rows - 1));
        return products;
    }
};

template <class... Operands> INLINE void finish_block(const Epilogue &epilogue, Operands... operands) {
    __shared__ SumExchange exchange;
    Finisher finisher{exchange, warp_index()};
    const u32 across = divide_up(epilogue.columns, PIECE_COLUMNS);
    const Place first = finisher.first_in(epilogue, blockIdx.x / across * TILE_ROWS, blockIdx.x % across * PIECE_COLUMNS);
    load_batch(first, operands...);
    finish_piece(first, false, finisher, StoredProducts{first}, operands...);
}

KERNEL(128) separate_epilogue(const __grid_constant__ Arguments a) {
    pdl_wait();
    finish_block(a.epilogue, OPERANDS);
}
