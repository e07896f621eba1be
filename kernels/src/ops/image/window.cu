// A window that slides over images. Pixels of the input and places of the window are counted over the
// whole batch, and -1 stands for none.

constexpr Index TAPS = Down::SIZE * Across::SIZE;
// Small windows unroll whole, so that all their loads are in flight at once.
constexpr int TAPS_UNROLLED = TAPS <= 9 ? TAPS : 1;
#define EACH_TAP(tap) _Pragma("unroll TAPS_UNROLLED") for (Index tap = 0; tap < TAPS; tap++)

// A place of the window.
struct Place {
    Index top, left, first_pixel;

    Place() = default;
    INLINE Place(Index place) {
        Index line = place / Across::OUTPUT, image = line / Down::OUTPUT;
        top = (line - image * Down::OUTPUT) * Down::STRIDE - Down::PADDING;
        left = (place - line * Across::OUTPUT) * Across::STRIDE - Across::PADDING;
        first_pixel = image * Down::INPUT * Across::INPUT;
    }

    // The pixel that a tap reads.
    INLINE Index pixel(Index tap) const {
        Index y = top + tap / Across::SIZE * Down::DILATION, x = left + tap % Across::SIZE * Across::DILATION;
        bool inside = y >= 0 && y < Down::INPUT && x >= 0 && x < Across::INPUT;
        return inside ? first_pixel + y * Across::INPUT + x : -1;
    }
};

// A pixel of the input.
struct Pixel {
    Index y, x, first_place;

    Pixel() = default;
    INLINE Pixel(Index pixel) {
        Index line = pixel / Across::INPUT, image = line / Down::INPUT;
        y = line - image * Down::INPUT + Down::PADDING;
        x = pixel - line * Across::INPUT + Across::PADDING;
        first_place = image * Down::OUTPUT * Across::OUTPUT;
    }

    template <class Axis> static INLINE Index along(Index position, Index tap) {
        Index start = position - tap * Axis::DILATION, place = start / Axis::STRIDE;
        return start >= 0 && place * Axis::STRIDE == start && place < Axis::OUTPUT ? place : -1;
    }

    // The place at which a tap reads this pixel.
    INLINE Index place(Index tap) const {
        Index down = along<Down>(y, tap / Across::SIZE), across = along<Across>(x, tap % Across::SIZE);
        return down >= 0 && across >= 0 ? first_place + down * Across::OUTPUT + across : -1;
    }
};

// Reads N channels from `first` on of a pixel that has `channels`; zeros if there is no such pixel.
template <int N> INLINE void load_pixel(const T *from, Index pixel, Index channels, Index first, f32 (&to)[N]) {
    UNROLL for (int i = 0; i < N; i++) to[i] = 0.0f;
    if (pixel >= 0) load(from + pixel * channels + first, to);
}
