/* Writes a row of x in the form that a matrix's product reads.
 *
 * Floats are [passes][rows][DEPTH]. Integers are [slices][rows] records, followed by each row's unit, which
 * is the value of an integer 1. A row is rounded by its own values alone, so its neighbours change nothing.
 */
#pragma once
#include "vector.h"

typedef struct {
    int16_t x[SLICE];
} Words;

/* An input is `x * scale` units. `offsets` start a block's sums, and take the weights' zero point out. */
typedef struct {
    int8_t x[SLICE];
    uint32_t scales[BLOCKS], offsets[BLOCKS];
    float drops[BLOCKS]; /* -LIFT * scale, which is exact */
} Bytes;

/* Floats near LIFT are one apart, so adding a small integer to its bits adds that much to its value. */
#define LIFT 0x1.8p23f
enum { LIFT_BITS = 0x4b400000 };

/* Where the dot product wants unsigned weights, this is added to signed ones. */
#ifndef INT8_MIDDLE
#define INT8_MIDDLE 128
#endif
#define MIDDLE(type) ((type) == INT4 ? 8 : (type) == FP4 ? 12 : INT8_MIDDLE)
#define RECORD(product) ((product) == WORDS ? sizeof(Words) : sizeof(Bytes))

INLINE long staged_type(const Linear *job) { return job->matrix.type == PAIRS ? BF16 : F32; }

/* A staged row of bfloat16 fills only the first half of its room. */
INLINE char *staged_at(const Linear *job, long row, long input) {
    float *pass = job->staged + (input / DEPTH * job->rows + row) * DEPTH;
    return (char *)pass + input % DEPTH * SIZE(staged_type(job));
}

INLINE char *record_at(const Linear *job, long row, long input) {
    return (char *)job->staged + (input / SLICE * job->rows + row) * RECORD(job->matrix.product);
}

INLINE float *units_of(const Linear *job) { return (float *)record_at(job, 0, job->matrix.inputs + SLICE - 1); }

/* Compares bits, which the compiler can vectorise, and which lets a NaN through. */
INLINE float largest_size(const float *x, long count) {
    int32_t largest = 0, size;
    for (long i = 0; i < count; i++) memcpy(&size, x + i, 4), largest = MAX(largest, size & 0x7fffffff);
    float result;
    return memcpy(&result, &largest, 4), result;
}

INLINE int32_t nearest(float x) {
    uint32_t whole;
    x += LIFT;
    return memcpy(&whole, &x, 4), whole - LIFT_BITS;
}

/* BYTES sums in 16 bits, two to a column, so its scale and offset come as pairs. DOTS sums in 32. */
INLINE void round_block(Bytes *restrict to, long block, const float *restrict x, int32_t scale, float factor,
                        const Matrix *matrix) {
    const float float_scale = scale;
    int32_t rounded[BLOCK], sums[4] = {0};
    for (int i = 0; i < BLOCK; i++) rounded[i] = nearest(x[i] * factor);
    _Pragma("GCC unroll 1") for (int i = 0; i < BLOCK; i++) to->x[block * BLOCK + i] = rounded[i];
    _Pragma("GCC unroll 1") for (int i = 0; i < BLOCK; i += 4)
        for (int j = 0; j < 4; j++) sums[j] += rounded[i + j];
    const int32_t zero = matrix->zeros ? 1 : MIDDLE(matrix->type);
    const uint32_t low = -zero * (sums[0] + sums[1]), high = -zero * (sums[2] + sums[3]);
    if (matrix->product == BYTES) {
        to->offsets[block] = (low & 0xffff) | high << 16;
        to->scales[block] = scale * 0x10001;
    } else {
        to->offsets[block] = low + high + LIFT_BITS;
        to->drops[block] = -LIFT * float_scale;
        memcpy(to->scales + block, &float_scale, 4);
    }
}

OUTLINE void stage_integers(const Linear *job, long row, const char *from, long type) {
    const long inputs = job->matrix.inputs, padded = CEIL_DIV(inputs, BLOCK) * BLOCK;
    const int words = job->matrix.product == WORDS;
    float copy[padded];
    const float *x = (const float *)from;
    if (type != F32 || padded > inputs) {
        read_row(copy, from, inputs, type), x = copy;
        memset(copy + inputs, 0, (padded - inputs) * sizeof(float));
    }
    /* Each stage has its own loop over the blocks, so that one block's latency hides behind the next's. */
    const long blocks = words ? 0 : padded / BLOCK;
    float sizes[blocks + LANES], factors[blocks + LANES];
    int32_t scales[blocks + LANES];
    store(sizes, blocks, F32, splat(0));
    for (long b = 0; b < blocks; b++) sizes[b] = largest_size(x + b * BLOCK, BLOCK);
    const float largest = words ? largest_size(x, padded) : largest_size(sizes, blocks);
    const float unit = largest / (words ? INT16_MAX : 127 * INT16_MAX);
    const float per_unit = unit > 1e-37f ? 1 / unit : 0;
    units_of(job)[row] = job->matrix.type == FP4 ? unit / 2 : unit; /* FP4 is doubled to make it whole. */
    for (long b = 0; b < blocks; b += LANES) {
        const vec least = load(sizes, b, F32) * per_unit / 127.f, most = splat(INT16_MAX - 1);
        const ints scale = __builtin_convertvector(choose(least < most, least, most), ints) + 1;
        memcpy(scales + b, &scale, sizeof scale);
        store(factors, b, F32, per_unit / __builtin_convertvector(scale, vec));
    }
    for (long b = 0; b < blocks; b += BLOCKS) {
        Bytes *record = (Bytes *)record_at(job, row, b * BLOCK);
        for (long i = b; i < MIN(blocks, b + BLOCKS); i++)
            round_block(record, i - b, x + i * BLOCK, scales[i], factors[i], &job->matrix);
    }
    for (long start = 0; words && start < padded; start += SLICE) {
        Words *record = (Words *)record_at(job, row, start);
        for (long i = 0, depth = MIN(SLICE, padded - start); i < depth; i++)
            record->x[i] = nearest(x[start + i] * per_unit);
    }
}

INLINE void stage_row(const Linear *job, long row, const char *from, long type) {
    if (job->matrix.product != FLOATS) return stage_integers(job, row, from, type);
    for (long start = 0; start < job->matrix.inputs; start += DEPTH)
        convert_row(staged_at(job, row, start), staged_type(job), from + start * SIZE(type), type,
                    MIN(DEPTH, job->matrix.inputs - start));
}

static void stage(const void *arg, long row) {
    const Linear *job = arg;
    stage_row(job, row, (const char *)job->x + row * job->matrix.inputs * SIZE(job->type), job->type);
}
