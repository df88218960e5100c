/* The bfloat16 product on AMX, whose eight tile registers each hold up to 16 rows of 64 bytes.
 *
 * A build that has the instructions defines AMX_LOAD and the rest. Python asks for them only where the
 * processor has them and Linux has granted their state. A panel of PAIRS is already laid out as two tiles.
 */
#pragma once
#include "vector.h"

enum { AMX_ROWS = 16, AMX_BYTES = 64, AMX_AHEAD = 8192 };

#ifdef AMX_LOAD
enum { TAKES_AMX = 1 };
#else
enum { TAKES_AMX = 0 };
#define AMX_CONFIGURE(shapes) (void)(shapes)
#define AMX_RELEASE()
#define AMX_LOAD(tile, from, stride) (void)(from)
#define AMX_STORE(tile, to, stride) (void)(to)
#define AMX_DOT_PAIRS(sums, x, weights)
#endif

/* The operand of `ldtilecfg`. */
typedef struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
} TileShapes;

INLINE void shape_tiles(TileShapes *shapes, int first, int count, long rows) {
    for (int tile = first; tile < first + count; tile++)
        shapes->rows[tile] = rows, shapes->bytes[tile] = rows ? AMX_BYTES : 0;
}

/* Tiles 0 to 3 are sums, 4 and 5 the upper and lower rows of x, and 6 and 7 a panel's two vectors. */
INLINE void amx_panel(float *sums, const float *x, const char *weights, long depth, const char *ahead,
                      long lines, const int has_lower) {
    float *lower = sums + AMX_ROWS * COLUMNS;
    AMX_LOAD(0, sums, COLUMNS * 4);
    AMX_LOAD(1, sums + LANES, COLUMNS * 4);
    if (has_lower) {
        AMX_LOAD(2, lower, COLUMNS * 4);
        AMX_LOAD(3, lower + LANES, COLUMNS * 4);
    }
    for (long k = 0; k < depth; k += AMX_ROWS, weights += AMX_ROWS * LINE(PAIRS)) {
        for (long i = 0; i < lines; i++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
        AMX_LOAD(4, x + k, DEPTH * 4);
        AMX_LOAD(6, weights, LINE(PAIRS));
        AMX_DOT_PAIRS(0, 4, 6);
        AMX_LOAD(7, weights + AMX_BYTES, LINE(PAIRS));
        AMX_DOT_PAIRS(1, 4, 7);
        if (has_lower) {
            AMX_LOAD(5, x + AMX_ROWS * DEPTH + k, DEPTH * 4);
            AMX_DOT_PAIRS(2, 5, 6);
            AMX_DOT_PAIRS(3, 5, 7);
        }
    }
    AMX_STORE(0, sums, COLUMNS * 4);
    AMX_STORE(1, sums + LANES, COLUMNS * 4);
    if (has_lower) {
        AMX_STORE(2, lower, COLUMNS * 4);
        AMX_STORE(3, lower + LANES, COLUMNS * 4);
    }
}

/* As `linear_pass` for PAIRS. AMX rounds in its own way, so even one row must come here. */
OUTLINE void amx_pass(float *sums, const float *x, const char *weights, long depth, long rows) {
    const long panel_bytes = depth * LINE(PAIRS), groups = CEIL_DIV(rows, 2 * AMX_ROWS);
    const long lines = CEIL_DIV(AMX_ROWS * LINE(PAIRS) / 64, groups);
    /* Many rows leave time to fetch the next pass. A few are bound by memory, and fetch just ahead. */
    const char *ahead = weights + (groups > 1 ? PANELS * panel_bytes : AMX_AHEAD);
    for (long row = 0; row < rows; row += 2 * AMX_ROWS) {
        const long upper = MIN(AMX_ROWS, rows - row), lower = MIN(AMX_ROWS, rows - row - upper);
        if (row == 0 || lower < AMX_ROWS) {
            TileShapes shapes = {.palette = 1};
            shape_tiles(&shapes, 0, 2, upper), shape_tiles(&shapes, 4, 1, upper);
            shape_tiles(&shapes, 2, 2, lower), shape_tiles(&shapes, 5, 1, lower);
            shape_tiles(&shapes, 6, 2, AMX_ROWS);
            AMX_CONFIGURE(&shapes);
        }
        for (long p = 0; p < PANELS; p++, ahead += depth / AMX_ROWS * lines * 64) {
            float *to = sums + row * COLUMNS + p * PANEL;
            if (lower) amx_panel(to, x + row * DEPTH, weights + p * panel_bytes, depth, ahead, lines, 1);
            else amx_panel(to, x + row * DEPTH, weights + p * panel_bytes, depth, ahead, lines, 0);
        }
    }
    AMX_RELEASE();
}
