// The forward pass. A warp multiplies its units' rows of the recurrent matrix by the whole hidden state, and sends its
// units of the next state to every block. A round's piece is one unit of all eight sequences.

struct Shared {
    Mail<UNITS> mail;
    uint4 projected[AHEAD][THREADS];
    Weights::Overflow weights;
};

// Independent sums for each of the four, so that an mma need not wait for the one before.
constexpr int CHAINS = 2;

// `kept` is null where no gradient is wanted.
CLUSTER_KERNEL recurrence_forward(const T *projected, const T *matrix, const T *input_bias, const T *hidden_bias,
                                  const T *first_hidden, const T *first_cell, const i64 *all_lengths, T *history,
                                  T *last_cell, uint4 *kept, u32 steps, u64 batch) {
    Shared &shared = shared_memory<Shared>();
    const Place at(batch);
    const Reserve reserve(kept, steps);
    const bool is_real = at.unit < HIDDEN, has_piece = at.has_piece(INPUT);
    const Lengths lengths(all_lengths, at);
    // The rows from one step to the next.
    const i64 onward = IS_REVERSED ? -batch : batch;

    const T *piece = projected + time_of(0, steps) * batch * GATES * HIDDEN + (has_piece ? at.piece() : 0);
    auto prefetch = [&](u32 step) {
        if (step < steps) fetch(&shared.projected[step % AHEAD][threadIdx.x], piece, has_piece);
        piece += onward * GATES * HIDDEN;
        end_fetches();
    };
    UNROLL for (int step = 0; step < AHEAD - 1; step++) prefetch(step);

    // Fragment i has 16 columns, of the first two sums if it is even, and else of the other two.
    const Weights weights(shared.weights, [&](int i) {
        auto word = [&](int sum, int offset) {
            int column = i / 2 * 16 + offset;
            const T *row = matrix + (sum * HIDDEN + at.unit) * HIDDEN;
            return is_real && feeds(RECURRENT, sum) && column < HIDDEN ? *(const u32 *)(row + column + 2 * at.pair) : 0;
        };
        int sum = i % 2 * 2;
        return make_uint4(word(sum, 0), word(sum + 1, 0), word(sum, 8), word(sum + 1, 8));
    });
    float bias[4], hidden[2], cell[2];
    UNROLL for (int sum = 0; sum < 4; sum++) {
        auto of = [&](const T *all, int side) {
            return is_real && feeds(side, sum) ? (float)all[gate_of(sum) * HIDDEN + at.unit] : 0.0f;
        };
        bias[sum] = of(input_bias, INPUT) + of(hidden_bias, RECURRENT);
    }
    at.read(first_hidden, hidden);
    at.read(first_cell, cell);
    shared.mail.open();

    // Sends the state from before `step`, and stores it.
    const u64 first_row = (IS_REVERSED ? steps * batch : 0) + at.first_sequence + at.row;
    u32 *output = (u32 *)(history + first_row * HIDDEN + at.first_unit) + at.pair;
    auto publish = [&](u32 step) {
        u32 own = packed(hidden[0], hidden[1]), transposed;
        if (step < steps) {
            auto of = [&](int pair) { return __shfl_sync(0xFFFFFFFF, own, pair, 4); };
            uint4 whole = make_uint4(of(0), of(1), of(2), of(3));
            UNROLL for (int first = 0; first < BLOCKS; first += 4)
                if (first + at.pair < BLOCKS) shared.mail.send(step, first + at.pair, at.unit, whole);
            __syncwarp();
            shared.mail.expect(step);
        }
        __syncwarp();
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(own));
        if (at.has(at.row)) *output = transposed;
        output += onward * (HIDDEN / 2);
        if (kept) *reserve.cells(step) = make_float2(cell[0], cell[1]);
    };
    publish(0);

    _Pragma("unroll 1") for (u32 step = 0; step < steps; step++) {
        await_fetches();
        u32 words[4];
        load_matrices<true>(&shared.projected[step % AHEAD][threadIdx.x], words);
        prefetch(step + AHEAD - 1);
        float sums[CHAINS][2][4] = {};
        UNROLL for (int i = 0; i < 8; i++) sums[0][i / 4][i % 4] = unpacked(words[i / 2], i % 2) + bias[i / 2];

        const uint4 *state = shared.mail.receive(step);
        UNROLL for (int part = 0; part < UNITS / 32; part++) {
            load_matrices<true>(state + 32 * part + at.lane, words);
            UNROLL for (int i = 4 * part; i < 4 * part + 4; i++)
                multiply(sums[i / 2 % CHAINS][i % 2], weights[i], words[i & 2], words[(i & 2) + 1]);
        }

        float gates[4][2];
        UNROLL for (int i = 0; i < 8; i++) {
            float total = sums[0][i / 4][i % 4];
            UNROLL for (int chain = 1; chain < CHAINS; chain++) total += sums[chain][i / 4][i % 4];
            if constexpr (IS_GRU) gates[i / 2][i % 2] = i / 2 < 2 ? sigmoid(total) : total;
            else gates[i / 2][i % 2] = i / 2 == 2 ? squash(total) : sigmoid(total);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            if constexpr (IS_GRU) gates[3][i] = squash(fmaf(gates[0][i], gates[2][i], gates[3][i]));
            const float added = IS_GRU ? (1.0f - gates[1][i]) * gates[3][i] : gates[0][i] * gates[2][i];
            const float next_cell = fmaf(gates[1][i], cell[i], added);
            const float next_hidden = IS_GRU ? next_cell : gates[3][i] * squash(next_cell);
            const bool is_padding = lengths.is_padding(i, time_of(step, steps));
            cell[i] = is_padding ? cell[i] : next_cell;
            hidden[i] = is_padding ? hidden[i] : next_hidden;
        }
        publish(step + 1);
        const u32 third = packed<IS_GRU && IS_BF16>(gates[2][0], gates[2][1]);
        const u32 last = IS_GRU ? packed<false>(gates[3][0], gates[3][1]) : packed_sigmoids(gates[3]);
        if (kept) *reserve.gates(step) = make_uint4(packed_sigmoids(gates[0]), packed_sigmoids(gates[1]), third, last);
    }
    at.write(last_cell, cell);
    // No block may end while another's stores are on their way.
    sync_cluster();
}
