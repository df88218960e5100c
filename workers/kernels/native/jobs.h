/* The work that Python hands to the kernels.
 *
 * A job is cut into numbered tasks that write disjoint memory, so any thread may take any task. The leading
 * fields of a job are the arguments of its Python call, in order, and each is eight bytes wide.
 *
 * A cache is [layers, 2, pages, kv_heads] tiles. A value tile is [PAGE][dim]. A key tile is that transposed,
 * four bytes at a time, so that a vector spans several keys and a score needs no horizontal sum.
 */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif
#define OUTLINE static __attribute__((noinline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define SIZE(type) ((type) == F32 ? 4 : 2)

enum { F32, BF16, F16 };
enum {
    PAGE = 16,
    QUERY_BLOCK = 48, /* (token, head) rows in one attention task */
    ROW_BLOCK = 96,   /* input rows in one linear task */
    DEPTH = 640,      /* input columns a pass, so that a panel's share stays in L1 */
    PANELS = 2,       /* panels in one linear task; a panel is two vectors of output columns */
};

typedef struct {
    const char *weight;
    char *packed;
    long type, packed_type, outputs, inputs;
} Pack;

typedef struct {
    const char *x, *packed;
    const float *bias; /* padded like the weights, or null */
    char *out;
    long type, packed_type, rows, outputs, inputs;
    float *staged; /* x as float32 [passes][rows][DEPTH] */
} Linear;

typedef struct {
    char *residual;
    const char *update, *weight;
    char *out;
    long type, rows, width;
    double eps;
} Norm;

typedef struct {
    const char *gate_up;
    char *out;
    long type, rows, width;
} Silu;

typedef struct {
    char *tiles;
    long type, pages, kv_heads, dim;
} Cache;

typedef struct {
    Cache cache;
    const char *qkv, *query_weight, *key_weight;
    const float *cos_sin;
    const int32_t *positions, *slots;
    char *queries;
    long tokens, heads, max_positions;
    double eps;
} Rope;

typedef struct {
    long sequence, first_row;
} QueryBlock;

typedef struct {
    Cache cache;
    const char *queries;
    char *out;
    long tokens, heads, window;
    const int32_t *query_starts, *context_lens, *page_table;
    long sequences, table_width, table_stride;
    QueryBlock *blocks;
} Attention;

typedef struct {
    Cache cache;
    const int32_t *slots;
    char *wire;
    long tokens, layers, first_head, heads, to_cache;
} Transfer;

typedef void Task(const void *job, long index);

typedef struct {
    const char *name;
    long task_columns;
    Task *pack, *stage, *linear, *norm, *silu, *rope, *attention, *transfer;
} Build;

/* `plane` is twice the layer, plus one for values. */
INLINE char *tile_at(const Cache *cache, long plane, long page, long head) {
    long tile = (plane * cache->pages + page) * cache->kv_heads + head;
    return cache->tiles + tile * PAGE * cache->dim * SIZE(cache->type);
}
