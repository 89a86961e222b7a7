/* libjpeg-turbo does all the parsing. A file that it warns of is refused here, and left to Pillow. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>
#include <jerror.h>

#include "kernel.h"

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2000006
#error "libjpeg-turbo 2.0.6 or later is needed: earlier versions decode some regions wrongly"
#endif

EXPORT int lp_version(void) { return VERSION; }

typedef struct {
    struct jpeg_decompress_struct info;
    struct jpeg_error_mgr errors;
    struct jpeg_source_mgr source;
    jmp_buf refused;
    const uint8_t *rest; /* What follows the bytes that `source` holds. */
    size_t rest_size;
    int skipping;
} Decoder;

static void refuse(j_common_ptr info) { longjmp(((Decoder *)info)->refused, 1); }

static void on_message(j_common_ptr info, int level) {
    if (level < 0 && !(((Decoder *)info)->skipping && info->err->msg_code == JWRN_EXTRANEOUS_DATA)) refuse(info);
}

static void nothing(j_decompress_ptr info) { (void)info; }

static boolean refill(j_decompress_ptr info) {
    Decoder *decoder = (Decoder *)info;
    if (!decoder->rest_size) refuse((j_common_ptr)info);
    info->src->next_input_byte = decoder->rest;
    info->src->bytes_in_buffer = decoder->rest_size;
    decoder->rest_size = 0;
    return TRUE;
}

static void skip(j_decompress_ptr info, long count) {
    if (count < 0 || (size_t)count > info->src->bytes_in_buffer) refuse((j_common_ptr)info);
    info->src->next_input_byte += count;
    info->src->bytes_in_buffer -= count;
}

/* A new decoder for each file, so that none can use another's tables. */
static void begin(Decoder *decoder, const uint8_t *data, size_t size) {
    decoder->info.err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = refuse;
    decoder->errors.emit_message = on_message;
    jpeg_create_decompress(&decoder->info);
    decoder->source = (struct jpeg_source_mgr){data, size, nothing, refill, skip, jpeg_resync_to_restart, nothing};
    decoder->info.src = &decoder->source;
}

static int read_header(j_decompress_ptr info) {
    jpeg_read_header(info, TRUE);
    int grey_or_colour = info->jpeg_color_space == JCS_YCbCr || info->jpeg_color_space == JCS_GRAYSCALE;
    return grey_or_colour && info->data_precision == 8 && !info->arith_code;
}

/* Where the first Exif block is, in place of a copy of it. */
static boolean note_exif(j_decompress_ptr info) {
    const uint8_t *at = info->src->next_input_byte, **exif = info->client_data;
    skip(info, 2);
    long size = (at[0] << 8 | at[1]) - 2;
    skip(info, size);
    if (!exif[0] && size >= 6 && !memcmp(at + 2, "Exif\0", 6)) exif[0] = at + 2, exif[1] = at + 2 + size;
    return TRUE;
}

static void header(Decoder *decoder, const uint8_t *data, size_t size, int64_t *facts) {
    const uint8_t *exif[2] = {NULL, NULL};
    if (setjmp(decoder->refused)) return;
    begin(decoder, data, size);
    decoder->info.client_data = exif;
    jpeg_set_marker_processor(&decoder->info, JPEG_APP0 + 1, note_exif);
    if (!read_header(&decoder->info)) return;
    facts[0] = decoder->info.image_height, facts[1] = decoder->info.image_width;
    if (exif[0]) facts[2] = exif[0] - data, facts[3] = exif[1] - data;
}

/* For each file: height, width, and the start and end of its Exif block. They stay 0 for a file that is refused. */
EXPORT void lp_headers(int64_t count, const uint8_t **files, const int64_t *sizes, int64_t *facts) {
    for (int64_t i = 0; i < count; i++) {
        Decoder decoder = {0};
        header(&decoder, files[i], sizes[i], facts + 4 * i);
        jpeg_destroy_decompress(&decoder.info);
    }
}

static int cannot_fail(Decoder *decoder, const uint8_t *data, size_t size, int64_t height, int64_t width) {
    j_decompress_ptr info = &decoder->info;
    if (setjmp(decoder->refused)) return 0;
    begin(decoder, data, size);
    if (!read_header(info) || info->image_height != height || info->image_width != width) return 0;
    if (jpeg_has_multiple_scans(info) || !after_scan(info->src->next_input_byte, data + size)) return 0;
    info->out_color_space = JCS_RGB;
    return jpeg_start_decompress(info); /* This checks the tables, and decodes nothing yet. */
}

/* Whether decoding is sure to end without an error. Past the tables, only a marker or the end of the file can cause
 * one: libjpeg meets any other damage with a warning. */
EXPORT int lp_cannot_fail(const uint8_t *data, int64_t size, int64_t height, int64_t width) {
    Decoder decoder = {0};
    int sure = cannot_fail(&decoder, data, size, height, width);
    jpeg_destroy_decompress(&decoder.info);
    return sure;
}

/* After stopping early, have libjpeg read the markers that are left as a stream of their own. A file that is cut
 * short, or that starts over, is then refused whichever rows were wanted. */
static int ends_well(Decoder *decoder) {
    static const uint8_t start_of_image[] = {0xFF, 0xD8};
    int pending = decoder->info.unread_marker;
    if (pending && (pending < JPEG_RST0 || pending > JPEG_RST0 + 7)) return pending == JPEG_EOI;
    decoder->rest = decoder->source.next_input_byte;
    decoder->rest_size = decoder->source.bytes_in_buffer;
    if (after_scan(decoder->rest, decoder->rest + decoder->rest_size)) return 1; /* The same answer, sooner. */
    decoder->source.next_input_byte = start_of_image;
    decoder->source.bytes_in_buffer = 2;
    decoder->skipping = 1;
    jpeg_abort_decompress(&decoder->info);
    return jpeg_read_header(&decoder->info, FALSE) == JPEG_HEADER_TABLES_ONLY;
}

/* An unfinished progressive file is smoothed, in a way that differs between versions of libjpeg. */
static int has_all_scans(j_decompress_ptr info) {
    for (int c = 0; info->coef_bits && c < info->num_components; c++)
        for (int k = 0; k < DCTSIZE2; k++)
            if (info->coef_bits[c][k]) return 0;
    return 1;
}

/* Regions are known to be exact for 4:4:4, 4:2:2, 4:2:0 and grey. Other files are decoded from their first row. */
static int has_usual_sampling(j_decompress_ptr info) {
    const jpeg_component_info *parts = info->comp_info;
    for (int c = 1; c < info->num_components; c++)
        if (parts[c].h_samp_factor != 1 || parts[c].v_samp_factor != 1) return 0;
    return parts->v_samp_factor <= parts->h_samp_factor && parts->h_samp_factor <= (info->num_components > 1 ? 2 : 1);
}

static int read_region(Decoder *decoder, int shrink, Region region, Scratch *scratch, Pixels *out) {
    j_decompress_ptr info = &decoder->info;
    info->out_color_space = JCS_RGB;
    info->do_block_smoothing = FALSE; /* It is for unfinished files, and 2.0.90 misplaces it in a region. */
    info->scale_num = 1, info->scale_denom = shrink;
    jpeg_start_decompress(info);
    if (region.bottom > info->output_height || region.right > info->output_width || !has_all_scans(info)) return 0;
    JDIMENSION left = 0, columns = info->output_width;
    if (has_usual_sampling(info)) {
        /* Chroma is interpolated from its neighbours, and by another method in a very narrow strip. */
        int64_t margin = region.right - region.left < 8 ? 8 : 2;
        left = MAX(0, region.left - margin), columns = MIN(info->output_width, region.right + margin) - left;
        jpeg_crop_scanline(info, &left, &columns);
        if (region.top) jpeg_skip_scanlines(info, region.top);
    }
    ptrdiff_t stride = (3 * (ptrdiff_t)columns + 31) / 32 * 32, top = info->output_scanline;
    if (top > region.top || !reserve(scratch, (region.bottom - top) * stride)) return 0;
    while (info->output_scanline < region.bottom) {
        JSAMPROW rows[16];
        int count = MIN(16, region.bottom - info->output_scanline);
        for (int i = 0; i < count; i++) rows[i] = scratch->data + (info->output_scanline - top + i) * stride;
        if (!jpeg_read_scanlines(info, rows, count)) return 0;
    }
    *out = (Pixels){scratch->data + (region.top - top) * stride + 3 * (region.left - left),
                    scratch->data + scratch->size, stride};
    return jpeg_input_complete(info) || ends_well(decoder);
}

static int guarded(Decoder *decoder, const uint8_t *data, size_t size, int64_t height, int64_t width, int shrink,
                   Region region, Scratch *scratch, Pixels *out) {
    if (setjmp(decoder->refused)) return 0;
    begin(decoder, data, size);
    /* The caller has checked this size against its limit. */
    if (!read_header(&decoder->info) || decoder->info.image_height != height || decoder->info.image_width != width)
        return 0;
    return read_region(decoder, shrink, region, scratch, out);
}

/* `region` is among the pixels of the image at 1/shrink of its size, and `out` then starts at its corner. */
EXPORT int lp_decode_region(const uint8_t *data, size_t size, int64_t height, int64_t width, int shrink, Region region,
                            Scratch *scratch, Pixels *out) {
    Decoder decoder = {0};
    int done = guarded(&decoder, data, size, height, width, shrink, region, scratch, out);
    jpeg_destroy_decompress(&decoder.info);
    return done;
}
