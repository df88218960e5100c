/* Multiplying quantised weights. A slice of a task's codes is unpacked into L1, and then serves every row.
 *
 * FLOATS unpacks to scaled float32, so it is exact. The other products take integer activations (stage.h):
 *   WORDS  16-bit activations and int8 weights. `maddubs` would overflow on those, and is no quicker.
 *   BYTES  8-bit activations and 4-bit weights, by `maddubs`. A block's sums fit in 16 bits.
 *   DOTS   8-bit activations and any integer weights, by VNNI or Arm's `sdot`.
 *
 * Codes are [tasks][inputs / n][COLUMNS][n], where a lane takes n inputs: 1, 2, 4 and 4 in the order above.
 * Four-bit codes have a panel's second vector in the high nibbles of its first. Inputs are padded to a BLOCK.
 */
#pragma once
#include "gemm.h"

typedef int8_t bytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t words __attribute__((vector_size(4 * LANES)));
typedef int8_t half_bytes __attribute__((vector_size(2 * LANES)));

#ifdef MADD_WORDS
#define MADD_PRODUCTS (1 << WORDS | 1 << BYTES)
#else
#define MADD_PRODUCTS 0
#define MADD_WORDS(a, b) (b)
#define MADD_BYTES(a, b) (b)
#endif
#ifdef DOT_BYTES
#define DOT_PRODUCTS (1 << DOTS)
#else
#define DOT_PRODUCTS 0
#define DOT_BYTES(weights, x, acc) (acc)
#endif
#ifndef IN_REGISTER
#define IN_REGISTER(v)
#endif
#ifndef BYTES_TO_WORDS
#define BYTES_TO_WORDS(h) __builtin_convertvector(h, words)
#endif
enum { PRODUCTS = 1 << FLOATS | MADD_PRODUCTS | DOT_PRODUCTS };
enum { VECTORS = COLUMNS / LANES, INTEGER_ROWS = 6, SLICES_AHEAD = 2 };

#define CODE_BYTES(type, count) ((long)(type) >= INT4 ? (count) / 2 : (count))
#define PER_LANE(product) ((product) == WORDS ? 2 : 4)

typedef struct {
    ints weights[PANELS][SLICE / 2][2];
    vec scales[SLICE / BLOCK][VECTORS];
    ints zeros[SLICE / BLOCK][VECTORS];
} Unpacked;

/* Memory should be busy throughout, so each tile prefetches a share of a later slice. */
typedef struct {
    const char *next;
    long lines;
} Prefetch;

INLINE void prefetch_some(Prefetch *ahead) {
    for (long i = 0; i < ahead->lines; i++, ahead->next += 64) __builtin_prefetch(ahead->next);
}

/* Twice the value of each E2M1 code: 0, 1, 2, 3, 4, 6, 8, 12, and then the same below zero. */
#define DOUBLED_FP4(code)                                                                                  \
    ({                                                                                                     \
        __typeof__(code) size = (code) & 7, negative = (code) > 7;                                         \
        size += ((size > 4) & (size - 4)) + ((size == 7) & 2);                                             \
        (size ^ negative) - negative;                                                                      \
    })

INLINE void load_scales(vec *to, const Matrix *matrix, long at) {
    UNROLLED (int v = 0; v < VECTORS; v++) to[v] = load(matrix->scales, at + v * LANES, matrix->scale_type);
}

INLINE ints load_zeros(const Matrix *matrix, long at) {
    return (ints)BYTES_TO_INTS(load_quarters(matrix->zeros + at));
}

/* `group_at` is where the task's scales begin. The result is laid out as `pack` lays out float32. */
INLINE void unpack_floats(float *to, const char *codes, const Matrix *matrix, long group_at, long start,
                          long depth, const long type) {
    for (long k = 0; k < depth;) {
        const long group = (start + k) / matrix->group, at = group_at + group * COLUMNS;
        vec scales[VECTORS];
        ints zeros[VECTORS];
        load_scales(scales, matrix, at);
        UNROLLED (int v = 0; v < VECTORS; v++) {
            scales[v] *= type == FP4 ? 0.5f : SHORTFALL(type);
            zeros[v] = type == INT4 && matrix->zeros ? load_zeros(matrix, at + v * LANES) : MIDDLE(INT4) + (ints){0};
        }
        for (long end = MIN(depth, (group + 1) * matrix->group - start); k < end; k++) {
            const char *line = codes + CODE_BYTES(type, k * COLUMNS);
            __builtin_prefetch(line + CODE_BYTES(type, SLICES_AHEAD * SLICE * COLUMNS));
            UNROLLED (int v = 0; v < VECTORS; v++) {
                ints code = (ints)BYTES_TO_INTS(load_quarters(line + CODE_BYTES(type, v) * LANES));
                ints nibble = code >> v % 2 * 4 & 15;
                code = type == INT4 ? nibble - zeros[v] : type == FP4 ? DOUBLED_FP4(nibble) : code;
                vec value = type == FP8 ? load(line, v * LANES, FP8) : __builtin_convertvector(code, vec);
                store(to, (v / 2 * depth + k) * PANEL + v % 2 * LANES, F32, value * scales[v]);
            }
        }
    }
}

INLINE void unpack_integers(Unpacked *to, const char *codes, long depth, const long type, const long product) {
    for (long step = 0; step < depth / PER_LANE(product); step++)
        UNROLLED (int v = 0; v < VECTORS; v++) {
            const long vector = step * CODE_BYTES(type, VECTORS) + CODE_BYTES(type, v);
            const char *from = codes + vector * LANES * PER_LANE(product);
            ints *weights = &to->weights[v / 2][step][v % 2];
            if (product == WORDS) {
                half_bytes narrow;
                memcpy(&narrow, from, sizeof narrow);
                *weights = (ints)BYTES_TO_WORDS(narrow);
                continue;
            }
            const bits all = (bits)load(from, 0, F32);
            bytes nibbles = (bytes)(all >> v % 2 * 4 & 0x0f0f0f0f);
            if (type == INT8) *weights = (ints)(all ^ INT8_MIDDLE * 0x01010101u);
            else *weights = (ints)(type == FP4 ? DOUBLED_FP4(nibbles) + MIDDLE(FP4) : nibbles);
        }
}

INLINE ints splat_bits(const void *from) {
    int32_t all;
    return memcpy(&all, from, 4), all + (ints){0};
}

/* Adds `rows` records times one panel to `sums`, scaling the integer sums after every `span` inputs. */
INLINE void integer_tile(float *sums, const char *records, const Unpacked *slice, long panel, long depth,
                         long span, int has_zeros, Prefetch *ahead, const int rows, const long product) {
    const Bytes *as_bytes = (const Bytes *)records;
    const ints (*weights)[2] = slice->weights[panel];
    for (long start = 0; start < depth; start += span) {
        const long block = start / BLOCK, stop = MIN(start + span, depth) / BLOCK;
        ints acc[INTEGER_ROWS][2];
        UNROLLED (int r = 0; r < rows; r++)
            acc[r][0] = acc[r][1] = product == WORDS ? (ints){0} : splat_bits(as_bytes[r].offsets + block);
        if (product != WORDS && has_zeros)
            UNROLLED (int i = 0; i < 2 * rows; i++) {
                ints *sum = &acc[i / 2][i % 2], zeros = slice->zeros[block][2 * panel + i % 2];
                *sum = product == BYTES ? (ints)((words)*sum * (words)(zeros | zeros << 16)) : *sum * zeros;
            }
        for (long b = block; b < (product == WORDS ? stop : block + 1); b++) {
            prefetch_some(ahead);
            const char *x = records + b * BLOCK / PER_LANE(product) * 4;
            const int steps = BLOCK / PER_LANE(product);
            _Pragma("GCC unroll 8") for (int step = 0; step < steps; step++, weights++) {
                const ints both[2] = {weights[0][0], weights[0][1]};
                UNROLLED (int r = 0; r < rows; r++) {
                    const ints factor = splat_bits(x + r * RECORD(product) + 4 * step);
                    UNROLLED (int v = 0; v < 2; v++) {
                        ints sum = acc[r][v];
                        if (product == WORDS) sum += (ints)MADD_WORDS(both[v], factor);
                        if (product == BYTES) sum = (ints)((words)sum + (words)MADD_BYTES(both[v], factor));
                        if (product == DOTS) sum = DOT_BYTES(both[v], factor, sum);
                        IN_REGISTER(sum); /* Otherwise gcc reorders the additions, and spills. */
                        acc[r][v] = sum;
                    }
                }
            }
        }
        UNROLLED (int r = 0; r < rows; r++) {
            const ints scale = product == WORDS ? (ints){0} : splat_bits(as_bytes[r].scales + block);
            UNROLLED (int v = 0; v < 2; v++) {
                vec sum = __builtin_convertvector(product == BYTES ? (ints)MADD_WORDS(acc[r][v], scale) : acc[r][v], vec);
                const long at = r * COLUMNS + v * LANES;
                if (product == DOTS) sum *= (vec)scale;
                store(sums, at, F32, FMA(sum, slice->scales[block][2 * panel + v], load(sums, at, F32)));
            }
        }
    }
}

INLINE void multiply_integers(float *sums, const Linear *job, long first, long rows, const char *codes,
                              long group_at, const long product) {
    const Matrix *matrix = &job->matrix;
    const long type = matrix->type, padded = CEIL_DIV(matrix->inputs, BLOCK) * BLOCK;
    const long tiles = CEIL_DIV(rows, INTEGER_ROWS), slice_bytes = CODE_BYTES(type, SLICE * COLUMNS);
    const long span = product == WORDS ? MIN(SLICE, matrix->group & -matrix->group) : BLOCK;
    const long lines = CEIL_DIV(slice_bytes / 64, tiles * PANELS * SLICE / BLOCK);
    const int has_zeros = matrix->zeros != 0;
    Unpacked slice;
    for (long start = 0, group_end = matrix->group; start < padded; start += SLICE, codes += slice_bytes) {
        const long depth = MIN(SLICE, padded - start);
        for (long b = 0; b < depth / BLOCK; b++) {
            if (start + b * BLOCK == group_end) group_at += COLUMNS, group_end += matrix->group;
            __builtin_prefetch(matrix->scales + (group_at + 16 * COLUMNS) * SIZE(matrix->scale_type));
            load_scales(slice.scales[b], matrix, group_at);
            for (int v = 0; has_zeros && v < VECTORS; v++) slice.zeros[b][v] = load_zeros(matrix, group_at + v * LANES);
        }
        if (product != BYTES) WHEN(INT8, type, unpack_integers(&slice, codes, depth, N, product))
        if (product != WORDS) WHEN(INT4, type, unpack_integers(&slice, codes, depth, N, product))
        if (product != WORDS) WHEN(FP4, type, unpack_integers(&slice, codes, depth, N, product))
        Prefetch ahead = {codes + SLICES_AHEAD * slice_bytes, lines};
        const char *records = record_at(job, first, start);
        for (long row = 0, left = rows; left; row = rows - left) {
            const long count = left > 8 ? INTEGER_ROWS : left > INTEGER_ROWS ? 4 : left;
            for (long p = 0; p < PANELS; p++) {
                UP_TO_6(0, count, integer_tile(sums + row * COLUMNS + p * PANEL, records + row * RECORD(product),
                                               &slice, p, depth, span, has_zeros, &ahead, N, product))
            }
            left -= count;
        }
    }
    const float *units = units_of(job) + first;
    for (long r = 0; r < rows; r++)
        UNROLLED (int c = 0; c < COLUMNS; c += LANES)
            store(sums, r * COLUMNS + c, F32, load(sums, r * COLUMNS + c, F32) * units[r]);
}

/* As `multiply_floats`. `sums` starts at zero. */
OUTLINE void multiply_quantized(float *sums, const Linear *job, long first, long rows, long column) {
    const Matrix *matrix = &job->matrix;
    const long type = matrix->type, group_at = column * CEIL_DIV(matrix->inputs, matrix->group);
    const char *codes = matrix->packed + CODE_BYTES(type, column * CEIL_DIV(matrix->inputs, BLOCK) * BLOCK);
#define INTEGERS(p) if (PRODUCTS >> p & 1) WHEN(p, matrix->product, multiply_integers(sums, job, first, rows, codes, group_at, N))
    INTEGERS(WORDS) INTEGERS(BYTES) INTEGERS(DOTS)
    for (long start = 0; matrix->product == FLOATS && start < matrix->inputs; start += SLICE) {
        const long depth = MIN(SLICE, matrix->inputs - start);
        float weights[SLICE * COLUMNS] __attribute__((aligned(64)));
#define UNPACK unpack_floats(weights, codes + CODE_BYTES(N, start * COLUMNS), matrix, group_at, start, depth, N)
        WHEN(FP8, type, UNPACK) WHEN(INT8, type, UNPACK) WHEN(INT4, type, UNPACK) WHEN(FP4, type, UNPACK)
        float32_pass(sums, (const float *)staged_at(job, first, start), (const char *)weights, depth, rows);
    }
}
