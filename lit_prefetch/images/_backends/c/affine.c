/* Affine transforms of RGB images, with bilinear or bicubic sampling in doubles: the bytes that Pillow gives. */
#include <string.h>

#include "kernel.h"

/* The image is given a border of repeated pixels, so that sampling needs no check of its own. */
#define BORDER 2

/* These two work on doubles and on vectors of them. The order of their operations decides the rounding. */
#define LINEAR(a, b, t) MULTIPLY_ADD((b) - (a), t, a)
#define POLYNOMIAL(k0, k1, k2, k3, t) MULTIPLY_ADD(t, MULTIPLY_ADD(t, MULTIPLY_ADD(t, k3, k2), k1), k0)
#define CUBIC(a, b, c, d, t) POLYNOMIAL(b, (c) - (a), 2 * ((a) - (b)) + (c) - (d), (b) - (a) - (c) + (d), t)

/* Write the pixel that lies `x` to the right of `at` and `y` below it, both from 0 to 1. */
typedef void Sample(const uint8_t *at, ptrdiff_t stride, double x, double y, uint8_t *out);

INLINE void bilinear(const uint8_t *at, ptrdiff_t stride, double x, double y, uint8_t *out) {
    for (int c = 0; c < 3; c++, at++) {
        double upper = LINEAR(at[0], at[3], x), lower = LINEAR(at[stride], at[stride + 3], x);
        out[c] = (int32_t)LINEAR(upper, lower, y);
    }
}

/* A shear or a shift along one axis leaves the other at 0, where a cubic is just its second point. */
INLINE double cubic_across(const uint8_t *at, double x) { return x == 0 ? at[0] : CUBIC(at[-3], at[0], at[3], at[6], x); }

INLINE void bicubic(const uint8_t *at, ptrdiff_t stride, double x, double y, uint8_t *out) {
    for (int c = 0; c < 3; c++, at++) {
        double value = cubic_across(at, x);
        if (y != 0) {
            double above = cubic_across(at - stride, x), below = cubic_across(at + stride, x);
            double last = cubic_across(at + 2 * stride, x);
            value = CUBIC(above, value, below, last, y);
        }
        out[c] = MAX(0, MIN(255, (int32_t)value));
    }
}

#if defined(__x86_64__)
#include <immintrin.h>

/* The three channels, and a fourth number that is never used. It reads one byte past the pixel. */
AVX2 INLINE __m256d load_pixel(const uint8_t *at) {
    int32_t bytes;
    memcpy(&bytes, at, 4);
    return _mm256_cvtepi32_pd(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(bytes)));
}

AVX2 INLINE void store_pixel(__m256d channels, uint8_t *out) {
    __m128i whole = _mm256_cvttpd_epi32(channels), words = _mm_packs_epi32(whole, whole);
    int32_t bytes = _mm_cvtsi128_si32(_mm_packus_epi16(words, words));
    memcpy(out, &bytes, 3);
}

AVX2 INLINE void bilinear_avx2(const uint8_t *at, ptrdiff_t stride, double x, double y, uint8_t *out) {
    __m256d upper = LINEAR(load_pixel(at), load_pixel(at + 3), x);
    __m256d lower = LINEAR(load_pixel(at + stride), load_pixel(at + stride + 3), x);
    store_pixel(LINEAR(upper, lower, y), out);
}

AVX2 INLINE __m256d cubic_across_avx2(const uint8_t *at, double x) {
    if (x == 0) return load_pixel(at);
    __m256d a = load_pixel(at - 3), b = load_pixel(at), c = load_pixel(at + 3), d = load_pixel(at + 6);
    return CUBIC(a, b, c, d, x);
}

AVX2 INLINE void bicubic_avx2(const uint8_t *at, ptrdiff_t stride, double x, double y, uint8_t *out) {
    __m256d value = cubic_across_avx2(at, x);
    if (y != 0) {
        __m256d above = cubic_across_avx2(at - stride, x), below = cubic_across_avx2(at + stride, x);
        __m256d last = cubic_across_avx2(at + 2 * stride, x);
        value = CUBIC(above, value, below, last, y);
    }
    store_pixel(value, out);
}
#else
#define bilinear_avx2 bilinear
#define bicubic_avx2 bicubic
#endif

typedef struct {
    const uint8_t *origin; /* The image's first pixel, inside its border. */
    ptrdiff_t stride;
    int64_t height, width, out_height, out_width;
    const double *matrix;
    const uint8_t *fill;
} Warp;

/* For a number above -1. */
INLINE int64_t round_down(double number) { return (int64_t)number - (number < 0); }

INLINE void sample_all(Warp w, Sample *sample, uint8_t *restrict out) {
    const double *m = w.matrix;
    for (int64_t row = 0; row < w.out_height; row++) {
        for (int64_t column = 0; column < w.out_width; column++, out += 3) {
            double x = MULTIPLY_ADD(m[0], column + 0.5, m[1] * (row + 0.5)) + m[2];
            double y = MULTIPLY_ADD(m[3], column + 0.5, m[4] * (row + 0.5)) + m[5];
            if (x >= 0 && x < w.width && y >= 0 && y < w.height) {
                int64_t left = round_down(x - 0.5), top = round_down(y - 0.5);
                sample(w.origin + top * w.stride + 3 * left, w.stride, x - 0.5 - left, y - 0.5 - top, out);
            } else {
                memcpy(out, w.fill, 3);
            }
        }
    }
}

AVX2 static void sample_all_avx2(Warp warp, int cubic, uint8_t *out) {
    if (cubic)
        sample_all(warp, bicubic_avx2, out);
    else
        sample_all(warp, bilinear_avx2, out);
}

static void add_border(const uint8_t *in, int64_t height, int64_t width, uint8_t *out) {
    for (int64_t y = -BORDER; y < height + BORDER; y++, out += 3 * (width + 2 * BORDER)) {
        const uint8_t *row = in + 3 * width * MAX(0, MIN(height - 1, y));
        memcpy(out + 3 * BORDER, row, 3 * width);
        for (int x = 0; x < BORDER; x++) {
            memcpy(out + 3 * x, row, 3);
            memcpy(out + 3 * (BORDER + width + x), row + 3 * (width - 1), 3);
        }
    }
}

/* The six numbers of `matrix` take a point of the output to one of the input. Outside the input, it writes `fill`. */
EXPORT int lp_affine(int64_t portable, const uint8_t *in, int64_t height, int64_t width, const double *matrix,
                     int64_t cubic, const uint8_t *fill, int64_t out_height, int64_t out_width, uint8_t *out) {
    ptrdiff_t stride = 3 * (width + 2 * BORDER);
    uint8_t *bordered = malloc((height + 2 * BORDER) * stride + 1);
    if (!bordered) return 0;
    add_border(in, height, width, bordered);
    Warp warp = {bordered + BORDER * (stride + 3), stride, height, width, out_height, out_width, matrix, fill};
    if (!portable && HAS_AVX2)
        sample_all_avx2(warp, cubic, out);
    else if (cubic)
        sample_all(warp, bicubic, out);
    else
        sample_all(warp, bilinear, out);
    free(bordered);
    return 1;
}
