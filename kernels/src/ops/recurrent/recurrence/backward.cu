// The backward pass. A block multiplies the gradients of its own gates by their rows of the recurrent matrix. That
// gives its share of every unit's gradient, which it sends to the unit's block: less traffic than sending every gate to
// all. A round's piece is two neighbouring units of two sequences.

// Tiles of 16 units: those that a block owns, and those that a warp works out shares of.
constexpr int OWNED = WARPS / 2, TILES = BLOCKS / 2;

struct Shared {
    Mail<BLOCKS * OWNED * 32> mail;
    uint4 gates[AHEAD][THREADS], outputs[AHEAD][WARPS][8];
    float2 cells[AHEAD][THREADS];
    // The gates' gradients of two steps. A row is eight units, of one warp, gate and sequence.
    uint4 slopes[2][THREADS];
    Weights::Overflow weights;
};

CLUSTER_KERNEL recurrence_backward(const T *matrix, uint4 *kept, const T *of_outputs, const T *of_last_hidden,
                                   const T *of_last_cell, const i64 *all_lengths, T *of_gates, float *of_biases,
                                   T *of_first_hidden, T *of_first_cell, u32 steps, u64 batch) {
    Shared &shared = shared_memory<Shared>();
    const Place at(batch);
    const Reserve reserve(kept, steps);
    const bool has_output = at.has(at.lane % 8);
    const Lengths lengths(all_lengths, at);

    // Rounds count from the last step.
    const T *output = of_outputs + (has_output ? (at.first_sequence + at.lane % 8) * HIDDEN + at.first_unit : 0);
    auto prefetch = [&](u32 round) {
        u32 step = steps - 1 - round, slot = round % AHEAD;
        if (round < steps) {
            fetch(&shared.gates[slot][threadIdx.x], reserve.gates(step));
            fetch(&shared.cells[slot][threadIdx.x], reserve.cells(step));
            const T *own = output + time_of(step, steps) * batch * HIDDEN;
            if (at.lane < 8) fetch(&shared.outputs[slot][at.warp][at.lane], own, has_output);
        }
        end_fetches();
    };
    UNROLL for (int round = 0; round < AHEAD - 1; round++) prefetch(round);

    // Each block starts at another tile, so that they do not all send to the same one at once.
    auto tile = [&](int index) { return (index * WARPS + at.warp + (at.block + 1) * OWNED) % (BLOCKS * OWNED); };
    // A tile has a fragment for each two sums of each warp. Its rows are the even units and then the odd ones.
    const Weights weights(shared.weights, [&](int i) {
        u32 column = 16 * tile(i / (2 * WARPS)) + 2 * at.row;
        u32 unit = 8 * (at.block * WARPS + i / 2 % WARPS) + 2 * at.pair, words[4];
        UNROLL for (int j = 0; j < 4; j++) {
            const int sum = i % 2 * 2 + j / 2;
            const T *row = matrix + (sum * HIDDEN + unit + j % 2) * HIDDEN;
            words[j] = feeds(RECURRENT, sum) && unit < HIDDEN && column < HIDDEN ? *(const u32 *)(row + column) : 0;
        }
        return make_uint4(__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[0], words[1], 0x7632),
                          __byte_perm(words[2], words[3], 0x5410), __byte_perm(words[2], words[3], 0x7632));
    });
    float of_hidden[2], of_cell[2], biases[4] = {};
    at.read(of_last_hidden, of_hidden);
    at.read(of_last_cell, of_cell);
    float2 after = *reserve.cells(steps);
    // Whether `of_hidden` is also the gradient of the next round's hidden state.
    bool passes[2] = {true, true};
    shared.mail.open();

    // Adds the blocks' shares of a round to `of_hidden`.
    auto collect = [&](u32 round) {
        u32 own = 2 * (16 * at.warp + at.row / 2 * 4 + at.pair) + at.row % 2;
        const uint4 *pieces = shared.mail.receive(round);
        float sums[2][2] = {{of_hidden[0], of_hidden[1]}};
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            float2 share = ((const float2 *)(pieces + block * OWNED * 32))[own];
            sums[block % 2][0] += share.x;
            sums[block % 2][1] += share.y;
        }
        UNROLL for (int i = 0; i < 2; i++) of_hidden[i] = sums[0][i] + sums[1][i];
    };

    _Pragma("unroll 1") for (u32 round = 0; round < steps; round++) {
        // All that does not need the hidden state's gradient comes first, while that is on its way.
        await_fetches();
        u32 slot = round % AHEAD, words[4];
        load_matrices<true>(&shared.outputs[slot][at.warp][at.lane % 8], words);
        uint4 gates = shared.gates[slot][threadIdx.x];
        float2 before = shared.cells[slot][threadIdx.x];
        prefetch(round + AHEAD - 1);
        const u64 time = time_of(steps - 1 - round, steps);
        // The slopes of the cell along each sum and along the cell before, and that of the hidden state along the cell.
        // An LSTM's last sum moves the hidden state instead.
        float factors[4][2], forget[2], through[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const float first = unpacked_sigmoid(gates.x, i), third = unpacked<IS_GRU && IS_BF16>(gates.z, i);
            const float last = IS_GRU ? unpacked<false>(gates.w, i) : unpacked_sigmoid(gates.w, i), old = i ? before.y : before.x;
            forget[i] = unpacked_sigmoid(gates.y, i);
            factors[1][i] = (IS_GRU ? old - last : old) * forget[i] * (1.0f - forget[i]);
            if constexpr (IS_GRU) {
                factors[3][i] = (1.0f - forget[i]) * (1.0f - last * last);
                factors[2][i] = factors[3][i] * first;
                factors[0][i] = factors[2][i] * (1.0f - first) * third;
                through[i] = 1.0f;
            } else {
                const float squashed = squash(i ? after.y : after.x);
                factors[0][i] = third * first * (1.0f - first);
                factors[2][i] = first * (1.0f - third * third);
                factors[3][i] = squashed * last * (1.0f - last);
                through[i] = last * (1.0f - squashed * squashed);
            }
            of_hidden[i] = unpacked(words[0], i) + ((HAS_LENGTHS ? passes[i] : round == 0) ? of_hidden[i] : 0.0f);
            passes[i] = lengths.is_padding(i, time);
            if (passes[i]) factors[0][i] = factors[1][i] = factors[2][i] = factors[3][i] = through[i] = 0.0f, forget[i] = 1.0f;
            // This keeps the compiler from moving the work above behind the wait.
            asm volatile("" : "+f"(factors[0][i]), "+f"(factors[1][i]), "+f"(factors[2][i]), "+f"(factors[3][i]),
                         "+f"(through[i]));
        }
        after = before;

        if (round > 0) collect(round - 1);
        UNROLL for (int i = 0; i < 2; i++) of_cell[i] = fmaf(of_hidden[i], through[i], of_cell[i]);
        UNROLL for (int sum = 0; sum < 4; sum++) {
            const float *of = sum == 3 && !IS_GRU ? of_hidden : of_cell;
            float low = of[0] * factors[sum][0], high = of[1] * factors[sum][1];
            words[sum] = packed(low, high);
            biases[sum] += low + high;
        }
        UNROLL for (int i = 0; i < 2; i++) of_cell[i] *= forget[i];
        uint4 *slopes = shared.slopes[round % 2];
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     :: "r"(shared_address(slopes + threadIdx.x)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                        "r"(words[3]) : "memory");
        __syncthreads();

        u32 columns[WARPS][4];
        UNROLL for (int warp = 0; warp < WARPS; warp++)
            load_matrices<false>(slopes + 32 * warp + at.lane, columns[warp]);
        UNROLL for (int index = 0; index < TILES; index++) {
            float sums[2][4] = {};
            UNROLL for (int i = 0; i < 2 * WARPS; i++) {
                const u32 *halves = columns[i / 2] + i % 2 * 2;
                multiply(sums[i % 2], weights[index * 2 * WARPS + i], halves[0], halves[1]);
            }
            auto bits = [&](int i) { return __float_as_uint(sums[0][i] + sums[1][i]); };
            u32 place = (at.block * OWNED + tile(index) % OWNED) * 32 + at.lane;
            shared.mail.send(round, tile(index) / OWNED, place, make_uint4(bits(0), bits(1), bits(2), bits(3)));
        }
        shared.mail.expect(round);
        UNROLL for (u64 side = 0; side < SIDES; side++)
            if (at.has_piece(side))
                *(uint4 *)(of_gates + (side * steps + time) * batch * GATES * HIDDEN + at.piece()) = slopes[threadIdx.x];
    }

    UNROLL for (int i = 0; i < 2; i++) of_hidden[i] = passes[i] ? of_hidden[i] : 0.0f;
    __syncwarp();
    collect(steps - 1);
    at.write(of_first_hidden, of_hidden);
    at.write(of_first_cell, of_cell);
    UNROLL for (int sum = 0; sum < 4; sum++) {
        float total = across<4>(biases[sum], Sum());
        UNROLL for (int side = 0; side < SIDES; side++)
            if (at.pair == 0 && at.unit < HIDDEN && feeds(side, sum))
                of_biases[((at.first_sequence / 8 * SIDES + side) * GATES + gate_of(sum)) * HIDDEN + at.unit] = total;
    }
    // No block may end while another's stores are on their way.
    sync_cluster();
}
