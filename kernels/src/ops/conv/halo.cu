// 3 x 3 convolution with stride 1 on a Hopper. TMA loads a tile of 8 x ROWS pixels once, with its halo, and wgmma reads
// each tap's operand from that at an offset. This works as the swizzle follows the bits of the address: an operand may
// start at any pixel, and its groups of 8 may be any number of pixels apart.
//
// Sizes count panels of 64 channels. With BACKWARD the taps are flipped, which gives the input's gradient.

#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

constexpr int WIDE = 8, PITCH = WIDE + 2, PIXEL_BYTES = 2 * PANEL;
constexpr int TILES_ACROSS = (WIDTH + WIDE - 1) / WIDE, TILES_DOWN = (HEIGHT + ROWS - 1) / ROWS;
typedef Tile<(ROWS + 2) * PITCH, PANEL> Halo;

struct Arguments {
    TensorMap images, second;
    void *result;
    u32 tiles;
};

// Where a tile lies in the result.
struct Corner {
    int x, y, image;

    INLINE Corner(u32 tile) : x(tile % TILES_ACROSS * WIDE), y(tile / TILES_ACROSS % TILES_DOWN * ROWS), image(tile / TILES_ACROSS / TILES_DOWN) {}

    INLINE void load_halo(const TensorMap &map, Halo &to, Barrier &done, int panel) const {
        map.load_panel(shared_address(&to), done, panel * PANEL, x - PADDING_ACROSS, y - PADDING_DOWN, image);
    }
};

// The descriptor of the pixels from `(row, column)` on, 8 of each row. A transposed operand's next panel is the next column.
INLINE u64 pixels_from(const Halo &halo, int row, int column, int channel) {
    constexpr u64 STEPS = 1ull << 62 | (u64)(PITCH * PIXEL_BYTES / 16) << 32;
    return STEPS | (SharedOperand<false, PIXEL_BYTES>(shared_address(&halo)).low + ((row * PITCH + column) * PIXEL_BYTES + 2 * channel) / 16);
}

#define HALO_KERNEL extern "C" __global__ void __launch_bounds__(GROUPS * WARPGROUP + 32, 1)

#if !WEIGHT_GRADIENT

// A block keeps the weights of one of the result's TO panels, which are the matmul's rows. Its two warpgroups take turns
// at the tiles.
constexpr int GROUPS = 2;

struct Shared {
    Tile<PANEL, PANEL> weights[FROM][9];
    Halo halos[STAGES];
    Pipeline<STAGES> ring;
    Barrier has_weights[FROM];
};

INLINE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// From images and the weight.
HALO_KERNEL halo_conv(const __grid_constant__ Arguments a) {
    Shared &s = shared_as<Shared>();
    const u32 own = blockIdx.x % TO, first = blockIdx.x / TO, stride = gridDim.x / TO, count = divide_up(a.tiles - first, stride);
    const int group = warp_index() / 4;
    if (threadIdx.x == 0) {
        a.images.prefetch(), a.second.prefetch();
        s.ring.init(1, WARPGROUP);
        EACH(panel, FROM) s.has_weights[panel].init(1);
        fence_async_shared();
    }
    __syncthreads();
    pdl_wait();
    if (group == GROUPS) {
        if (!elect_one()) return;
        for (u32 use = 0; use < count * FROM; use++) {
            Barrier &filled = s.ring.acquire(use);
            filled.arrive_expecting(sizeof(Halo::elements));
            Corner(first + use / FROM * stride).load_halo(a.images, s.halos[use % STAGES], filled, use % FROM);
            if (use >= FROM) continue;
            s.has_weights[use].arrive_expecting(sizeof(s.weights[0]));
            EACH(tap, 9) a.second.load_panel(shared_address(&s.weights[use][BACKWARD ? 8 - tap : tap]), s.has_weights[use],
                                             (BACKWARD ? own : use) * PANEL, (BACKWARD ? use : own) * PANEL, tap, 0);
        }
        return;
    }

    const PingPong<GROUPS> turns(group);
    for (u32 index = group; index < divide_up(count, GROUPS) * GROUPS; index += GROUPS) {
        turns.wait();
        if (index >= count) {
            turns.pass();
            break;
        }
        Accumulator<WIDE * ROWS> sums;
        EACH(panel, FROM) {
            const u32 use = index * FROM + panel;
            s.ring.wait(use);
            if (index < GROUPS) s.has_weights[panel].wait(0);
            wgmma_fence();
            EACH(tap, 9) EACH(k, PANEL / 16) {
                const SharedOperand<BACKWARD, sizeof(s.weights[0][0])> weights(shared_address(&s.weights[panel][tap]));
                wgmma<WIDE * ROWS, BACKWARD, 0>(sums.at, weights.descriptor(16 * k), pixels_from(s.halos[use % STAGES], tap / 3, tap % 3, 16 * k),
                                                panel + tap + k > 0);
                if (panel > 0 && tap == 0 && k == PANEL / 16 - 1) {
                    wgmma_commit();
                    wait_matmuls<1>();
                    s.ring.release(use - 1);
                }
            }
            wgmma_commit();
        }
        turns.pass();
        wait_matmuls<0>(sums);
        s.ring.release(index * FROM + FROM - 1);

        // A warp has 16 channels of each pixel. Lanes trade them so that a quad writes one pixel's whole sector.
        const Corner corner(first + index * stride);
        const bool odd = lane() % 2;
        const int x = corner.x + lane() / 4, channel = own * PANEL + warp_index() % 4 * 16 + (odd ? 8 : 0) + lane() % 4 / 2 * 4;
        u16 *to = (u16 *)a.result + (((u64)corner.image * HEIGHT + corner.y) * WIDTH + x) * (TO * PANEL) + channel;
        EACH(row, ROWS) {
            const f32 *values = sums.at + 4 * row;
            const u32 low = transposed(pack(values[0], values[1])), high = transposed(pack(values[2], values[3]));
            const u32 traded = __shfl_xor_sync(WHOLE_WARP, odd ? low : high, 1);
            if (x < WIDTH && corner.y + row < HEIGHT)
                *(uint2 *)(to + (u64)row * WIDTH * TO * PANEL) = odd ? make_uint2(traded, high) : make_uint2(low, traded);
        }
    }
    turns.finish();
}

#else

// A block sums one of TO panels of filters by one of FROM panels of channels, over its share of the tiles. Each warpgroup
// has a row of taps.
constexpr int GROUPS = 3;

struct Shared {
    Halo halos[STAGES];
    Tile<ROWS * WIDE, PANEL> slopes[STAGES];
    Pipeline<STAGES> ring;
};

// From the input and the output's gradient, one part of the weight's gradient for each share.
HALO_KERNEL halo_conv_weight(const __grid_constant__ Arguments a) {
    Shared &s = shared_as<Shared>();
    const u32 from = blockIdx.x % FROM, own = blockIdx.x / FROM % TO, part = blockIdx.x / (FROM * TO), stride = gridDim.x / (FROM * TO);
    const u32 count = divide_up(a.tiles - part, stride);
    const int group = warp_index() / 4;
    if (threadIdx.x == 0) {
        a.images.prefetch(), a.second.prefetch();
        s.ring.init(1, GROUPS * WARPGROUP);
        fence_async_shared();
    }
    __syncthreads();
    pdl_wait();
    if (group == GROUPS) {
        if (!elect_one()) return;
        for (u32 use = 0; use < count; use++) {
            const Corner corner(part + use * stride);
            Barrier &filled = s.ring.acquire(use);
            filled.arrive_expecting(sizeof(Halo::elements) + sizeof(s.slopes[0]));
            corner.load_halo(a.images, s.halos[use % STAGES], filled, from);
            a.second.load_panel(shared_address(&s.slopes[use % STAGES]), filled, own * PANEL, corner.x, corner.y, corner.image);
        }
        return;
    }

    Accumulator<3 * PANEL> sums;
    sums.fill(0.0f);
    pin(sums);
    for (u32 use = 0; use < count; use++) {
        s.ring.wait(use);
        wgmma_fence();
        EACH(pair, ROWS / 2)
            wgmma<3 * PANEL, 1, 1>(sums.at, mn_major(s.slopes[use % STAGES]).descriptor(16 * pair),
                                   pixels_from(s.halos[use % STAGES], 2 * pair + group, 0, 0), true);
        wgmma_commit();
        wait_matmuls<1>();
        if (use > 0) s.ring.release(use - 1);
    }
    wait_matmuls<0>(sums);
    EACH(i, sums.COUNT / 2) {
        const u32 filter = own * PANEL + warp_index() % 4 * 16 + thread_row(half_of(2 * i)), column = column_of(2 * i);
        const u64 tap = ((u64)part * TO * PANEL + filter) * 9 + group * 3 + column / PANEL;
        *(float2 *)((f32 *)a.result + (tap * FROM + from) * PANEL + column % PANEL + thread_column()) = make_float2(sums.at[2 * i], sums.at[2 * i + 1]);
    }
}

#endif
