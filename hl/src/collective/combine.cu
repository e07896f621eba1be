// Folds one rank's elements into the running result. `how` is 0 for the sum, 1 for the maximum and 2 for the minimum.

struct F16 {
    unsigned short bits;
    __device__ explicit F16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    __device__ explicit operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

struct Bf16 {
    unsigned short bits;
    __device__ explicit Bf16(float value) {
        const unsigned wide = __float_as_uint(value);
        bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    }
    __device__ explicit operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

// Elements are compared as `Wide`, and added as `Wrapping`.
template <class T, class Wide, class Wrapping>
__device__ void combine(T *to, const T *from, unsigned long long len, unsigned long long how) {
    const unsigned long long stride = (unsigned long long)gridDim.x * blockDim.x;
    for (unsigned long long at = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x; at < len; at += stride) {
        const Wide a = (Wide)to[at], b = (Wide)from[at];
        to[at] = (T)(how == 0 ? (Wide)((Wrapping)a + (Wrapping)b) : how == 1 ? max(a, b) : min(a, b));
    }
}

#define COMBINE(name, T, Wide, Wrapping)                                                                    \
    extern "C" __global__ void name(T *to, const T *from, unsigned long long len, unsigned long long how) { \
        combine<T, Wide, Wrapping>(to, from, len, how);                                                     \
    }

COMBINE(combine_f32, float, float, float)
COMBINE(combine_f16, F16, float, float)
COMBINE(combine_bf16, Bf16, float, float)
COMBINE(combine_u8, unsigned char, int, int)
COMBINE(combine_i8, signed char, int, int)
COMBINE(combine_i32, int, int, unsigned)
COMBINE(combine_i64, long long, long long, unsigned long long)
