/* Packing and multiplying floating-point weights.
 *
 * Weights are stored in the order in which they are read: [tasks][passes][PANELS][depth][PANEL]. With 16-bit
 * weights, lane j holds columns j and j + LANES, so one load and two bit operations give two float vectors.
 * With PAIRS, a lane holds two successive inputs of one column instead, so that weights and x are laid out as
 * float32 of half the depth. A gated matrix has a task's gates in one panel and their factors in the other.
 * Each output is one running sum over the inputs in order, whatever the rows and threads beside it.
 */
#pragma once
#include "amx.h"
#include "stage.h"

/* acc + the two products of each lane's bfloat16 pairs. Only some processors have an instruction for it. */
#ifdef DOT_PAIRS
enum { TAKES_PAIRS = 1 };
#else
enum { TAKES_PAIRS = 0 };
#define DOT_PAIRS(a, b, acc) (acc)
#endif

static void pack(const void *arg, long task) {
    const Pack *job = arg;
    const Matrix *matrix = &job->matrix;
    const long inputs = matrix->inputs, size = SIZE(matrix->type);
    char *to = matrix->packed + task * COLUMNS * inputs * size;
    for (long start = 0; start < inputs; start += DEPTH) {
        long depth = MIN(DEPTH, inputs - start);
        for (long c = 0; c < COLUMNS; c++) {
            long output = matrix->gated ? task * PANEL + c % PANEL : task * COLUMNS + c;
            long source = output + (matrix->gated ? c / PANEL * matrix->outputs : 0);
            char *panel = to + c / PANEL * depth * PANEL * size;
            float row[DEPTH] = {0};
            uint16_t narrowed[DEPTH];
            if (output < matrix->outputs)
                read_row(row, job->weight + (source * inputs + start) * SIZE(job->type), depth, job->type);
            if (size == 2) write_row(narrowed, row, depth, matrix->type == F16 ? F16 : BF16);
            if (matrix->type == F32) {
                for (long k = 0; k < depth; k++) ((float *)panel)[k * PANEL + c % PANEL] = row[k];
            } else if (matrix->type == PAIRS) {
                uint16_t *column = (uint16_t *)panel + c % PANEL * 2;
                for (long k = 0; k < depth; k++) column[k / 2 * 2 * PANEL + k % 2] = narrowed[k];
            } else {
                uint16_t *column = (uint16_t *)panel + c % LANES * 2 + c % PANEL / LANES;
                for (long k = 0; k < depth; k++) column[k * PANEL] = narrowed[k];
            }
        }
        to += depth * COLUMNS * size;
    }
}

INLINE void add_pairs(vec acc[][2], const float *x, vec left, vec right, const int rows) {
    UNROLLED (int r = 0; r < rows; r++) {
        uint32_t pair; /* not a float: arithmetic could change its bits */
        memcpy(&pair, x + r * DEPTH, sizeof pair);
        acc[r][0] = DOT_PAIRS(pair | (bits){0}, (bits)left, acc[r][0]);
        acc[r][1] = DOT_PAIRS(pair | (bits){0}, (bits)right, acc[r][1]);
    }
}

/* A tile of twelve rows is long enough as it is, and gcc spills its sums if it is unrolled. */
#if TILE_ROWS == 12
#define ALONG_DEPTH _Pragma("GCC unroll 1") for
#else
#define ALONG_DEPTH _Pragma("GCC unroll 2") for
#endif

/* Adds `rows` rows of x times `panels` panels, which start `apart` bytes from each other, to `sums`.
 * Prefetches `step` bytes an input from `ahead`. */
INLINE void linear_tile(float *sums, const float *x, const char *weights, long apart, long depth,
                        const char *ahead, long step, const int rows, const int panels, const long type) {
    const long line = LINE(type);
    const char *other = ahead + depth / 2 * step; /* memory serves two streams faster than one */
    vec acc[PANELS][TILE_ROWS][2];
    if (depth < 1) __builtin_unreachable(); /* gcc spills the sums around a loop that might not run */
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < 2 * panels; v++)
            acc[v / 2][r][v % 2] = load(sums, r * COLUMNS + v * LANES, F32);
    ALONG_DEPTH (long k = 0; k < depth; k++) {
        UNROLLED (int p = 0; p < panels; p++) {
            UNROLLED (int byte = 0; byte < line; byte += 64) __builtin_prefetch(ahead + p * apart + byte);
            const char *from = weights + p * apart + k * line;
            if (type == PAIRS) add_pairs(acc[p], x + k, load(from, 0, F32), load(from, LANES, F32), rows);
            else add_products(acc[p], x + k, DEPTH, load_half(from, 0, type), load_half(from, 1, type), rows);
        }
        const char *later = ahead + step;
        ahead = other, other = later;
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < 2 * panels; v++)
            store(sums, r * COLUMNS + v * LANES, F32, acc[v / 2][r][v % 2]);
}

/* Where a task's results go. Fetching those lines beside the arithmetic spares the wait when they are written. */
typedef struct {
    char *first;
    long stride, bytes;
} Destination;

enum { WIDE_SLICE = 96 }; /* inputs for which both panels of float32 fit in L1 */

INLINE void linear_pass(float *sums, const float *x, const char *weights, long depth, long rows, Destination to,
                        const long type) {
    const long line = LINE(type), apart = depth * line;
    if (rows <= 2) { /* too few sums in one panel to hide the latency of an FMA */
        const char *ahead = weights + PANELS * apart;
        WHEN(1, rows, linear_tile(sums, x, weights, apart, depth, ahead, line, N, PANELS, type))
        WHEN(2, rows, linear_tile(sums, x, weights, apart, depth, ahead, line, N, PANELS, type))
        return;
    }
    /* A sweep takes all rows through one panel, or through a slice of both. Six rows of both need fewer loads
     * than twelve of one, but would widen 16-bit weights twice as often. */
    const int wide = type == F32 && TILE_ROWS == 12, panels = wide ? PANELS : 1;
    const long sweeps = wide ? CEIL_DIV(depth, WIDE_SLICE) : PANELS;
    const long tiles = CEIL_DIV(rows, TILE_ROWS / panels), step = CEIL_DIV(line, tiles);
    for (long sweep = 0, left = depth; sweep < sweeps; sweep++) {
        const long inputs = wide ? left / (sweeps - sweep) : depth;
        /* Each tile fetches its share of the next sweep's weights, so that memory is busy throughout. */
        const char *next = weights + inputs * line + (wide && inputs == left ? apart : 0);
        for (long t = 0, row = 0; t < tiles; t++) {
            const long count = (rows - row) / (tiles - t);
            const char *ahead = next + inputs * line * t / tiles;
            for (long r = row; r < row + count; r++)
                for (long byte = 64 * sweep; byte < to.bytes; byte += 64 * sweeps)
                    __builtin_prefetch(to.first + r * to.stride + byte, 1);
#define TILE linear_tile(sums + row * COLUMNS, x + row * DEPTH, weights, apart, inputs, ahead, step, N, panels, type)
            UP_TO_6(0, count, TILE)
#if TILE_ROWS == 12
            if (!wide) { UP_TO_6(6, count, TILE) }
#endif
            row += count;
        }
        weights = next;
        if (wide) x += inputs, left -= inputs;
        else sums += PANEL;
    }
}

OUTLINE void float32_pass(float *sums, const float *x, const char *weights, long depth, long rows, Destination to) {
    linear_pass(sums, x, weights, depth, rows, to, F32);
}

/* Adds the products of `rows` rows from `first` on with the task's columns from `column` on. */
INLINE void multiply_floats(float *sums, const Linear *job, long first, long rows, long column, Destination to) {
    const Matrix *matrix = &job->matrix;
    for (long start = 0; start < matrix->inputs; start += DEPTH) {
        const long depth = MIN(DEPTH, matrix->inputs - start);
        const float *x = (const float *)staged_at(job, first, start);
        const char *weights = matrix->packed + (column * matrix->inputs + start * COLUMNS) * SIZE(matrix->type);
        if (matrix->type == F32) float32_pass(sums, x, weights, depth, rows, to);
        WHEN(BF16, matrix->type, linear_pass(sums, x, weights, depth, rows, to, N))
        WHEN(F16, matrix->type, linear_pass(sums, x, weights, depth, rows, to, N))
        if (TAKES_AMX && matrix->amx) amx_pass(sums, x, weights, depth / 2, rows);
        else if (TAKES_PAIRS && matrix->type == PAIRS) linear_pass(sums, x, weights, depth / 2, rows, to, PAIRS);
    }
}
