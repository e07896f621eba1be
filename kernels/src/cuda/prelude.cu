// Element types and helpers for every kernel. NVRTC has no headers, so none are used.

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define INF __int_as_float(0x7F800000)
#define NOT_A_NUMBER __int_as_float(0x7FC00000)

// The narrow types convert to and from float by themselves.
struct bf16 {
    u16 bits;
    bf16() = default;
    INLINE bf16(float value) {
#if __CUDA_ARCH__ >= 800
        // The paired form runs on faster units than the single one.
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
        bits = (u16)pair;
#else
        u32 whole = __float_as_uint(value);
        bits = value != value ? 0x7FC0 : (whole + 0x7FFF + (whole >> 16 & 1)) >> 16;
#endif
    }
    INLINE operator float() const { return __uint_as_float((u32)bits << 16); }
};

struct f16 {
    u16 bits;
    f16() = default;
    INLINE f16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    INLINE operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

// A boolean, which arithmetic sees as 0 or 1.
struct flag {
    u8 bits;
    flag() = default;
    INLINE flag(float value) : bits(value != 0.0f) {}
    INLINE operator float() const { return bits != 0 ? 1.0f : 0.0f; }
};

template <int BYTES> struct Word { typedef uint4 Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<4> { typedef u32 Type; };
template <> struct Word<2> { typedef u16 Type; };
template <> struct Word<1> { typedef u8 Type; };

// N elements, as the fewest and widest words that hold them.
template <class T, int N> union Pack {
    typedef typename Word<sizeof(T) * N>::Type Type;
    static constexpr int WORDS = sizeof(T) * N / sizeof(Type);
    Type words[WORDS];
    T elements[N];
};

// Memory that is read or written as PASSING will not be needed again soon, and is the first to leave the cache.
constexpr bool PASSING = true;

template <class T, class Wide, int N> INLINE void widen(const Pack<T, N> &from, Wide (&to)[N]) {
    UNROLL for (int i = 0; i < N; i++) to[i] = (Wide)from.elements[i];
}

// From whole words, each takes one instruction.
template <int N> INLINE void widen(const Pack<bf16, N> &from, f32 (&to)[N]) {
    if constexpr (N == 1) to[0] = from.elements[0];
    else UNROLL for (int i = 0; i < N; i += 2) {
        const u32 pair = ((const u32 *)from.words)[i / 2];
        to[i] = __uint_as_float(pair << 16), to[i + 1] = __uint_as_float(pair & 0xFFFF0000);
    }
}

// Reads N elements from an address that is aligned to their size, or to 16 bytes if that is less.
template <bool IS_PASSING = false, class T, class Wide, int N> INLINE void load(const T *from, Wide (&to)[N]) {
    Pack<T, N> pack;
    UNROLL for (int i = 0; i < pack.WORDS; i++) {
        const auto *word = (const typename Pack<T, N>::Type *)from + i;
        if constexpr (IS_PASSING) pack.words[i] = __ldcs(word);
        else pack.words[i] = *word;
    }
    widen(pack, to);
}

template <class T, class Wide, int N> INLINE void narrow(const Wide (&from)[N], Pack<T, N> &to) {
    UNROLL for (int i = 0; i < N; i++) to.elements[i] = (T)from[i];
}

#if __CUDA_ARCH__ >= 800
// One instruction rounds two.
template <int N> INLINE void narrow(const f32 (&from)[N], Pack<bf16, N> &to) {
    if constexpr (N == 1) to.elements[0] = from[0];
    else UNROLL for (int i = 0; i < N; i += 2)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(((u32 *)to.words)[i / 2]) : "f"(from[i + 1]), "f"(from[i]));
}
#endif

template <bool IS_PASSING = false, class T, class Wide, int N> INLINE void store(T *to, const Wide (&from)[N]) {
    Pack<T, N> pack;
    narrow(from, pack);
    UNROLL for (int i = 0; i < pack.WORDS; i++) {
        auto *word = (typename Pack<T, N>::Type *)to + i;
        if constexpr (IS_PASSING) __stcs(word, pack.words[i]);
        else *word = pack.words[i];
    }
}

// Programmatic dependent launch (PDL): a kernel that calls this before it touches memory may be launched while the
// one before it still runs. It must have no `const __restrict__` pointer, since the compiler may move loads through
// one of those above the wait.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE u32 divide_up(u32 count, u32 unit) { return (count + unit - 1) / unit; }

INLINE u64 thread_index() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

// Max and Min give NaN if either operand is.
struct Sum { template <class T> INLINE T operator()(T a, T b) const { return a + b; } };
struct Max { template <class T> INLINE T operator()(T a, T b) const { return a > b || a != a ? a : b; } };
struct Min { template <class T> INLINE T operator()(T a, T b) const { return a < b || a != a ? a : b; } };

// Combines a value from each of LANES neighbouring threads in a fixed order, and gives all of them
// the result. LANES is a power of two: at most a warp, or the whole block. Every thread must call it.
template <int LANES, class T, class Combine> INLINE T across(T value, Combine combine) {
    UNROLL for (int gap = (LANES < 32 ? LANES : 32) / 2; gap > 0; gap /= 2)
        value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, gap));
    if constexpr (LANES > 32) {
        __shared__ T warps[LANES / 32];
        __syncthreads();
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
        __syncthreads();
        value = across<LANES / 32>(warps[threadIdx.x % (LANES / 32)], combine);
    }
    return value;
}
