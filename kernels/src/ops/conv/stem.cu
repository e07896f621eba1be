// Convolution on few channels, as an implicit GEMM with mma.sync. Such pixels are too short for vector loads, so threads
// gather their fragments element by element through the L1 cache. A warp takes 32 places of the window at a time.

#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

// The weights of a filter, in their order in memory.
constexpr int TERMS = TAPS * CHANNELS;

struct Arguments {
    const u16 *input, *second;
    void *result;
    u32 places;
};

// Bits 0 to 14 stand for the window's rows, and 15 to 29 for its columns. A term is zero at a place if they share a bit.
constexpr u32 COLUMN_BITS = 15, NO_TERM = 1u << 30;

// A place, with the bits of what lies outside the image; or a term, with the bits of its tap. Their offsets add up.
struct alignas(8) Spot {
    i32 offset;
    u32 bits;

    static INLINE Spot of_term(int term) {
        const int row = term / CHANNELS / Across::SIZE, column = term / CHANNELS % Across::SIZE;
        const int offset = (row * Down::DILATION * Across::INPUT + column * Across::DILATION) * CHANNELS + term % CHANNELS;
        return {offset, term < TERMS ? 1u << row | 1u << (COLUMN_BITS + column) : NO_TERM};
    }

    template <class Axis> static INLINE u32 outside(int start) {
        u32 bits = 0;
        EACH(tap, Axis::SIZE) bits |= (u32)((u32)(start + tap * Axis::DILATION) >= Axis::INPUT) << tap;
        return bits;
    }

    static INLINE Spot of_place(u32 index, u32 places) {
        const Place place(min(index, places - 1));
        const u32 bits = outside<Down>(place.top) | outside<Across>(place.left) << COLUMN_BITS | NO_TERM;
        return {(place.first_pixel + place.top * Across::INPUT + place.left) * CHANNELS, index < places ? bits : ~0u};
    }
};

// The window at the place of one of the warp's lanes.
struct Patch {
    const u16 *corner;
    u32 bits;

    Patch() = default;
    INLINE Patch(const u16 *input, Spot own, int lane)
        : corner(input + __shfl_sync(WHOLE_WARP, own.offset, lane)), bits(__shfl_sync(WHOLE_WARP, own.bits, lane)) {}

    // In C++, the address takes three instructions and not one.
    INLINE u32 operator[](Spot term) const {
        u32 element = 0;
        asm volatile("{ .reg .pred p; .reg .u64 at; setp.eq.u32 p, %3, 0; mad.wide.s32 at, %2, 2, %1; @p ld.global.u16 %0, [at]; }"
                     : "+r"(element)
                     : "l"(corner), "r"(term.offset), "r"(bits & term.bits));
        return element;
    }
};

// Element `which` of each of two pairs.
INLINE u32 pair_of(u32 low, u32 high, int which = 0) { return __byte_perm(low, high, which ? 0x7632 : 0x5410); }

#define STEM_KERNEL extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT)

#if !WEIGHT_GRADIENT

// Places are the rows, and a block takes TILES tiles of 8 filters. Filters are dealt out to the tiles so that a thread's
// results in RUN of them are neighbours.
constexpr int STEPS = (TERMS + 15) / 16, RUN = TILES % 4 == 0 ? 4 : TILES % 2 == 0 ? 2 : 1, SLABS = FILTERS / (8 * TILES);

// From the input and the weight.
STEM_KERNEL stem_conv(const __grid_constant__ Arguments a) {
    __shared__ Spot terms[STEPS][4][4];
    __shared__ uint2 weights[STEPS][TILES][32];
    const int first_filter = blockIdx.x % SLABS * 8 * TILES, quad = lane() / 4, member = lane() % 4;
    // A quad's loads are neighbours, which is another order of a step's terms than the instruction's.
    const auto term_of = [](int step, int member, int i) { return 16 * step + 4 * i + member; };
    for (int at = threadIdx.x; at < 16 * STEPS; at += 32 * WARPS)
        terms[at / 16][at / 4 % 4][at % 4] = Spot::of_term(term_of(at / 16, at / 4 % 4, at % 4));
    pdl_wait();
#pragma unroll 4
    for (int at = warp_index(); at < STEPS * TILES; at += WARPS) {
        const int step = at / TILES, tile = at % TILES;
        const int filter = first_filter + tile / RUN * 8 * RUN + quad / 2 * 2 * RUN + tile % RUN * 2 + quad % 2;
        u32 own[4];
        EACH(i, 4) own[i] = term_of(step, member, i) < TERMS ? a.second[filter * TERMS + term_of(step, member, i)] : 0;
        weights[step][tile][lane()] = make_uint2(pair_of(own[0], own[1]), pair_of(own[2], own[3]));
    }
    __syncthreads();

    for (u32 first = (blockIdx.x / SLABS * WARPS + warp_index()) * 32; first < a.places; first += gridDim.x / SLABS * WARPS * 32) {
        const Spot own = Spot::of_place(first + lane(), a.places);
        Patch patches[4];
        EACH(p, 4) patches[p] = Patch(a.input, own, quad + 8 * p);
        f32 sums[2][TILES][4] = {};
#pragma unroll 2
        for (int step = 0; step < STEPS; step++) {
            u32 left[2][4];
            EACH(p, 4) EACH(half, 2) {
                const Spot *two = terms[step][member] + 2 * half;
                left[p / 2][p % 2 + 2 * half] = pair_of(patches[p][two[0]], patches[p][two[1]]);
            }
            EACH(tile, TILES) {
                const uint2 right = weights[step][tile][lane()];
                EACH(slab, 2) mma_16x8(sums[slab][tile], left[slab], right.x, right.y);
            }
        }
        EACH(p, 4) EACH(run, TILES / RUN) {
            const u32 place = first + quad + 8 * p;
            f32 values[2 * RUN];
            EACH(i, 2 * RUN) values[i] = sums[p / 2][run * RUN + i / 2][p % 2 * 2 + i % 2];
            if (place < a.places) store((T *)a.result + place * FILTERS + first_filter + (4 * run + member) * 2 * RUN, values);
        }
    }
}

#else

// Filters are the rows, of which a thread reads F neighbours; and places are the inner axis. Each of ROLES warps takes
// TILES tiles of 8 terms, and the block's other warps take other places.
constexpr int SLABS = (FILTERS + 8 * F - 1) / (8 * F), TEAMS = WARPS / ROLES;

// From the input and the output's gradient, one part of the weight's gradient for each block of a slab.
STEM_KERNEL stem_conv_weight(const __grid_constant__ Arguments a) {
    const int role = warp_index() % ROLES, team = warp_index() / ROLES, quad = lane() / 4, member = lane() % 4;
    const u32 part = blockIdx.x / SLABS, first_filter = blockIdx.x % SLABS * 8 * F, filter = first_filter + quad * F;
    const u32 stride = gridDim.x / SLABS * TEAMS * 32;
    Spot terms[TILES];
    EACH(tile, TILES) terms[tile] = Spot::of_term((role * TILES + tile) * 8 + quad);
    f32 sums[F / 2][TILES][4] = {};
    pdl_wait();
    for (u32 first = (part * TEAMS + team) * 32; first < a.places; first += stride) {
        const Spot own = Spot::of_place(first + lane(), a.places);
        // Warps that share their places have too few loads in flight to keep the memory busy.
        if (ROLES > 1 && role == 0 && first + 2 * stride + lane() < a.places)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(a.second + (first + 2 * stride + lane()) * FILTERS + first_filter));
#pragma unroll 2
        for (int half = 0; half < 32; half += 16) {
            Pack<u32, F / 2> slopes[4] = {};
            Patch patches[4];
            EACH(p, 4) {
                const u32 place = first + half + 4 * p + member;
                if (place < a.places && filter < FILTERS) slopes[p] = *(const Pack<u32, F / 2> *)(a.second + place * FILTERS + filter);
                patches[p] = Patch(a.input, own, half + 4 * p + member);
            }
            u32 right[TILES][2];
            EACH(tile, TILES) EACH(i, 2) right[tile][i] = pair_of(patches[2 * i][terms[tile]], patches[2 * i + 1][terms[tile]]);
            EACH(slab, F / 2) {
                u32 left[4];
                EACH(i, 4) left[i] = pair_of(slopes[i / 2 * 2].elements[slab], slopes[i / 2 * 2 + 1].elements[slab], i % 2);
                EACH(tile, TILES) mma_16x8(sums[slab][tile], left, right[tile][0], right[tile][1]);
            }
        }
    }

    // The teams add to the block's part in turn.
    __shared__ f32 totals[8 * F * TERMS];
    for (int turn = 0; turn < TEAMS; turn++) {
        if (turn == team) EACH(slab, F / 2) EACH(tile, TILES) EACH(i, 4) {
            const int term = (role * TILES + tile) * 8 + 2 * member + i % 2, at = (quad * F + 2 * slab + i / 2) * TERMS + term;
            if (term < TERMS) totals[at] = sums[slab][tile][i] + (turn > 0 ? totals[at] : 0.0f);
        }
        __syncthreads();
    }
    f32 *to = (f32 *)a.result + ((u64)part * FILTERS + first_filter) * TERMS;
    for (int at = threadIdx.x; at < min(8 * F, FILTERS - (int)first_filter) * TERMS; at += 32 * WARPS) to[at] = totals[at];
}

#endif
