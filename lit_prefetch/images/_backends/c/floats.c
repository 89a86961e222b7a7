/* From bytes to floats. An image here is `area` RGB pixels, and its floats are three planes or else interleaved. */
#include <string.h>

#include "kernel.h"

/* A table has 256 values for each channel, which are copied and compared as bits. A formula may give the same values,
 * and with AVX2 it is twice as fast. It is used only if it gives the table's very bits. */
typedef struct {
    float factor, divisor, means[3], deviations[3];
} Formula;

INLINE uint32_t computed(Formula formula, int channel, uint8_t byte) {
    float value = (byte * formula.factor / formula.divisor - formula.means[channel]) / formula.deviations[channel];
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static int can_compute(int64_t portable, const Formula *formula, const uint32_t *table) {
    if (portable || !HAS_AVX2 || !formula) return 0;
    uint32_t differences = 0;
    for (int channel = 0; channel < 3; channel++)
        for (int byte = 0; byte < 256; byte++) differences |= *table++ ^ computed(*formula, channel, byte);
    return !differences;
}

/* Each layout has its own loop, so that compilers vectorise it. */
AVX2 static void compute(int64_t area, int64_t planar, const uint8_t *restrict in, Formula formula,
                         uint32_t *restrict out) {
    if (planar)
        for (int64_t i = 0; i < area; i++)
            for (int c = 0; c < 3; c++) out[c * area + i] = computed(formula, c, in[3 * i + c]);
    else
        for (int64_t i = 0; i < area; i++)
            for (int c = 0; c < 3; c++) out[3 * i + c] = computed(formula, c, in[3 * i + c]);
}

AVX2 static int equals_computed(int64_t area, int64_t planar, const uint8_t *in, Formula formula,
                                const uint32_t *values) {
    uint32_t differences = 0;
    if (planar)
        for (int64_t i = 0; i < area; i++)
            for (int c = 0; c < 3; c++) differences |= values[c * area + i] ^ computed(formula, c, in[3 * i + c]);
    else
        for (int64_t i = 0; i < area; i++)
            for (int c = 0; c < 3; c++) differences |= values[3 * i + c] ^ computed(formula, c, in[3 * i + c]);
    return !differences;
}

static void look_up(int64_t area, int64_t planar, const uint8_t *restrict in, const uint32_t *restrict table,
                    uint32_t *restrict out) {
    int64_t pixel_step = planar ? 1 : 3, channel_step = planar ? area : 1;
    for (int64_t i = 0; i < area; i++, in += 3, out += pixel_step) {
        out[0] = table[in[0]];
        out[channel_step] = table[256 + in[1]];
        out[2 * channel_step] = table[512 + in[2]];
    }
}

/* Write the table's entry for each byte of `count` images. `formula` may be NULL. */
EXPORT void lp_look_up(int64_t portable, int64_t count, int64_t area, int64_t planar, const uint8_t *in,
                       const uint32_t *table, const Formula *formula, uint32_t *out) {
    int by_formula = can_compute(portable, formula, table);
    for (int64_t n = 0; n < count; n++, in += 3 * area, out += 3 * area) {
        if (by_formula)
            compute(area, planar, in, *formula, out);
        else
            look_up(area, planar, in, table, out);
    }
}

/* Whether `values` are what `lp_look_up` would write for one image. */
EXPORT int lp_matches(int64_t portable, int64_t area, int64_t planar, const uint8_t *in, const uint32_t *table,
                      const Formula *formula, const uint32_t *values) {
    if (can_compute(portable, formula, table)) return equals_computed(area, planar, in, *formula, values);
    int64_t pixel_step = planar ? 1 : 3, channel_step = planar ? area : 1;
    uint32_t differences = 0;
    for (int64_t i = 0; i < area; i++, in += 3, values += pixel_step) {
        differences |= values[0] ^ table[in[0]];
        differences |= values[channel_step] ^ table[256 + in[1]];
        differences |= values[2 * channel_step] ^ table[512 + in[2]];
    }
    return !differences;
}

/* Interleaved channels line up with vector registers again after this many floats. */
#define PERIOD 24

/* Subtract each channel's mean and divide by its deviation. `constants` holds the three of each. */
INLINE int normalize(int64_t area, int64_t planar, const float *restrict in, const float *constants,
                     float *restrict out) {
    int64_t length = planar ? area : 3 * area;
    for (int plane = 0; plane < (planar ? 3 : 1); plane++, in += length, out += length) {
        float means[PERIOD], deviations[PERIOD];
        for (int i = 0; i < PERIOD; i++) {
            means[i] = constants[planar ? plane : i % 3];
            deviations[i] = constants[3 + (planar ? plane : i % 3)];
        }
        int64_t at = 0;
        for (; at + PERIOD <= length; at += PERIOD)
            for (int i = 0; i < PERIOD; i++) out[at + i] = (in[at + i] - means[i]) / deviations[i];
        for (int i = 0; at + i < length; i++) out[at + i] = (in[at + i] - means[i]) / deviations[i];
    }
    return 1;
}

EXPORT_BOTH_WAYS(normalize, (int64_t area, int64_t planar, const float *in, const float *constants, float *out),
                 (area, planar, in, constants, out))
