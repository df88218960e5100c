/* The work that Python hands to the kernels.
 *
 * A job is cut into numbered tasks that write disjoint memory, so any thread may take any task. The leading
 * fields of a job are the arguments of its Python call, in order, and each is eight bytes wide.
 *
 * A cache is [layers, 2, pages, kv_heads] tiles. A value tile is [PAGE][dim]. A key tile is that transposed,
 * so that a vector spans several keys and a score needs no horizontal sum. 16-bit keys move in pairs.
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
#define SIZE(type) ((type) == F32 ? 4 : (type) == FP8 ? 1 : 2)
#define KEY_BYTES(type) ((type) == FP8 ? 1 : 4) /* of one key, in a line of its tile */

/* PAIRS: packed bfloat16 weights that are multiplied without widening. The last three are only weights. */
enum { F32, BF16, F16, PAIRS, FP8, INT8, INT4, FP4 };
/* How a quantised matrix is multiplied; see quantized.h. */
enum { FLOATS, WORDS, BYTES, DOTS };
enum {
    PAGE = 16,
    MAX_HEAD_DIM = 1024,
    QUERY_BLOCK = 48, /* (token, head) rows in one attention task */
    ROW_BLOCK = 96,   /* input rows in one linear task */
    DEPTH = 640,      /* input columns a pass, so that a panel's share stays in L1 */
    PANELS = 2,       /* panels in one linear task; a panel is two vectors of output columns */
    SLICE = 128,      /* inputs of a quantised matrix that are unpacked at a time */
    BLOCK = 32,       /* 8-bit activations that share a scale */
    BLOCKS = SLICE / BLOCK,
};

/* Packed weights. A gated matrix has `outputs` rows of gates, then as many that their SiLU multiplies. */
typedef struct {
    char *packed;
    const float *bias; /* packed as a float32 matrix of one input, or null */
    long type, outputs, inputs, gated;
    long amx;             /* whether PAIRS are multiplied on AMX */
    const char *scales;   /* [tasks][groups][columns], or null if the matrix is not quantised */
    const uint8_t *zeros; /* alike, or null */
    long scale_type, group, product;
} Matrix;

typedef struct {
    Matrix matrix;
    const char *weight;
    long type;
} Pack;

typedef struct Linear {
    Matrix matrix;
    const void *x;
    void *out;
    long type, rows;
    long gelu;                  /* whether GELU is applied to the result */
    float *staged;              /* x as the product reads it; see stage.h */
    const struct Linear *feeds; /* if set, the result is staged for that job instead of going to `out` */
} Linear;

/* A pair is a token and one of its choices. With only one of `up` and `down`, the call is half of the layer,
 * and what lies between the halves has a row for each pair, in the order of their experts. */
typedef struct {
    long count;
    const int64_t *ids;
    const float *weights;
    long type, tokens, choices;
    const Matrix *up, *down; /* one for each expert, or null */
    const char *x;
    char *out; /* After `down` it is float32, and is added to. */
} Experts;

typedef struct {
    void *residual;
    const void *update, *weight;
    void *out;
    long type, rows, width;
    double eps;
    const Linear *feeds;
} Norm;

typedef struct {
    char *residual;
    const char *update, *weight, *bias;
    char *out;
    long type, rows, width;
    double eps;
    const Linear *feeds;
} LayerNorm;

typedef struct {
    const char *gate_up;
    char *out;
    long type, rows, width;
} Silu;

typedef struct {
    const char *from;
    char *to;
    const int32_t *rows;
    long count, source_rows, row_bytes;
} Select;

typedef struct {
    char *tiles;
    long type, pages, kv_heads, dim;
    double key_scale, value_scale; /* the tiles hold keys and values divided by these */
} Cache;

typedef struct {
    Cache cache;
    const void *qkv, *query_weight, *key_weight;
    const float *cos_sin;
    const int32_t *positions, *slots;
    void *queries;
    long type, tokens, heads, max_positions;
    double eps;
} Rope;

typedef struct {
    Cache cache;
    const char *keys, *values;
    const int32_t *slots;
    long type, tokens;
} Store;

typedef struct {
    long sequence, first_row;
} QueryBlock;

typedef struct {
    const int32_t *query_starts, *context_lens, *page_table;
    long count, table_width, table_stride;
} Sequences;

typedef struct {
    Cache cache;
    Sequences sequences;
    const void *queries;
    void *out;
    long type, tokens, heads, window;
    double scale, soft_cap;
    const float *sinks; /* or null */
    const QueryBlock *blocks;
} Attention;

typedef struct {
    const int32_t *starts;
    long count;
    const char *qkv;
    char *out;
    long type, tokens, heads, dim;
} EncoderAttention;

/* Its cache is one plane of one head, whose tiles are laid out as values are. */
typedef struct {
    const char *latents;
    const int32_t *slots;
    long value_dim;
    Attention attention;
} Latent;

typedef struct {
    Sequences sequences;
    const char *qkv, *b, *a;
    const float *conv_weight, *decay_rate, *dt_bias;
    float *states;
    char *out;
    long type, tokens, slots, key_heads, ratio, key_dim, value_dim, taps;
    float *prepared; /* [key_heads][tokens][prepared_floats] */
} Delta;

typedef struct {
    Cache cache;
    const int32_t *slots;
    char *chunk;
    long tokens, layers, first_head, heads, to_cache;
} Transfer;

typedef void Task(const void *job, long index);

typedef struct {
    const char *name;
    long task_columns, takes_pairs, takes_amx, products; /* a bit for each product that it has */
    Task *pack, *stage, *linear, *norm, *silu, *rope, *store, *attention, *transfer;
    Task *store_latent, *latent_attention, *convolve, *delta_rule, *layer_norm, *encoder_attention;
    void (*stage_row)(const Linear *job, long row, const char *from, long type);
} Build;

/* A plain copy is the same in every build. */
static inline void select_row(const void *arg, long row) {
    const Select *job = arg;
    memcpy(job->to + row * job->row_bytes, job->from + job->rows[row] * job->row_bytes, job->row_bytes);
}

INLINE long column_tasks(const Matrix *matrix, long task_columns) {
    return CEIL_DIV(matrix->outputs, matrix->gated ? task_columns / 2 : task_columns);
}

INLINE long linear_tasks(const Build *build, const Linear *job) {
    return CEIL_DIV(job->rows, ROW_BLOCK) * column_tasks(&job->matrix, build->task_columns);
}

/* A key head's share of a token: its query, its key and its values. */
INLINE long head_channels(const Delta *job) { return 2 * job->key_dim + job->ratio * job->value_dim; }

/* Those channels after the convolution, and then each value head's step size and decay. */
INLINE long prepared_floats(const Delta *job) { return head_channels(job) + 2 * job->ratio; }

/* `plane` is twice the layer, plus one for values. */
INLINE char *tile_at(const Cache *cache, long plane, long page, long head) {
    long tile = (plane * cache->pages + page) * cache->kv_heads + head;
    return cache->tiles + tile * PAGE * cache->dim * SIZE(cache->type);
}
