// Updates many parameters, and refreshes their bf16 copies, in one pass; and checks such an update beforehand.
// Two MOMENTS mean AdamW, and fewer mean SGD. `mod.rs` says what makes a value LARGE, and a rate tame.

struct Entry {
    Extent extent;
    u64 position;
    const void *gradient;
    Stored *weights, *first, *second;
    union {
        bf16 *copy;
        // Weights in bf16 have no copy. If they are a shard, this is where it starts in the whole.
        u64 start;
    };
};

// For SGD, `a` is the momentum and `b` the Nesterov flag. For AdamW they are 1 - beta for each moment, and `log_a`
// and `log_b` are the logarithms of the betas.
struct Settings {
    f32 decay, a, b, log_a, log_b, epsilon, tame_rate, unused;
};

template <int N> struct Values {
    f32 gradient[N], weight[N], first[N], second[N];

    INLINE Values(const Entry &entry, u64 at) {
        entry.extent.load_gradient(entry.gradient, at, gradient);
        load(entry.weights + at, weight);
        if constexpr (MOMENTS > 0) load(entry.first + at, first);
        if constexpr (MOMENTS > 1) load(entry.second + at, second);
    }

    // A word of noise serves each element: its weight takes one half, and its moments share the other.
    INLINE void round_stochastically(u64 position, i64 count, u64 at) {
        u32 words[4];
        philox(words, SEED ^ count, (position << TENSOR_BITS) + at / 4);
        UNROLL for (int i = 0; i < N; i++) {
            const u32 word = N > 1 ? words[i] : at & 2 ? (at & 1 ? words[3] : words[2]) : (at & 1 ? words[1] : words[0]);
            weight[i] = rounded(weight[i], word);
            if constexpr (MOMENTS > 0) first[i] = rounded(first[i], word >> 16);
            if constexpr (MOMENTS > 1) second[i] = rounded(second[i], __byte_perm(word, 0, 0x0123));
        }
    }

    INLINE void move(const Settings &settings, f32 rate, f32 scale, f32 count) {
        const f32 decay = settings.decay, a = settings.a, b = settings.b;
        // 1 - beta^count, without the cancellation of computing it so.
        const f32 step = rate / -expm1f(count * settings.log_a), root_scale = rsqrtf(-expm1f(count * settings.log_b));
        UNROLL for (int i = 0; i < N; i++) {
            f32 slope = gradient[i] * scale;
            if constexpr (MOMENTS == 2) {
                first[i] += a * (slope - first[i]);
                second[i] += b * slope * slope - b * second[i];
                weight[i] = weight[i] * (1.0f - rate * decay) - step * first[i] / (sqrtf(second[i]) * root_scale + settings.epsilon);
            } else {
                if (decay != 0.0f) slope += decay * weight[i];
                if constexpr (MOMENTS == 1) {
                    first[i] = a * first[i] + slope;
                    slope = b != 0.0f ? slope + a * first[i] : first[i];
                }
                weight[i] -= rate * slope;
            }
        }
    }
};

KERNEL(THREADS) update(const __grid_constant__ Table<Entry> table, const u8 *active, const i64 *counts, const f32 *rate_at,
                       const f32 *scale_at, i64 *last_large, Settings settings) {
    const Entry &entry = table.own();
    pdl_wait();
    const f32 rate = *rate_at, scale = *scale_at;
    const i64 count = counts[entry.position];
    const bool is_active = active[entry.position];

    f32 largest = 0.0f;
    for_piece(entry.extent, [&](u64 at, auto width) {
        Values<width.VALUE> values(entry, at);
        // A small update's time goes to waiting, so all loads above start before the first is needed.
        asm volatile("" ::: "memory");
        if (!is_active) return;
        values.move(settings, rate, scale, count);
        if constexpr (sizeof(Stored) == 2) values.round_stochastically(entry.position, count, entry.start + at);
        store(entry.weights + at, values.weight);
        if constexpr (MOMENTS > 0) store(entry.first + at, values.first);
        if constexpr (MOMENTS > 1) store(entry.second + at, values.second);
        if constexpr (BF16_COPY) store(entry.copy + at, values.weight);
        if constexpr (MOMENTS > 0) UNROLL for (f32 moment : values.first) largest = fmaxf(largest, fabsf(moment));
    });
    if (largest > LARGE) last_large[entry.position] = count;
}

// Works this thread's share of a piece out without storing it. Returns the reason to refuse it, or 0.
__noinline__ __device__ i64 try_out(const Entry &entry, u32 piece, const Settings &settings, f32 rate, f32 scale, f32 count) {
    i64 reason = 0;
    for (u64 at = entry.extent.start_of(piece) + threadIdx.x; at < min(entry.extent.len, entry.extent.start_of(piece + 1)); at += THREADS) {
        Values<1> values(entry, at);
        const f32 old = values.weight[0];
        values.move(settings, rate, scale, count);
        const f32 weight = values.weight[0];
        bool is_finite = weight == old || isfinite(BF16_COPY ? (f32)bf16(weight) : weight);
        if constexpr (MOMENTS > 0) is_finite &= isfinite(values.first[0]);
        if constexpr (MOMENTS > 1) is_finite &= isfinite(values.second[0]);
        reason = max(reason, (i64)(!isfinite(values.gradient[0]) ? GRADIENT : is_finite ? 0 : OVERFLOW));
    }
    return reason;
}

// `bound_at` is null, or holds a bound on all gradients times the scale. The grid may be smaller than `pieces`.
KERNEL(THREADS) check_update(const __grid_constant__ Table<Entry> table, const u8 *used, const i64 *counts, const f32 *rate_at,
                             const f32 *scale_at, const i64 *last_large, const __grid_constant__ Settings settings,
                             const f32 *bound_at, i64 *verdict, u64 pieces) {
    // Each thread looks at one entry for the whole block.
    const u64 own_position = table.entries[min((u64)threadIdx.x, table.count - 1)].position;
    const Entry *entry = &table.own();
    pdl_wait();
    const f32 rate = *rate_at, scale = *scale_at;
    const bool is_tame = rate >= 0.0f && rate <= settings.tame_rate;
    if (bound_at) {
        const bool is_quiet = is_tame && *bound_at <= LARGE && (!used[own_position] || last_large[own_position] < counts[own_position]);
        if (__syncthreads_and(is_quiet)) return;
    }
    for (u32 piece = blockIdx.x; piece < pieces; piece += gridDim.x, entry = &table.holding(piece)) {
        const i64 count = counts[entry->position];
        const bool is_used = used[entry->position];
        bool is_safe = is_tame && last_large[entry->position] < count;
        // The type is looked at once, so that no branch lies between the loads.
        const auto scan = [&](const auto *gradient) {
            for_piece(entry->extent, piece, [&](u64 at, auto width) {
                f32 values[width.VALUE];
                load(gradient + at, values);
                UNROLL for (f32 value : values) is_safe &= fabsf(value * scale) <= LARGE;
            });
        };
        if (entry->extent.kind == 0) scan((const f32 *)entry->gradient);
        else if (entry->extent.kind == 1) scan((const bf16 *)entry->gradient);
        else scan((const f16 *)entry->gradient);
        if (__syncthreads_and(is_safe) || !is_used) continue;
        const i64 reason = try_out(*entry, piece, settings, rate, scale, count + 1);
        if (reason != 0) atomicMax(verdict, reason << 32 | ~(u32)entry->position);
    }
}
