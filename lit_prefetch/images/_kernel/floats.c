/* From bytes to floats. An image here is `area` RGB pixels, and its floats are three planes or else interleaved. */
#include "kernel.h"

/* `table` has 256 values for each channel. They are copied and compared as bits. */
EXPORT void lp_look_up(int64_t count, int64_t area, int64_t planar, const uint8_t *restrict in,
                       const uint32_t *restrict table, uint32_t *restrict out) {
    int64_t pixel_step = planar ? 1 : 3, channel_step = planar ? area : 1;
    for (int64_t n = 0; n < count; n++, out += 3 * area) {
        for (int64_t i = 0; i < area; i++, in += 3) {
            out[i * pixel_step] = table[in[0]];
            out[i * pixel_step + channel_step] = table[256 + in[1]];
            out[i * pixel_step + 2 * channel_step] = table[512 + in[2]];
        }
    }
}

/* Whether `values` are what `lp_look_up` would write for one image. */
EXPORT int lp_matches(int64_t area, int64_t planar, const uint8_t *in, const uint32_t *table, const uint32_t *values) {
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
