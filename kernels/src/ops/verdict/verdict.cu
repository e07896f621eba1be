KERNEL(1) verdict(const i64 *position, f32 *out, Fault fault) {
    *out = *position == NONE ? 0.0f : NOT_A_NUMBER;
    if (*position != NONE) fault.raise(*position);
}
