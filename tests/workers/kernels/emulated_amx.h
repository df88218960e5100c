/* AMX's instructions in plain C, for the wide build. Shapes that would fault on hardware abort here. */
#include <stdlib.h>
#include <string.h>

static _Thread_local struct {
    struct {
        unsigned char palette, start_row, reserved[14];
        unsigned short bytes[16];
        unsigned char rows[16];
    } shapes;
    union {
        float sums[16];
        unsigned short inputs[32];
    } tiles[8][16];
} amx;

#define NEED(condition) ((condition) ? (void)0 : abort())
#define ROWS(tile) (NEED(amx.shapes.palette == 1 && amx.shapes.rows[tile]), amx.shapes.rows[tile])
#define EACH_ROW(tile) for (int r = 0; r < ROWS(tile); r++)

static inline float emulated_widen(unsigned short half) {
    union { unsigned bits; float value; } wide = {(unsigned)half << 16};
    return wide.value;
}

static inline void emulated_dot(int sums, int x, int w) {
    const unsigned short *bytes = amx.shapes.bytes;
    NEED(ROWS(sums) == ROWS(x) && bytes[x] == 4 * ROWS(w) && bytes[sums] == bytes[w]);
    EACH_ROW(sums)
        for (int k = 0; k < bytes[x] / 2; k++)
            for (int c = 0; c < bytes[sums] / 4; c++)
                amx.tiles[sums][r].sums[c] += emulated_widen(amx.tiles[x][r].inputs[k]) *
                                              emulated_widen(amx.tiles[w][k / 2].inputs[2 * c + k % 2]);
}

#define AMX_RELEASE() memset(&amx, 0, sizeof amx)
#define AMX_CONFIGURE(from) (AMX_RELEASE(), memcpy(&amx.shapes, from, 64))
#define AMX_LOAD(tile, from, stride)                                                                      \
    EACH_ROW(tile) memcpy(&amx.tiles[tile][r], (const char *)(from) + r * (stride), amx.shapes.bytes[tile])
#define AMX_STORE(tile, to, stride)                                                                       \
    EACH_ROW(tile) memcpy((char *)(to) + r * (stride), &amx.tiles[tile][r], amx.shapes.bytes[tile])
#define AMX_DOT_PAIRS emulated_dot
