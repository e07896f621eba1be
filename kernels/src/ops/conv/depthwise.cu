// Depthwise convolution. A thread owns V channels of a strip that is WIDE pixels wide, and walks down it. The weights
// and the rows that the window still reaches stay in registers, so a pixel is loaded once for all its taps.
//
// A block has SIDE threads along the channels for each of its STACKED strips. With SPREADS, the walk is the transposed
// one, which gives the input's gradient.

#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

constexpr int BLOCK = SIDE * STACKED, OWN_WEIGHTS = V * TAPS, BLOCK_WEIGHTS = SIDE * OWN_WEIGHTS;
constexpr int SLABS = (CHANNELS / V + SIDE - 1) / SIDE;

INLINE constexpr int floor_of(int top, int bottom) { return top >= 0 ? top / bottom : -((bottom - 1 - top) / bottom); }
INLINE constexpr int ceiling_of(int top, int bottom) { return -floor_of(-top, bottom); }

// Along one axis, a tap joins the positions for which `from * UP + PADDING == to * DOWN + tap * DILATION`. The
// transposed walk counts its taps backwards.
template <class Axis> struct Walk {
    static constexpr int UP = SPREADS ? Axis::STRIDE : 1, DOWN = SPREADS ? 1 : Axis::STRIDE;
    static constexpr int REACH = (Axis::SIZE - 1) * Axis::DILATION, PADDING = SPREADS ? REACH - Axis::PADDING : Axis::PADDING;
    static constexpr int FROM = SPREADS ? Axis::OUTPUT : Axis::INPUT, TO = SPREADS ? Axis::INPUT : Axis::OUTPUT;
};
typedef Walk<Down> Y;
typedef Walk<Across> X;

// Step `t` reads DOWN rows from `t * DOWN - FROM_SHIFT` on. They meet the LIVE rows from `t * UP - TO_SHIFT` on, and
// complete the first UP of those. From step STEPS on there is nothing to read.
constexpr int LIVE = Y::REACH / Y::DOWN + 1 > Y::UP ? Y::REACH / Y::DOWN + 1 : Y::UP;
constexpr int FROM_SHIFT = SPREADS ? 0 : Y::PADDING, TO_SHIFT = SPREADS ? Y::REACH - Y::PADDING : Y::REACH / Y::DOWN;
constexpr int STEPS = ceiling_of(Y::FROM + FROM_SHIFT, Y::DOWN);

// Strip `s` reads SPAN columns from `s * PITCH + LEFT` on.
constexpr int STRIPS = ceiling_of(X::TO, WIDE), PITCH = WIDE * X::DOWN / X::UP, LEFT = ceiling_of(-X::PADDING, X::UP);
constexpr int SPAN = floor_of((WIDE - 1) * X::DOWN + X::REACH - X::PADDING, X::UP) - LEFT + 1;

struct Arguments {
    const T *first, *second;
    void *result;
    // A unit is one strip of a band of `band` rows, or for the weight's gradient steps.
    u32 units, bands, band;
};

// V elements as they were loaded. In whole registers, they are widened with one instruction each.
struct Piece {
    static constexpr int WORDS = (V * sizeof(T) + 3) / 4;
    u32 words[WORDS];

    INLINE void read(const T *from) {
        if constexpr (V * sizeof(T) == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(words[0]) : "l"(from));
        else load((const u32 *)from, words);
    }

    INLINE f32 operator[](int v) const { return sizeof(T) == 4 ? __uint_as_float(words[v % WORDS]) : widen(words[v / 2], v % 2); }
};

// Where a thread stands in a unit.
struct Unit {
    int strip, band;
    Index image;

    INLINE Unit(u32 unit, u32 bands) : strip(unit % STRIPS), band(unit / STRIPS % bands), image(unit / STRIPS / bands) {}

    // Whether the column at `strip * pitch + offset` is one of `count`. For most offsets, that is known when compiling.
    INLINE bool has(int offset, int pitch, int count) const {
        const int least = ceiling_of(-offset, pitch), end = ceiling_of(count - offset, pitch);
        return (least <= 0 || strip >= least) && (end >= STRIPS || strip < end);
    }

    // Reads N columns of `row`, and zeros outside images of HEIGHT x WIDTH.
    template <int HEIGHT, int WIDTH, int N>
    INLINE void read(const T *from, int row, bool is_inside, int pitch, int left, Piece (&to)[N]) const {
        from += ((image * HEIGHT + row) * WIDTH + strip * pitch) * CHANNELS;
        // Hidden from the compiler, which would give each column an address of its own and not a constant offset.
        asm("" : "+l"(from));
        __builtin_assume(__isGlobal(from));
        EACH(i, N) {
            to[i] = {};
            if (is_inside && has(left + i, pitch, WIDTH)) to[i].read(from + (left + i) * CHANNELS);
        }
    }

    // Reads the rows of a step. One beyond the last reads that again.
    INLINE void read_step(const T *from, int step, Piece (&to)[Y::DOWN][SPAN]) const {
        EACH(j, Y::DOWN) {
            const int row = min(step, STEPS - 1) * Y::DOWN + j - FROM_SHIFT;
            read<Y::FROM, X::FROM>(from, row, Y::DOWN == 1 || (u32)row < Y::FROM, PITCH, LEFT, to[j]);
        }
    }
};

template <int N> INLINE void unpack(const Piece (&from)[N], f32 (&to)[N][V]) {
    EACH(i, N) EACH(v, V) to[i][v] = from[i][v];
}

// Calls `meet(row read, column read, live row, column of the strip, tap)` for each product of a step.
template <class Meet> INLINE void each_product(Meet meet) {
    EACH(j, Y::DOWN) EACH(live, LIVE) {
        const int down = Y::REACH / Y::DOWN * Y::DOWN + j - live * Y::DOWN;
        if (down < 0 || down > Y::REACH || down % Down::DILATION != 0) continue;
        EACH(across, Across::SIZE) EACH(column, WIDE) {
            const int spread = column * X::DOWN + across * Across::DILATION - X::PADDING;
            const bool is_padding = STRIPS == 1 && (spread < 0 || spread / X::UP >= X::FROM);
            const int tap = down / Down::DILATION * Across::SIZE + across;
            if (spread % X::UP == 0 && !is_padding) meet(j, spread / X::UP - LEFT, live, column, SPREADS ? TAPS - 1 - tap : tap);
        }
    }
}

#define DEPTHWISE_KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT)

#if !WEIGHT_GRADIENT

// From images and the weight.
DEPTHWISE_KERNEL depthwise_conv(const __grid_constant__ Arguments a) {
    const u32 slab = blockIdx.x % SLABS, side = threadIdx.x % SIDE, index = blockIdx.x / SLABS * STACKED + threadIdx.x / SIDE;
    const Index channel = (slab * SIDE + side) * V;
    const bool is_real = index < a.units && channel < CHANNELS;
    const Unit unit(is_real ? index : 0, a.bands);
    const int top = unit.band * a.band, bottom = min(top + (int)a.band, Y::TO);
    const int end = min(ceiling_of(bottom + TO_SHIFT, Y::UP), STEPS);
    int step = min(SPREADS ? max(top - Y::PADDING, 0) / Y::UP : max(top, Y::PADDING / Y::DOWN), end);
    const T *from = a.first + (is_real ? channel : 0);
    pdl_wait();
    Piece next[Y::DOWN][SPAN];
    unit.read_step(from, step, next);

    // A channel's taps are neighbours in memory, so a warp's loads would be scattered.
    __shared__ f32 staged[BLOCK_WEIGHTS];
    EACH(turn, ceiling_of(BLOCK_WEIGHTS, BLOCK)) {
        const Index at = turn * BLOCK + threadIdx.x, weight = slab * BLOCK_WEIGHTS + at;
        if (at < BLOCK_WEIGHTS && weight < CHANNELS * TAPS) staged[at] = a.second[weight];
    }
    __syncthreads();
    if (!is_real) return;
    f32 weights[V][TAPS], sums[LIVE][WIDE][V] = {};
    EACH(v, V) EACH(tap, TAPS) weights[v][tap] = staged[side * OWN_WEIGHTS + v * TAPS + tap];

    const auto write = [&](int row, const f32 (&values)[WIDE][V]) {
        T *to = (T *)a.result + ((unit.image * Y::TO + row) * X::TO + unit.strip * WIDE) * CHANNELS + channel;
        EACH(i, WIDE) if (row >= top && row < bottom && unit.has(i, WIDE, X::TO)) store(to + i * CHANNELS, values[i]);
    };
#pragma unroll 1
    for (; step < end; step++) {
        f32 values[Y::DOWN][SPAN][V];
        EACH(j, Y::DOWN) unpack(next[j], values[j]);
        unit.read_step(from, step + 1, next);
        each_product([&](int j, int i, int live, int column, int tap) {
            EACH(v, V) sums[live][column][v] = fmaf(values[j][i][v], weights[v][tap], sums[live][column][v]);
        });
        EACH(live, Y::UP) write(step * Y::UP - TO_SHIFT + live, sums[live]);
        EACH(live, LIVE) EACH(i, WIDE) EACH(v, V) sums[live][i][v] = live + Y::UP < LIVE ? sums[live + Y::UP][i][v] : 0.0f;
    }
    // The rows that reach into the padding below. The last of `sums` are zeros by now.
    EACH(live, Y::TO - (STEPS * Y::UP - TO_SHIFT)) write(end * Y::UP - TO_SHIFT + live, sums[live < LIVE ? live : LIVE - 1]);
}

#else

// From the input and the output's gradient, one part of the weight's gradient for each block of a slab.
DEPTHWISE_KERNEL depthwise_conv_weight(const __grid_constant__ Arguments a) {
    const u32 slab = blockIdx.x % SLABS, part = blockIdx.x / SLABS;
    const Index channel = (slab * SIDE + threadIdx.x % SIDE) * V;
    f32 sums[V][TAPS] = {};
    pdl_wait();
    for (u32 index = part * STACKED + threadIdx.x / SIDE; index < a.units && channel < CHANNELS; index += gridDim.x / SLABS * STACKED) {
        const Unit unit(index, a.bands);
        const int first = Y::PADDING / Y::DOWN + unit.band * a.band, end = min(first + (int)a.band, STEPS);
        const auto read_slopes = [&](int row, Piece (&to)[WIDE]) {
            unit.read<Y::TO, X::TO>(a.second + channel, row, (u32)row < Y::TO, WIDE, 0, to);
        };
        Piece next[Y::DOWN][SPAN], next_slopes[WIDE];
        f32 slopes[LIVE][WIDE][V];
        unit.read_step(a.first + channel, first, next);
        EACH(live, LIVE) {
            read_slopes(first - TO_SHIFT + live, next_slopes);
            if (live + 1 < LIVE) unpack(next_slopes, slopes[live]);
        }
        // Two steps at a time halve the moves that shift the rows.
#pragma unroll 2
        for (int step = first; step < end; step++) {
            f32 values[Y::DOWN][SPAN][V];
            EACH(j, Y::DOWN) unpack(next[j], values[j]);
            unpack(next_slopes, slopes[LIVE - 1]);
            unit.read_step(a.first + channel, step + 1, next);
            read_slopes(step + 1, next_slopes);
            each_product([&](int j, int i, int live, int column, int tap) {
                EACH(v, V) sums[v][tap] = fmaf(values[j][i][v], slopes[live][column][v], sums[v][tap]);
            });
            EACH(live, LIVE - 1) EACH(i, WIDE) EACH(v, V) slopes[live][i][v] = slopes[live + 1][i][v];
        }
    }

    __shared__ f32 all[STACKED * BLOCK_WEIGHTS];
    EACH(v, V) EACH(tap, TAPS) all[threadIdx.x * OWN_WEIGHTS + v * TAPS + tap] = sums[v][tap];
    __syncthreads();
    f32 *to = (f32 *)a.result + (u64)part * CHANNELS * TAPS;
    EACH(turn, ceiling_of(BLOCK_WEIGHTS, BLOCK)) {
        const Index at = turn * BLOCK + threadIdx.x, weight = slab * BLOCK_WEIGHTS + at;
        if (at >= BLOCK_WEIGHTS || weight >= CHANNELS * TAPS) break;
        f32 total = 0.0f;
        EACH(stacked, STACKED) total += all[stacked * BLOCK_WEIGHTS + at];
        to[weight] = total;
    }
}

#endif
