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
enum { VECTORS = COLUMNS / LANES, INTEGER_ROWS = 6, SLICES_AHEAD = 2, ROW_AHEAD = 2048 };

#define EACH_INTEGER_CODE(type, call) { WHEN(INT8, type, call) WHEN(INT4, type, call) WHEN(FP4, type, call) }
#define EACH_INTEGER_PRODUCT(product, call)                                                                \
    if (MADD_PRODUCTS) { WHEN(WORDS, product, call) WHEN(BYTES, product, call) }                           \
    if (DOT_PRODUCTS != 0) WHEN(DOTS, product, call)
#define CODE_BYTES(type, count) ((long)(type) >= INT4 ? (count) / 2 : (count))
#define PER_LANE(product) ((product) == WORDS ? 2 : 4)

typedef struct {
    ints weights[PANELS][SLICE / 2][2];
    vec scales[BLOCKS][VECTORS];
    ints zeros[BLOCKS][VECTORS];
    long blocks, run, has_zeros;
    const char *prefetch_next;
    long prefetch_lines;
} Unpacked;

/* Memory should be busy throughout, so each block of each tile prefetches a share of a later slice. */
INLINE void prefetch_some(Unpacked *slice) {
    const char *next = slice->prefetch_next, *end = next + 64 * slice->prefetch_lines;
    slice->prefetch_next = end;
    do __builtin_prefetch(next); while ((next += 64) < end);
}

/* Twice the value of each E2M1 code: 0, 1, 2, 3, 4, 6, 8, 12, and then the same below zero. */
#define DOUBLED_FP4(code)                                                                                  \
    ({                                                                                                     \
        __typeof__(code) size = (code) & 7, negative = (code) > 7;                                         \
        size += ((size > 4) & (size - 4)) + ((size == 7) & 2);                                             \
        (size ^ negative) - negative;                                                                      \
    })

INLINE void load_scales(vec *to, const Matrix *matrix, long at) {
    __builtin_prefetch(matrix->scales + (at + 16 * COLUMNS) * SIZE(matrix->scale_type));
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
            zeros[v] = MIDDLE(INT4) + (ints){0};
            if (type == INT4 && matrix->zeros) zeros[v] = load_zeros(matrix, at + v * LANES);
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

/* Vector `v` of a step's weights, as the product's instruction takes them. */
INLINE ints load_weights(const char *codes, long step, const int v, const long type, const long product) {
    const long vector = step * CODE_BYTES(type, VECTORS) + CODE_BYTES(type, v);
    const char *from = codes + vector * LANES * PER_LANE(product);
    half_bytes narrow;
    if (product == WORDS) return memcpy(&narrow, from, sizeof narrow), (ints)BYTES_TO_WORDS(narrow);
    const bits all = (bits)load(from, 0, F32);
    bytes nibbles = (bytes)(all >> v % 2 * 4 & 0x0f0f0f0f);
    if (type == INT8) return (ints)(all ^ INT8_MIDDLE * 0x01010101u);
    return (ints)(type == FP4 ? DOUBLED_FP4(nibbles) + MIDDLE(FP4) : nibbles);
}

INLINE ints splat_bits(const void *from) {
    int32_t all;
    return memcpy(&all, from, 4), all + (ints){0};
}

/* An integer sum starts, takes in weights and x, maybe loses the weights' own zeros, and ends as a float. */
INLINE ints start_sum(const char *record, long block, const long product) {
    return product == WORDS ? (ints){0} : splat_bits(((const Bytes *)record)->offsets + block);
}

INLINE ints apply_zeros(ints started, ints zeros, const long product) {
    if (product == BYTES) return (ints)((words)started * (words)(zeros | zeros << 16));
    return (started - LIFT_BITS) * zeros + LIFT_BITS;
}

INLINE ints add_to_sum(ints sum, ints weights, ints x, const long product) {
    if (product == WORDS) sum += (ints)MADD_WORDS(weights, x);
    if (product == BYTES) sum = (ints)((words)sum + (words)MADD_BYTES(weights, x));
    if (product == DOTS) sum = DOT_BYTES(weights, x, sum);
    IN_REGISTER(sum); /* Otherwise gcc reorders the additions, and spills. */
    return sum;
}

INLINE vec end_sum(ints sum, const char *record, long block, const long product) {
    if (product == WORDS) return __builtin_convertvector(sum, vec);
    const Bytes *from = (const Bytes *)record;
    const ints scale = splat_bits(from->scales + block);
    if (product == DOTS) return FMA((vec)sum, (vec)scale, splat(from->drops[block])); /* It began at LIFT. */
    return __builtin_convertvector((ints)MADD_WORDS(sum, scale), vec);
}

/* WORDS needs a new scale only with a new group, so its sums may run on over this many blocks. */
INLINE long run_blocks(const Matrix *matrix) { return MIN(SLICE, matrix->group & -matrix->group) / BLOCK; }

/* One row reads each weight once, so it unpacks in registers. It rounds as a tile does. */
INLINE void integer_row(float *sums, const Linear *job, long row, const char *codes, long group_at,
                        const long type, const long product) {
    const Matrix *matrix = &job->matrix;
    const long blocks = CEIL_DIV(matrix->inputs, BLOCK), run = product == WORDS ? run_blocks(matrix) : 1;
    const long block_bytes = CODE_BYTES(type, BLOCK * COLUMNS);
    const int steps = BLOCK / PER_LANE(product);
    vec totals[VECTORS] = {0}, scales[VECTORS];
    for (unsigned long block = 0, group_end = matrix->group; block < (unsigned long)blocks;) {
        if (block * BLOCK == group_end) group_at += COLUMNS, group_end += matrix->group;
        const char *record = record_at(job, row, block * BLOCK);
        ints acc[VECTORS];
        UNROLLED (int v = 0; v < VECTORS; v++) {
            acc[v] = start_sum(record, block % BLOCKS, product);
            if (matrix->zeros) acc[v] = apply_zeros(acc[v], load_zeros(matrix, group_at + v * LANES), product);
        }
        do {
            const char *x = record + block % BLOCKS * steps * 4;
            __asm__("" : "+r"(x));
            UNROLLED (int step = 0; step < steps; step++) {
                for (long byte = 0; byte < block_bytes / steps; byte += 64)
                    __builtin_prefetch(codes + ROW_AHEAD + step * block_bytes / steps + byte);
                const ints factor = splat_bits(x + 4 * step);
                UNROLLED (int v = 0; v < VECTORS; v++)
                    acc[v] = add_to_sum(acc[v], load_weights(codes, step, v, type, product), factor, product);
            }
            codes += block_bytes;
        } while (++block & (run - 1) && block < (unsigned long)blocks);
        load_scales(scales, matrix, group_at);
        UNROLLED (int v = 0; v < VECTORS; v++)
            totals[v] = FMA(end_sum(acc[v], record, (block - 1) % BLOCKS, product), scales[v], totals[v]);
    }
    memcpy(sums, totals, sizeof totals);
}

#define SUM_AT(i) ((i) / 2 * COLUMNS + (i) % 2 * LANES)

/* Adds `rows` records times one panel of the slice to `sums`. */
INLINE void integer_tile(float *sums, const char *records, Unpacked *slice, long panel, const int rows,
                         const long product) {
    const int steps = BLOCK / PER_LANE(product), holds_totals = REGISTERS >= 32;
    vec totals[INTEGER_ROWS][2];
    if (holds_totals)
        UNROLLED (int i = 0; i < 2 * rows; i++) totals[i / 2][i % 2] = load(sums, SUM_AT(i), F32);
    for (long block = 0; block < slice->blocks;) {
        ints acc[INTEGER_ROWS][2];
        UNROLLED (int r = 0; r < rows; r++)
            acc[r][0] = acc[r][1] = start_sum(records + r * RECORD(product), block, product);
        if (product != WORDS && slice->has_zeros)
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int v = 0; v < 2; v++)
                    acc[r][v] = apply_zeros(acc[r][v], slice->zeros[block][2 * panel + v], product);
        do {
            prefetch_some(slice);
            const ints (*weights)[2] = slice->weights[panel] + block * steps;
            const char *x = records + block * steps * 4;
            __asm__("" : "+r"(x)); /* Otherwise gcc keeps a pointer for each step and row. */
            UNROLLED (int step = 0; step < steps; step++) {
                const ints left = weights[step][0], right = weights[step][1];
                UNROLLED (int r = 0; r < rows; r++) {
                    const ints factor = splat_bits(x + r * RECORD(product) + 4 * step);
                    acc[r][0] = add_to_sum(acc[r][0], left, factor, product);
                    acc[r][1] = add_to_sum(acc[r][1], right, factor, product);
                }
            }
        } while (++block < slice->blocks && product == WORDS && block & (slice->run - 1));
        __asm__("" ::: "memory"); /* There are no registers left to load anything early. */
        UNROLLED (int r = 0; r < rows; r++) {
            const char *record = records + r * RECORD(product);
            const vec ended[2] = {end_sum(acc[r][0], record, block - 1, product),
                                  end_sum(acc[r][1], record, block - 1, product)};
            UNROLLED (int v = 0; v < 2; v++) {
                const long at = SUM_AT(2 * r + v);
                const vec scale = slice->scales[block - 1][2 * panel + v];
                if (holds_totals) totals[r][v] = FMA(ended[v], scale, totals[r][v]);
                else store(sums, at, F32, FMA(ended[v], scale, load(sums, at, F32)));
            }
        }
    }
    if (holds_totals)
        UNROLLED (int i = 0; i < 2 * rows; i++) store(sums, SUM_AT(i), F32, totals[i / 2][i % 2]);
}

INLINE void unpack_integers(Unpacked *to, const char *codes, const long type, const long product) {
    for (long step = 0, steps = to->blocks * BLOCK / PER_LANE(product); step < steps; step++) {
        ints line[VECTORS];
        UNROLLED (int v = 0; v < VECTORS; v++) line[v] = load_weights(codes, step, v, type, product);
        UNROLLED (int v = 0; v < VECTORS; v++) to->weights[v / 2][step][v % 2] = line[v];
    }
}

INLINE void integer_tiles(float *sums, const char *records, Unpacked *slice, long rows, const long product) {
    for (long count; rows; rows -= count, sums += count * COLUMNS, records += count * RECORD(product)) {
        count = rows > 8 ? INTEGER_ROWS : rows > INTEGER_ROWS ? 4 : rows;
        UP_TO_6(0, count, for (long p = 0; p < PANELS; p++)
            integer_tile(sums + p * PANEL, records, slice, p, N, product))
    }
}

OUTLINE void multiply_slice(float *sums, const char *records, Unpacked *slice, long rows, long product) {
    EACH_INTEGER_PRODUCT(product, integer_tiles(sums, records, slice, rows, N))
}

OUTLINE void multiply_integers(float *sums, const Linear *job, long first, long rows, const char *codes,
                               long group_at) {
    const Matrix *matrix = &job->matrix;
    const long type = matrix->type, padded = CEIL_DIV(matrix->inputs, BLOCK) * BLOCK;
    const long tiles = CEIL_DIV(rows, INTEGER_ROWS), slice_bytes = CODE_BYTES(type, SLICE * COLUMNS);
    Unpacked slice;
    slice.has_zeros = matrix->zeros != 0;
    slice.run = run_blocks(matrix);
    slice.prefetch_lines = CEIL_DIV(slice_bytes / 64, tiles * PANELS * BLOCKS);
    for (long start = 0, group_end = matrix->group; start < padded; start += SLICE, codes += slice_bytes) {
        slice.blocks = MIN(SLICE, padded - start) / BLOCK;
        slice.prefetch_next = codes + SLICES_AHEAD * slice_bytes;
        for (long b = 0; b < slice.blocks; b++) {
            if (start + b * BLOCK == group_end) group_at += COLUMNS, group_end += matrix->group;
            load_scales(slice.scales[b], matrix, group_at);
            for (int v = 0; slice.has_zeros && v < VECTORS; v++)
                slice.zeros[b][v] = load_zeros(matrix, group_at + v * LANES);
        }
        if (matrix->product == WORDS) unpack_integers(&slice, codes, INT8, WORDS);
        else EACH_INTEGER_CODE(type, unpack_integers(&slice, codes, N, DOTS))
        multiply_slice(sums, record_at(job, first, start), &slice, rows, matrix->product);
    }
}

OUTLINE void multiply_row(float *sums, const Linear *job, long row, long rows, const char *codes,
                          long group_at) {
    const long type = job->matrix.type, product = job->matrix.product;
#define ROW(type, product) integer_row(sums, job, row, codes, group_at, type, product)
    if (MADD_PRODUCTS && product == WORDS) ROW(INT8, WORDS);
    if (MADD_PRODUCTS && product == BYTES) { WHEN(INT4, type, ROW(N, BYTES)) WHEN(FP4, type, ROW(N, BYTES)) }
    if (DOT_PRODUCTS != 0 && product == DOTS) EACH_INTEGER_CODE(type, ROW(N, DOTS))
}

/* As `multiply_floats`. `sums` starts at zero. */
OUTLINE void multiply_quantized(float *sums, const Linear *job, long first, long rows, long column) {
    const Matrix *matrix = &job->matrix;
    const long type = matrix->type, group_at = column * CEIL_DIV(matrix->inputs, matrix->group);
    const char *codes = matrix->packed + CODE_BYTES(type, column * CEIL_DIV(matrix->inputs, BLOCK) * BLOCK);
    if (matrix->product != FLOATS) {
        (rows == 1 ? multiply_row : multiply_integers)(sums, job, first, rows, codes, group_at);
        for (long r = 0; r < rows; r++) {
            const float unit = units_of(job)[first + r];
            for (long c = 0; c < COLUMNS; c++) sums[r * COLUMNS + c] *= unit;
        }
        return;
    }
    for (long start = 0; start < matrix->inputs; start += SLICE, codes += CODE_BYTES(type, SLICE * COLUMNS)) {
        const long depth = MIN(SLICE, matrix->inputs - start);
        float weights[SLICE * COLUMNS] __attribute__((aligned(64)));
        if (type == FP8) unpack_floats(weights, codes, matrix, group_at, start, depth, FP8);
        else EACH_INTEGER_CODE(type, unpack_floats(weights, codes, matrix, group_at, start, depth, N))
        float32_pass(sums, (const float *)staged_at(job, first, start), (const char *)weights, depth, rows, (Destination){0});
    }
}
