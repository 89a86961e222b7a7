/* The image kernel. It uses no Python API: `backend.py` calls it through ctypes, which lets go of the GIL. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2")))
#define HAS_AVX2 __builtin_cpu_supports("avx2")
#else
#define AVX2
#define HAS_AVX2 0
#endif

/* a * b + c. Where every CPU has a fused multiply-add, compilers use it for Pillow's filters, which then round once. */
#if defined(__aarch64__)
#define MULTIPLY_ADD(a, b, c) _Generic((a) * (b) + (c), float: __builtin_fmaf(a, b, c), default: __builtin_fma(a, b, c))
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

/* Export the inline function `name` as `lp_name`, compiled once for AVX2 and once for any CPU.
 * The exported function takes `portable` first. Both give 0 if they run out of memory. */
#define UNPACK(...) __VA_ARGS__
#define EXPORT_BOTH_WAYS(name, parameters, arguments)                      \
    AVX2 static int name##_avx2 parameters { return name arguments; }      \
    EXPORT int lp_##name(int64_t portable, UNPACK parameters) {            \
        return !portable && HAS_AVX2 ? name##_avx2 arguments : name arguments; \
    }

/* `binding.py` has the same number. It changes with any exported function or the rows that one takes. */
#define VERSION 5

/* Rows of RGB bytes. Vector loads may run past a row, but never past `end`. */
typedef struct {
    const uint8_t *data, *end;
    ptrdiff_t stride;
} Pixels;

typedef struct {
    int64_t top, bottom, left, right;
} Region;

/* Memory that is reused from image to image within one call. */
typedef struct {
    uint8_t *data;
    size_t size;
} Scratch;

static inline int reserve(Scratch *scratch, size_t size) {
    if (scratch->size < size + 64) {
        free(scratch->data);
        scratch->data = malloc(size + 64);
        scratch->size = scratch->data ? size + 64 : 0;
    }
    return scratch->data != NULL;
}

/* What follows a JPEG's end marker, if the scan at `at` holds no marker before it but restart markers. Else NULL. */
static inline const uint8_t *after_scan(const uint8_t *at, const uint8_t *end) {
    while ((at = memchr(at, 0xFF, end - at)) && at + 1 < end) {
        int marker = at[1];
        at += 2;
        if (marker && (marker < 0xD0 || marker > 0xD7)) return marker == 0xD9 ? at : NULL;
    }
    return NULL;
}

/* How `count` outputs along one axis follow from the inputs `low` to `high`. */
typedef struct {
    int64_t count, taps, low, high;
    int copies;        /* Output i is input low + i. */
    int32_t *first;    /* Each output's first input, counted from `low`. */
    int32_t *used;     /* How many inputs it has. */
    int32_t *weights;  /* `taps` for each output, with 22 fractional bits. */
    int16_t *halves;   /* For each two weights: their upper parts, then their lower 11 bits. */
} Axis;

int plan_axis(Axis *axis, int64_t size, int64_t scaled, int64_t start, int64_t count, int reverse, int filter);
int resize(Pixels in, const Axis *rows, const Axis *columns, int vertical_first, int portable, Scratch *between,
           uint8_t *out);

/* The decoder is a library of its own, so that the rest builds and loads without libjpeg. */
typedef int DecodeRegion(const uint8_t *data, size_t size, int64_t height, int64_t width, int shrink, Region region,
                         Scratch *scratch, Pixels *out);
