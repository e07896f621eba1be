// What a GEMM needs beyond hopper.cuh: clusters of blocks, TMA on matrices with multicast, and a wider wgmma.

// ---- Clusters ----

// Waits for every thread of the cluster, after which the other blocks may use the barriers that this one has set up.
INLINE void sync_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Arrives at the barrier's twin in the cluster's block `rank`, which must not have exited.
INLINE void arrive_in_block(Barrier &barrier, u32 rank) {
    asm volatile("{ .reg .u32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                 :
                 : "r"(shared_address(&barrier)), "r"(rank)
                 : "memory");
}

// A named barrier, by its number and the threads that meet at it.
template <int NUMBER, int THREADS> struct NamedBarrier {
    static INLINE void sync() { asm volatile("bar.sync %0, %1;" ::"n"(NUMBER), "n"(THREADS) : "memory"); }

    // Also tells every thread whether any of them voted for it.
    static INLINE bool any(bool vote) {
        u32 result;
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
                     : "=r"(result)
                     : "r"((u32)vote), "n"(NUMBER), "n"(THREADS)
                     : "memory");
        // Unless ptxas sees that the whole warp agrees, it serialises any wgmma that follows a branch on the result.
        return __any_sync(WHOLE_WARP, result);
    }
};

// ---- TMA ----

// A TensorMap of two dimensions, whose box has rows of 128 bytes. `to` and `from` are addresses in shared memory.
struct MatrixMap : TensorMap {
    // With BLOCKS above 1, the box and its bytes go to the same places in each block of the cluster.
    template <int BLOCKS> INLINE void load(u32 to, Barrier &done, int row, int column) const {
        if constexpr (BLOCKS == 1)
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                         :
                         : "r"(to), "l"(this), "r"(shared_address(&done)), "r"(column), "r"(row)
                         : "memory");
        else
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                         " [%0], [%1, {%3, %4}], [%2], %5;"
                         :
                         : "r"(to), "l"(this), "r"(shared_address(&done)), "r"(column), "r"(row), "h"((u16)((1 << BLOCKS) - 1))
                         : "memory");
    }

    INLINE void store(u32 from, int row, int column) const {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                     :
                     : "l"(this), "r"(from), "r"(column), "r"(row)
                     : "memory");
    }

    INLINE void add(u32 from, int row, int column) const {
        asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%2, %3}], [%1];"
                     :
                     : "l"(this), "r"(from), "r"(column), "r"(row)
                     : "memory");
    }
};

// ---- wgmma ----

#define WGMMA_THIRD "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, " \
                    "%84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

// One instruction of 64 x N x 16, for an N of one to three panels. Four would need 154 registers, and ptxas holds each
// instruction to the 128 with which a block of 512 threads starts, whatever setmaxnreg gives later.
template <int N, int A_TRANSPOSED, int B_TRANSPOSED> INLINE void wide_wgmma(f32 *d, u64 a, u64 b, u32 add) {
    if constexpr (N <= 128)
        wgmma<N, A_TRANSPOSED, B_TRANSPOSED>(d, a, b, add);
    else
        asm volatile(WGMMA("m64n192k16", "%98",
                           "{" WGMMA_LOW ", " WGMMA_HIGH ", " WGMMA_THIRD "}, %96, %97, add, 1, 1, %99, %100")
                     : WGMMA_32(d, 0), WGMMA_32(d, 32), WGMMA_32(d, 64)
                     : "l"(a), "l"(b), "r"(add), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED));
}
