/* Gaussian blur and 3 x 3 filters on RGB images, with the rounding that Pillow has. */
#include <math.h>
#include <string.h>

#include "kernel.h"

/* Our time grows with a box's reach, and Pillow's does not. */
#define MOST_REACH 12
#define BLOCK 512

/* A box filter of fractional width: the pixels up to `reach` away weigh `inner`, and the next two weigh `outer`. */
typedef struct {
    int64_t reach;
    uint32_t inner, outer; /* With 24 fractional bits. */
} Box;

/* The box that has this standard deviation when it is applied three times (Gwosdek et al., 2011). */
static Box box_for(float deviation) {
    float variance = deviation * deviation / 3;
    float ideal_width = sqrt(12.0 * variance + 1.0);
    float whole = floor((ideal_width - 1.0) / 2.0);
    float numerator = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
    float radius = whole + numerator / (6 * (variance - (whole + 1) * (whole + 1)));
    if (!(radius >= 0 && radius <= MOST_REACH)) return (Box){.reach = -1};
    Box box = {.reach = (int64_t)radius, .inner = (uint32_t)((float)(1 << 24) / (radius * 2 + 1))};
    box.outer = ((1 << 24) - (uint32_t)(2 * box.reach + 1) * box.inner) / 2;
    return box;
}

/* `taps` points to the bytes at each distance, from -(reach + 1) to reach + 1. */
INLINE void apply_box(const uint8_t **taps, Box box, int64_t size, uint8_t *restrict out) {
    int64_t last = 2 * box.reach + 2;
    for (int64_t at = 0; at < size; at += BLOCK) { /* In blocks, so that compilers vectorise the inner loops. */
        uint16_t sums[BLOCK];
        int64_t count = MIN(BLOCK, size - at);
        const uint8_t *before = taps[0] + at, *first = taps[1] + at, *after = taps[last] + at;
        for (int64_t i = 0; i < count; i++) sums[i] = first[i];
        for (int64_t t = 2; t < last; t += 2) {
            const uint8_t *one = taps[t] + at, *two = taps[t + 1] + at;
            for (int64_t i = 0; i < count; i++) sums[i] += one[i] + two[i];
        }
        for (int64_t i = 0; i < count; i++)
            out[at + i] = (sums[i] * box.inner + (uint16_t)(before[i] + after[i]) * box.outer + (1 << 23)) >> 24;
    }
}

/* Three passes along one row. `padded` has room for the row, and for `reach + 1` pixels on each side. */
INLINE void blur_across(const uint8_t *in, int64_t width, Box box, uint8_t *padded, uint8_t *out) {
    const uint8_t *taps[2 * MOST_REACH + 3];
    int64_t margin = box.reach + 1;
    for (int64_t t = 0; t <= 2 * margin; t++) taps[t] = padded + 3 * t;
    for (int pass = 0; pass < 3; pass++, in = out) {
        memcpy(padded + 3 * margin, in, 3 * width);
        for (int64_t x = 0; x < margin; x++) {
            memcpy(padded + 3 * x, in, 3);
            memcpy(padded + 3 * (margin + width + x), in + 3 * (width - 1), 3);
        }
        apply_box(taps, box, 3 * width, out);
    }
}

/* One pass down the columns. */
INLINE void blur_down(const uint8_t *in, int64_t height, int64_t width, Box box, uint8_t *out) {
    const uint8_t *taps[2 * MOST_REACH + 3];
    int64_t margin = box.reach + 1;
    for (int64_t y = 0; y < height; y++) {
        for (int64_t t = 0; t <= 2 * margin; t++) taps[t] = in + 3 * width * MAX(0, MIN(height - 1, y + t - margin));
        apply_box(taps, box, 3 * width, out + 3 * width * y);
    }
}

/* `deviations` is across, then down. It also gives 0 for a blur that is too wide. */
INLINE int blur(const uint8_t *in, int64_t height, int64_t width, const float *deviations, uint8_t *out) {
    Box across = box_for(deviations[0]), down = box_for(deviations[1]);
    if (across.reach < 0 || down.reach < 0) return 0;
    uint8_t *between = malloc(3 * (height * width + width + 2 * (across.reach + 1)));
    if (!between) return 0;
    uint8_t *padded = between + 3 * height * width;
    for (int64_t y = 0; y < height; y++) blur_across(in + 3 * width * y, width, across, padded, between + 3 * width * y);
    for (int pass = 0; pass < 3; pass++)
        blur_down(pass % 2 ? out : between, height, width, down, pass % 2 ? between : out);
    free(between);
    return 1;
}

EXPORT_BOTH_WAYS(blur, (const uint8_t *in, int64_t height, int64_t width, const float *deviations, uint8_t *out),
                 (in, height, width, deviations, out))

INLINE float weigh_row(const uint8_t *centre, const float *weights) {
    float first_two = MULTIPLY_ADD(centre[-3], weights[0], centre[0] * weights[1]);
    return MULTIPLY_ADD(centre[3], weights[2], first_two);
}

/* `numbers` is nine weights with the bottom row first, their divisor, and an offset. The border is copied. */
INLINE int filter3(const uint8_t *restrict in, int64_t height, int64_t width, const float *numbers,
                   uint8_t *restrict out) {
    float weights[9], start = numbers[10] + 0.5f;
    for (int i = 0; i < 9; i++) weights[i] = numbers[i] / numbers[9];
    int64_t stride = 3 * width;
    memcpy(out, in, height * stride);
    for (int64_t y = 1; y < height - 1; y++) {
        for (int64_t i = y * stride + 3; i < (y + 1) * stride - 3; i++) {
            float sum = start + weigh_row(in + i + stride, weights);
            sum += weigh_row(in + i, weights + 3);
            sum += weigh_row(in + i - stride, weights + 6);
            sum = sum > 0.0f ? sum : 0.0f;
            out[i] = (int32_t)(sum < 255.0f ? sum : 255.0f);
        }
    }
    return 1;
}

EXPORT_BOTH_WAYS(filter3, (const uint8_t *in, int64_t height, int64_t width, const float *numbers, uint8_t *out),
                 (in, height, width, numbers, out))
