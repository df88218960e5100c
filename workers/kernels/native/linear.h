/* out = x @ weight.T + bias, from packed weights.
 *
 * Weights are stored in the order in which they are read: [tasks][passes][PANELS][depth][PANEL]. With 16-bit
 * weights, lane j holds columns j and j + LANES, so one load and two bit operations give two float vectors.
 * Each output is one running sum over the inputs in order, whatever the rows and threads beside it.
 */
#include "vector.h"

enum { PANEL = 2 * LANES, COLUMNS = PANELS * PANEL };

static void pack(const void *arg, long task) {
    const Pack *job = arg;
    long size = SIZE(job->packed_type);
    char *to = job->packed + task * COLUMNS * job->inputs * size;
    for (long start = 0; start < job->inputs; start += DEPTH) {
        long depth = MIN(DEPTH, job->inputs - start);
        for (long c = 0; c < COLUMNS; c++) {
            long output = task * COLUMNS + c, panel = c / PANEL * depth * PANEL;
            float row[DEPTH] = {0};
            uint16_t narrowed[DEPTH];
            if (output < job->outputs)
                read_row(row, job->weight + (output * job->inputs + start) * SIZE(job->type), depth,
                         job->type);
            if (size == 4) {
                for (long k = 0; k < depth; k++) ((float *)to)[panel + k * PANEL + c % PANEL] = row[k];
            } else {
                write_row(narrowed, row, depth, job->packed_type);
                uint16_t *column = (uint16_t *)to + panel + c % LANES * 2 + c % PANEL / LANES;
                for (long k = 0; k < depth; k++) column[k * PANEL] = narrowed[k];
            }
        }
        to += depth * COLUMNS * size;
    }
}

static void stage(const void *arg, long row) {
    const Linear *job = arg;
    for (long start = 0; start < job->inputs; start += DEPTH)
        read_row(job->staged + start * job->rows + row * DEPTH,
                 job->x + (row * job->inputs + start) * SIZE(job->type), MIN(DEPTH, job->inputs - start),
                 job->type);
}

/* Adds `rows` rows of x times `panels` panels to `sums`. Prefetches `step` bytes an input from `ahead`. */
INLINE void linear_tile(float *sums, const float *x, const char *weights, long depth, const char *ahead,
                        long step, const int rows, const int panels, const long type) {
    const long line = PANEL * SIZE(type);
    const char *other = ahead + depth / 2 * step; /* memory serves two streams faster than one */
    vec acc[PANELS][TILE_ROWS][2];
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < 2 * panels; v++)
            acc[v / 2][r][v % 2] = load(sums, r * COLUMNS + v * LANES, F32);
    _Pragma("GCC unroll 2") for (long k = 0; k < depth; k++) {
        UNROLLED (int p = 0; p < panels; p++) {
            UNROLLED (int byte = 0; byte < line; byte += 64)
                __builtin_prefetch(ahead + p * depth * line + byte);
            const char *from = weights + (p * depth + k) * line;
            add_products(acc[p], x + k, DEPTH, load_half(from, 0, type), load_half(from, 1, type), rows);
        }
        const char *later = ahead + step;
        ahead = other, other = later;
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < 2 * panels; v++)
            store(sums, r * COLUMNS + v * LANES, F32, acc[v / 2][r][v % 2]);
}

INLINE void linear_pass(float *sums, const float *x, const char *weights, long depth, long rows,
                        const long type) {
    const long line = PANEL * SIZE(type), tiles = CEIL_DIV(rows, TILE_ROWS);
    if (rows <= 2) { /* too few sums in one panel to hide the latency of an FMA */
        const char *ahead = weights + PANELS * depth * line;
        WHEN(1, rows, linear_tile(sums, x, weights, depth, ahead, line, N, PANELS, type))
        WHEN(2, rows, linear_tile(sums, x, weights, depth, ahead, line, N, PANELS, type))
        return;
    }
    for (long p = 0; p < PANELS; p++, weights += depth * line, sums += PANEL) {
        /* Each tile fetches its share of the next panel, so that memory is busy throughout. */
        long step = CEIL_DIV(line, tiles), row = 0;
        for (long t = 0; t < tiles; t++) {
            long count = (rows - row) / (tiles - t);
            const char *ahead = weights + depth * line + depth * line * t / tiles;
#define TILE linear_tile(sums + row * COLUMNS, x + row * DEPTH, weights, depth, ahead, step, N, 1, type)
            UP_TO_6(0, count, TILE)
#if TILE_ROWS == 12
            UP_TO_6(6, count, TILE)
#endif
            row += count;
        }
    }
}

static void linear(const void *arg, long task) {
    const Linear *job = arg;
    long across = CEIL_DIV(job->outputs, COLUMNS), blocks = CEIL_DIV(job->rows, ROW_BLOCK);
    long block = task / across, column = task % across * COLUMNS;
    long first = job->rows * block / blocks, rows = job->rows * (block + 1) / blocks - first;
    float sums[ROW_BLOCK * COLUMNS] __attribute__((aligned(64)));
    for (long r = 0; r < rows; r++)
        UNROLLED (int c = 0; c < COLUMNS; c += LANES)
            store(sums, r * COLUMNS + c, F32, job->bias ? load(job->bias, column + c, F32) : splat(0));
    for (long start = 0; start < job->inputs; start += DEPTH) {
        const float *x = job->staged + start * job->rows + first * DEPTH;
        const char *weights = job->packed + (column * job->inputs + start * COLUMNS) * SIZE(job->packed_type);
        EACH_TYPE(job->packed_type, linear_pass(sums, x, weights, MIN(DEPTH, job->inputs - start), rows, N))
    }
    for (long r = 0; r < rows; r++)
        write_row(job->out + ((first + r) * job->outputs + column) * SIZE(job->type), sums + r * COLUMNS,
                  MIN(COLUMNS, job->outputs - column), job->type);
}
