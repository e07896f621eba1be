// Adds weight times gradient to a bf16 sum. Each block of Philox rounds 8 neighbours.

INLINE f32 added(f32 sum, f32 weight, f32 gradient, const u32 (&words)[4], int i) {
    return rounded(__fadd_rn(sum, __fmul_rn(weight, gradient)), words[i / 2] >> i % 2 * 16);
}

KERNEL(THREADS) accumulate(const T *gradient, const f32 *weight_at, const i64 *step, const f32 *progress, bf16 *sum, u64 len, u64 first_block) {
    pdl_wait();
    const f32 weight = *weight_at;
    const u64 at = thread_index() * 8;
    if (at >= len || !(weight > 0.0f)) return;
    u32 words[4];
    f32 sums[8], gradients[8];
    const bool is_whole = at + 8 <= len;
    if (is_whole) load<PASSING>(sum + at, sums), load<PASSING>(gradient + at, gradients);
    philox(words, SEED ^ ((u64)*step << 32 | __float_as_uint(*progress)), first_block + thread_index());
    if (is_whole) {
        UNROLL for (int i = 0; i < 8; i++) sums[i] = added(sums[i], weight, gradients[i], words, i);
        store<PASSING>(sum + at, sums);
    } else {
        UNROLL for (int i = 0; i < 8; i++)
            if (at + i < len) sum[at + i] = added(sum[at + i], weight, gradient[at + i], words, i);
    }
}
