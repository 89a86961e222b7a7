/* Read a run of files, and cut views from a run of images. */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernel.h"

EXPORT int lp_version(void) { return VERSION; }

/* `backend.py` packs these two as rows of int64. */
typedef struct {
    int64_t size, height, width; /* The number of bytes, and the stored size. */
    int64_t shrink;              /* 1, 2, 4 or 8 for a JPEG; 0 for RGB pixels. */
    int64_t views;
} Image;

typedef struct {
    int64_t top, left, height, width;              /* The box, among the stored pixels. */
    int64_t swap, rows_back, columns_back;         /* How to turn it: the stored axes that run backwards, and swap. */
    int64_t scaled_height, scaled_width;           /* What to resize the turned box to. */
    int64_t row, column, out_height, out_width;    /* The part of that to keep. */
    int64_t upside_down, mirror, filter, vertical_first;
    int64_t out;
} View;

static int inside(int64_t start, int64_t length, int64_t size) {
    return start >= 0 && length > 0 && size <= INT32_MAX / 4 && length <= size && start <= size - length;
}

static int plan(const View *v, int64_t height, int64_t width, Axis *rows, Axis *columns) {
    int64_t turned_height = v->swap ? v->width : v->height, turned_width = v->swap ? v->height : v->width;
    return inside(v->top, v->height, height) && inside(v->left, v->width, width) && v->filter >= 1 && v->filter <= 3 &&
           inside(v->row, v->out_height, v->scaled_height) && inside(v->column, v->out_width, v->scaled_width) &&
           plan_axis(rows, turned_height, v->scaled_height, v->row, v->out_height, v->upside_down, v->filter) &&
           plan_axis(columns, turned_width, v->scaled_width, v->column, v->out_width, v->mirror, v->filter);
}

/* The stored pixels that the view's outputs depend on. */
static Region needed(const View *v, const Axis *rows, const Axis *columns) {
    const Axis *down = v->swap ? columns : rows, *across = v->swap ? rows : columns;
    int64_t top = v->top + (v->rows_back ? v->height - down->high : down->low);
    int64_t left = v->left + (v->columns_back ? v->width - across->high : across->low);
    return (Region){top, top + down->high - down->low, left, left + across->high - across->low};
}

static int turn(Pixels *pixels, const View *v, int64_t height, int64_t width, Scratch *scratch) {
    if (!reserve(scratch, 3 * height * width)) return 0;
    ptrdiff_t stride = 3 * (v->swap ? height : width), down = v->swap ? 3 : stride, across = v->swap ? stride : 3;
    for (int64_t y = 0; y < height; y++) {
        uint8_t *line = scratch->data + (v->rows_back ? height - 1 - y : y) * down;
        for (int64_t x = 0; x < width; x++)
            memcpy(line + (v->columns_back ? width - 1 - x : x) * across, pixels->data + y * pixels->stride + 3 * x, 3);
    }
    *pixels = (Pixels){scratch->data, scratch->data + scratch->size, stride};
    return 1;
}

static int cut(const uint8_t *data, const Image *image, const View *views, Axis *axes, int portable,
               DecodeRegion *decode, Scratch *scratch) {
    int64_t shrink = MAX(1, image->shrink);
    int64_t height = (image->height + shrink - 1) / shrink, width = (image->width + shrink - 1) / shrink;
    Region all = {height, 0, width, 0};
    for (int64_t i = 0; i < image->views; i++) {
        if (!plan(views + i, height, width, axes + 2 * i, axes + 2 * i + 1)) return 0;
        Region r = needed(views + i, axes + 2 * i, axes + 2 * i + 1);
        all = (Region){MIN(all.top, r.top), MAX(all.bottom, r.bottom), MIN(all.left, r.left), MAX(all.right, r.right)};
    }
    Pixels pixels;
    if (!image->shrink) {
        if (image->size < 3 * height * width) return 0;
        pixels = (Pixels){data + 3 * (all.top * width + all.left), data + image->size, 3 * width};
    } else if (!decode || !decode(data, image->size, image->height, image->width, shrink, all, scratch, &pixels)) {
        return 0;
    }
    for (int64_t i = 0; i < image->views; i++) {
        const View *v = views + i;
        Region r = needed(v, axes + 2 * i, axes + 2 * i + 1);
        Pixels part = pixels;
        part.data += (r.top - all.top) * pixels.stride + 3 * (r.left - all.left);
        int turned = v->swap || v->rows_back || v->columns_back;
        if (turned && !turn(&part, v, r.bottom - r.top, r.right - r.left, scratch + 1)) return 0;
        uint8_t *out = (uint8_t *)(intptr_t)v->out;
        if (!resize(part, axes + 2 * i, axes + 2 * i + 1, v->vertical_first, portable, scratch + 2, out)) return 0;
    }
    return 1;
}

/* `views` holds those of each image in turn. An image that is not `done` may have its outputs half written.
 * Without `decode`, no JPEG is done. */
EXPORT void lp_cut(int64_t count, const uint8_t **data, const Image *images, const View *views, int64_t portable,
                   DecodeRegion *decode, int64_t *done) {
    Scratch scratch[3] = {{0}};
    for (int64_t i = 0; i < count; views += images[i++].views) {
        Axis *axes = images[i].views > 0 ? calloc(2 * images[i].views, sizeof(Axis)) : NULL;
        done[i] = axes && cut(data[i], images + i, views, axes, portable, decode, scratch);
        for (int64_t a = 0; axes && a < 2 * images[i].views; a++) free(axes[a].first);
        free(axes);
    }
    for (int i = 0; i < 3; i++) free(scratch[i].data);
}

/* The size of each regular file, or -1. */
EXPORT void lp_sizes(int64_t count, const char **paths, int64_t *sizes) {
    struct stat status;
    for (int64_t i = 0; i < count; i++)
        sizes[i] = !stat(paths[i], &status) && S_ISREG(status.st_mode) ? status.st_size : -1;
}

#ifdef __APPLE__
#define st_ctim st_ctimespec
#endif

/* The inode, the size and the time of change of each file. Those of a missing file are left as they are. */
EXPORT void lp_stamps(int64_t count, const char **paths, int64_t *stamps) {
    struct stat status;
    for (int64_t i = 0; i < count; i++, stamps += 3) {
        if (stat(paths[i], &status)) continue;
        stamps[0] = status.st_ino;
        stamps[1] = status.st_size;
        stamps[2] = status.st_ctim.tv_sec * INT64_C(1000000000) + status.st_ctim.tv_nsec;
    }
}

/* Read `sizes[i]` bytes at `starts[i]`, or with a start of -1 a whole file of that size. Failures set it to -1. */
EXPORT void lp_read(int64_t count, const char **paths, const int64_t *starts, int64_t *sizes, char **out) {
    for (int64_t i = 0; i < count; i++) {
        int file = sizes[i] < 0 ? -1 : open(paths[i], O_RDONLY | O_CLOEXEC);
        int64_t got = 0, more = 0;
        struct stat status;
        while (file >= 0 && got < sizes[i] && (more = pread(file, out[i] + got, sizes[i] - got, MAX(0, starts[i]) + got)) > 0)
            got += more;
        if (file < 0 || got < sizes[i] || (starts[i] < 0 && (fstat(file, &status) || status.st_size != got))) sizes[i] = -1;
        if (file >= 0) close(file);
    }
}

/* Replace the offset of each JPEG's scan with that of the end of its end marker, or with 0: see `after_scan`. */
EXPORT void lp_scan_ends(int64_t count, const uint8_t **files, const int64_t *sizes, int64_t *offsets) {
    for (int64_t i = 0; i < count; i++) {
        const uint8_t *end = offsets[i] < sizes[i] ? after_scan(files[i] + offsets[i], files[i] + sizes[i]) : NULL;
        offsets[i] = end ? end - files[i] : 0;
    }
}

EXPORT void lp_join(int64_t count, const uint8_t **files, const int64_t *sizes, uint8_t *out) {
    for (int64_t i = 0; i < count; out += sizes[i++]) memcpy(out, files[i], sizes[i]);
}
