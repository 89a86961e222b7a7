/* RGB to HSV and back. Each step has the precision, float or double, that gives Pillow's bytes. */
#include "kernel.h"

/* Pixels are split into planes a block at a time, so that compilers vectorise the arithmetic. */
#define BLOCK 256
typedef uint8_t Planes[3][BLOCK];

INLINE void split(const uint8_t *restrict in, int64_t count, Planes planes) {
    for (int64_t i = 0; i < count; i++)
        for (int c = 0; c < 3; c++) planes[c][i] = in[3 * i + c];
}

INLINE void join(Planes planes, int64_t count, uint8_t *restrict out) {
    for (int64_t i = 0; i < count; i++)
        for (int c = 0; c < 3; c++) out[3 * i + c] = planes[c][i];
}

INLINE int to_hsv(const uint8_t *in, int64_t area, uint8_t *out) {
    for (int64_t at = 0; at < area; at += BLOCK) {
        Planes planes;
        int64_t count = MIN(BLOCK, area - at);
        split(in + 3 * at, count, planes);
        for (int64_t i = 0; i < count; i++) {
            int32_t red = planes[0][i], green = planes[1][i], blue = planes[2][i];
            int32_t value = MAX(red, MAX(green, blue)), chroma = value - MIN(red, MIN(green, blue));
            /* The hue starts at the strongest channel, and the two others pull it forwards and backwards. */
            int32_t start = red == value ? 0 : green == value ? 2 : 4;
            int32_t previous = red == value ? blue : green == value ? red : green;
            int32_t next = red == value ? green : green == value ? blue : red;
            float divisor = MAX(chroma, 1);
            float sixths = (double)start + (value - previous) / divisor - (value - next) / divisor;
            double turns = sixths / 6.0 + 1.0;
            float hue = turns - (int32_t)turns, saturation = chroma / (float)MAX(value, 1);
            planes[0][i] = (int32_t)(hue * 255.0);
            planes[1][i] = (int32_t)(saturation * 255.0);
            planes[2][i] = value;
        }
        join(planes, count, out + 3 * at);
    }
    return 1;
}

EXPORT_BOTH_WAYS(to_hsv, (const uint8_t *in, int64_t area, uint8_t *out), (in, area, out))

INLINE int32_t dimmed(int32_t value, double share) { return (int32_t)(value * (1.0 - share) + 0.5); }

/* The level of a channel in this sector, counted from its own hue. It has no branch, so that it is vectorised. */
INLINE int32_t channel(int32_t sector, int32_t top, int32_t moving, int32_t bottom) {
    sector -= 6 * (sector >= 6);
    int32_t distance = MIN(sector, 5 - sector);
    return moving + (-(distance == 0) & (top - moving)) + (-(distance == 2) & (bottom - moving));
}

INLINE int from_hsv(const uint8_t *in, int64_t area, uint8_t *out) {
    for (int64_t at = 0; at < area; at += BLOCK) {
        Planes planes;
        int64_t count = MIN(BLOCK, area - at);
        split(in + 3 * at, count, planes);
        for (int64_t i = 0; i < count; i++) {
            double sixths = planes[0][i] * 6.0 / 255.0;
            int32_t sector = (int32_t)sixths, top = planes[2][i];
            float within = sixths - sector, saturation = planes[1][i] / 255.0f;
            /* In each sixth of the circle, one channel is at the top, one at the bottom, and one rises or falls. */
            int32_t bottom = dimmed(top, saturation);
            int32_t falling = dimmed(top, saturation * within), rising = dimmed(top, saturation * (1.0 - within));
            int32_t moving = rising + (sector & 1) * (falling - rising);
            planes[0][i] = channel(sector, top, moving, bottom);
            planes[1][i] = channel(sector + 4, top, moving, bottom);
            planes[2][i] = channel(sector + 2, top, moving, bottom);
        }
        join(planes, count, out + 3 * at);
    }
    return 1;
}

EXPORT_BOTH_WAYS(from_hsv, (const uint8_t *in, int64_t area, uint8_t *out), (in, area, out))
