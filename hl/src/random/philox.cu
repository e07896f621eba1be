// The four words of one block of Philox4x32-10.
__device__ __forceinline__ void philox(unsigned (&words)[4], unsigned long long seed, unsigned long long block) {
    unsigned a = block >> 16, b = block >> 48, c = block & 0xFFFF, d = 0, key_low = seed, key_high = seed >> 32;
    _Pragma("unroll") for (int round = 0; round < 10; round++) {
        const unsigned long long low = 0xD2511F53ull * a, high = 0xCD9E8D57ull * c;
        a = (unsigned)(high >> 32) ^ b ^ key_low, b = high;
        c = (unsigned)(low >> 32) ^ d ^ key_high, d = low;
        key_low += 0x9E3779B9, key_high += 0xBB67AE85;
    }
    words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

// It keeps its last block, so a thread that draws consecutive numbers makes each once.
struct Philox {
    unsigned long long seed = 0, block = ~0ull;
    unsigned words[4];

    static __device__ __forceinline__ float fraction(unsigned bits) { return (float)bits * 0x1p-32f + 0x1p-33f; }

    // The numbers at COUNT positions `at(i)`. Usually those follow one another, and need no search.
    template <int COUNT, class Positions>
    __device__ __forceinline__ void fill(float *to, unsigned long long wanted_seed, Positions at) {
        const unsigned long long first = at(0);
        bool is_run = COUNT % 4 == 0;
        _Pragma("unroll") for (int i = 1; i < COUNT; i++) is_run &= at(i) - first == i;
        if (!is_run) {
            _Pragma("unroll") for (int i = 0; i < COUNT; i++) to[i] = uniform(wanted_seed, at(i));
            return;
        }
        unsigned run[COUNT / 4 + 1][4] = {};
        _Pragma("unroll") for (int i = 0; i <= COUNT / 4; i++)
            if (i < COUNT / 4 || first % 4) philox(run[i], wanted_seed, (first + 4 * i) / 4);
        const auto from = [&](int i) { return first & 2 ? run[(i + 2) / 4][(i + 2) % 4] : run[i / 4][i % 4]; };
        _Pragma("unroll") for (int i = 0; i < COUNT / 4 * 4; i++) to[i] = fraction(first & 1 ? from(i + 1) : from(i));
    }

    // The number at a position of a seed's sequence, in (0, 1].
    __device__ __forceinline__ float uniform(unsigned long long wanted_seed, unsigned long long position) {
        if (position / 4 != block || wanted_seed != seed) philox(words, seed = wanted_seed, block = position / 4);
        const unsigned a = words[0], b = words[1], c = words[2], d = words[3];
        const unsigned bits = position & 2 ? (position & 1 ? d : c) : (position & 1 ? b : a);
        return fraction(bits);
    }
};
