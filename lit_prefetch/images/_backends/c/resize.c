/* A two-pass convolution in fixed point, with an 8-bit image between the passes: the bytes that Pillow gives.
 * Build with -ffp-contract=off, for a fused multiply-add would change the weights. */
#include <math.h>
#include <string.h>

#include "kernel.h"

#define BITS 22
#define HALF (1 << (BITS - 1))
#define LOW_BITS 11

static double sinc(double x) {
    x *= 3.14159265358979323846;
    return x == 0.0 ? 1.0 : sin(x) / x;
}

/* Filters are numbered by their radius: 1 is bilinear, 2 bicubic (a = -0.5) and 3 Lanczos. */
static inline double filter_at(int filter, double x) {
    double distance = fabs(x);
    if (filter == 3) return -3.0 <= x && x < 3.0 ? sinc(x) * sinc(x / 3) : 0.0;
    if (distance >= filter) return 0.0;
    if (filter == 1) return 1.0 - distance;
    if (distance < 1.0) return (1.5 * distance - 2.5) * distance * distance + 1;
    return (((distance - 5) * distance + 8) * distance - 4) * -0.5;
}

/* Outputs `start` to `start + count` of `size` inputs resized to `scaled`. Free `axis->first` afterwards. */
int plan_axis(Axis *axis, int64_t size, int64_t scaled, int64_t start, int64_t count, int reverse, int filter) {
    double step = (double)size / scaled, spread = MAX(step, 1.0), inverse = 1.0 / spread;
    double radius = size == scaled ? 0.5 : filter * spread;
    int64_t taps = (MIN(size, (int64_t)(2 * radius) + 2) + 3) / 4 * 4;
    int32_t *table = calloc(count, (2 + 2 * taps) * sizeof(int32_t));
    double *exact = malloc(taps * sizeof(double));
    int64_t low = MAX(0, (int64_t)((start + 0.5) * step - radius + 0.5));
    *axis = (Axis){.count = count, .taps = taps, .low = low, .copies = size == scaled && !reverse, .first = table};
    if (!table || !exact) return free(exact), 0;
    axis->used = table + count;
    axis->weights = table + 2 * count;
    axis->halves = (int16_t *)(axis->weights + count * taps);
    for (int64_t i = 0; i < count; i++) {
        double centre = (start + i + 0.5) * step, total = 0.0;
        int64_t first = MAX(0, (int64_t)(centre - radius + 0.5)), at = reverse ? count - 1 - i : i;
        axis->high = MIN(size, (int64_t)(centre + radius + 0.5));
        int64_t used = axis->high - first;
        for (int64_t t = 0; t < used; t++) total += exact[t] = filter_at(filter, (t + first - centre + 0.5) * inverse);
        for (int64_t t = 0; t < used; t++) {
            double share = total != 0.0 ? exact[t] / total : exact[t];
            int32_t weight = (int32_t)((share < 0 ? -0.5 : 0.5) + share * (1 << BITS));
            int16_t *pair = axis->halves + 2 * at * taps + t / 2 * 4 + t % 2;
            axis->weights[at * taps + t] = weight;
            pair[0] = (int16_t)(weight >> LOW_BITS);
            pair[2] = (int16_t)(weight & ((1 << LOW_BITS) - 1));
        }
        axis->first[at] = (int32_t)(first - low);
        axis->used[at] = (int32_t)used;
    }
    free(exact);
    return 1;
}

static inline uint8_t to_byte(int32_t sum) { return (uint8_t)MAX(0, MIN(255, sum >> BITS)); }

static void across(const uint8_t *row, const Axis *axis, uint8_t *out) {
    for (int64_t x = 0; x < axis->count; x++) {
        const uint8_t *in = row + 3 * (ptrdiff_t)axis->first[x];
        const int32_t *weights = axis->weights + x * axis->taps;
        int32_t red = HALF, green = HALF, blue = HALF;
        for (int32_t t = 0; t < axis->used[x]; t++, in += 3) {
            red += in[0] * weights[t], green += in[1] * weights[t], blue += in[2] * weights[t];
        }
        *out++ = to_byte(red), *out++ = to_byte(green), *out++ = to_byte(blue);
    }
}

static void down(const uint8_t *in, ptrdiff_t stride, const int32_t *weights, int used, int64_t size, uint8_t *out) {
    for (int64_t at = 0; at < size; at += 256) { /* In blocks, so that compilers vectorise the inner loops. */
        int32_t sums[256];
        int64_t count = MIN(256, size - at);
        for (int64_t i = 0; i < count; i++) sums[i] = HALF;
        for (int t = 0; t < used; t++)
            for (int64_t i = 0; i < count; i++) sums[i] += in[t * stride + at + i] * weights[t];
        for (int64_t i = 0; i < count; i++) out[at + i] = to_byte(sums[i]);
    }
}

#if defined(__x86_64__)
#include <immintrin.h>

/* A weight has more than 16 bits, so each is multiplied in two parts, whose sums are joined exactly. */
typedef struct {
    __m256i upper, lower;
} Sum;

AVX2 static inline __m256i two_halves(const int16_t *halves) {
    int32_t both;
    memcpy(&both, halves, 4);
    return _mm256_set1_epi32(both);
}

AVX2 static inline Sum no_sum(void) { return (Sum){_mm256_setzero_si256(), _mm256_set1_epi32(HALF)}; }

AVX2 static inline void add(Sum *sum, __m256i pairs, const int16_t *halves) {
    sum->upper = _mm256_add_epi32(sum->upper, _mm256_madd_epi16(pairs, two_halves(halves)));
    sum->lower = _mm256_add_epi32(sum->lower, _mm256_madd_epi16(pairs, two_halves(halves + 2)));
}

AVX2 static inline __m256i joined(Sum sum) {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(sum.upper, LOW_BITS), sum.lower), BITS);
}

AVX2 static inline __m256i two_rows(const uint8_t *in, ptrdiff_t stride) {
    __m256i first = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)in));
    return _mm256_inserti128_si256(first, _mm_loadu_si128((const __m128i *)(in + stride)), 1);
}

/* Four rows at once, four inputs a step. It reads up to 16 bytes past the last input. */
AVX2 static void across_four(const uint8_t *rows, ptrdiff_t stride, const Axis *table, uint8_t *out) {
    const Axis axis = *table;
    const __m256i near = _mm256_broadcastsi128_si256(_mm_setr_epi16(-256, -253, -255, -252, -254, -251, -1, -1));
    const __m256i far = _mm256_broadcastsi128_si256(_mm_setr_epi16(-250, -247, -249, -246, -248, -245, -1, -1));
    for (int64_t x = 0; x < axis.count; x++, out += 3) {
        const uint8_t *in = rows + 3 * (ptrdiff_t)axis.first[x];
        const int16_t *halves = axis.halves + 2 * x * axis.taps;
        Sum upper = no_sum(), lower = no_sum();
        for (int left = axis.used[x]; left > 0; left -= 4, in += 12, halves += 8) {
            __m256i a = two_rows(in, stride), b = two_rows(in + 2 * stride, stride);
            add(&upper, _mm256_shuffle_epi8(a, near), halves), add(&lower, _mm256_shuffle_epi8(b, near), halves);
            add(&upper, _mm256_shuffle_epi8(a, far), halves + 4), add(&lower, _mm256_shuffle_epi8(b, far), halves + 4);
        }
        __m256i words = _mm256_packs_epi32(joined(upper), joined(lower)), bytes = _mm256_packus_epi16(words, words);
        int32_t pixels[4] = {_mm256_extract_epi32(bytes, 0), _mm256_extract_epi32(bytes, 4),
                             _mm256_extract_epi32(bytes, 1), _mm256_extract_epi32(bytes, 5)};
        if (x + 1 < axis.count) /* The fourth byte is overwritten by the next pixel. */
            for (int row = 0; row < 4; row++) memcpy(out + 3 * row * axis.count, pixels + row, 4);
        else
            for (int row = 0; row < 4; row++) memcpy(out + 3 * row * axis.count, pixels + row, 3);
    }
}

/* `size` is at least 32. The last step overlaps the one before it. */
AVX2 static void down_wide(const uint8_t *in, ptrdiff_t stride, const int16_t *halves, int used, int64_t size,
                           uint8_t *out) {
    const __m256i zero = _mm256_setzero_si256();
    for (int64_t next = 0; next < size; next += 32) {
        int64_t at = MIN(next, size - 32);
        Sum a = no_sum(), b = no_sum(), c = no_sum(), d = no_sum();
        for (int t = 0; t < used; t += 2) {
            __m256i one = _mm256_loadu_si256((const __m256i *)(in + t * stride + at));
            __m256i two = _mm256_loadu_si256((const __m256i *)(in + MIN(t + 1, used - 1) * stride + at));
            __m256i low = _mm256_unpacklo_epi8(one, two), high = _mm256_unpackhi_epi8(one, two);
            const int16_t *pair = halves + 2 * t;
            add(&a, _mm256_unpacklo_epi8(low, zero), pair), add(&b, _mm256_unpackhi_epi8(low, zero), pair);
            add(&c, _mm256_unpacklo_epi8(high, zero), pair), add(&d, _mm256_unpackhi_epi8(high, zero), pair);
        }
        __m256i first = _mm256_packs_epi32(joined(a), joined(b)), second = _mm256_packs_epi32(joined(c), joined(d));
        _mm256_storeu_si256((__m256i *)(out + at), _mm256_packus_epi16(first, second));
    }
}
#else
#define across_four(...) (void)0
#define down_wide(...) (void)0
#endif

EXPORT int lp_has_avx2(void) { return HAS_AVX2 != 0; }

static void horizontal(Pixels in, int64_t height, const Axis *axis, int wide, uint8_t *out) {
    int64_t y = 0, reach = 3 * (axis->high - axis->low) + 16;
    for (; wide && y + 4 <= height && (y + 3) * in.stride + reach <= in.end - in.data; y += 4)
        across_four(in.data + y * in.stride, in.stride, axis, out + 3 * y * axis->count);
    for (; y < height; y++) across(in.data + y * in.stride, axis, out + 3 * y * axis->count);
}

static void vertical(Pixels in, int64_t width, const Axis *axis, int wide, uint8_t *out) {
    for (int64_t y = 0; y < axis->count; y++, out += 3 * width) {
        const uint8_t *first = in.data + axis->first[y] * in.stride;
        if (axis->copies)
            memcpy(out, first, 3 * width);
        else if (wide && 3 * width >= 32)
            down_wide(first, in.stride, axis->halves + 2 * y * axis->taps, axis->used[y], 3 * width, out);
        else
            down(first, in.stride, axis->weights + y * axis->taps, axis->used[y], 3 * width, out);
    }
}

/* `in` starts at the `low` of both axes. */
int resize(Pixels in, const Axis *rows, const Axis *columns, int vertical_first, int portable, Scratch *between,
           uint8_t *out) {
    int wide = !portable && HAS_AVX2;
    int64_t height = rows->high - rows->low, width = columns->high - columns->low;
    if (columns->copies) return vertical(in, width, rows, wide, out), 1;
    if (rows->copies) return horizontal(in, height, columns, wide, out), 1;
    int64_t stride = 3 * (vertical_first ? width : columns->count);
    if (!reserve(between, (vertical_first ? rows->count : height) * stride)) return 0;
    Pixels half = {between->data, between->data + between->size, stride};
    if (vertical_first)
        vertical(in, width, rows, wide, between->data), horizontal(half, rows->count, columns, wide, out);
    else
        horizontal(in, height, columns, wide, between->data), vertical(half, columns->count, rows, wide, out);
    return 1;
}
