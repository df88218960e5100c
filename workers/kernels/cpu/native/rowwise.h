/* The operations that take one token at a time, and the copies between pages and a chunk of KV. */
#include "stage.h"

/* `to` may be `from`. */
INLINE void rms_norm(void *to, const void *from, const void *weight, long weight_type, long width, float eps,
                     const long type) {
    vec squares = splat(0);
    for (long i = 0; i < width; i += LANES) {
        vec x = load_until(from, i, width, type);
        squares = FMA(x, x, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / width + eps);
    for (long i = 0; i < width; i += LANES) {
        vec x = load_until(from, i, width, type) * scale;
        store_until(to, i, width, type, x * load_until(weight, i, width, weight_type));
    }
}

static void norm(const void *arg, long row) {
    const Norm *job = arg;
    const long width = job->width, at = row * width * SIZE(job->type);
    char *residual = (char *)job->residual + at;
    if (job->update) {
        const char *update = (const char *)job->update + at;
        EACH_TYPE(job->type, for (long i = 0; i < width; i += LANES) {
            vec sum = load_until(residual, i, width, N) + load_until(update, i, width, N);
            store_until(residual, i, width, N, sum);
        })
    }
    float normed[job->feeds ? width : 1];
    char *out = job->feeds ? (char *)normed : (char *)job->out + at;
    EACH_TYPE(job->type, rms_norm(out, residual, job->weight, N, width, job->eps, N))
    if (job->feeds) stage_row(job->feeds, row, out, job->type);
}

static void layer_norm(const void *arg, long row) {
    const LayerNorm *job = arg;
    const long width = job->width, type = job->type, at = row * width * SIZE(type);
    float x[width + LANES] __attribute__((aligned(64)));
    vec sums = splat(0), squares = splat(0);
    EACH_TYPE(type, for (long i = 0; i < width; i += LANES) {
        vec sum = load_until(job->residual + at, i, width, N) + load_until(job->update + at, i, width, N);
        const long ahead = at + (2 * width + i) * SIZE(type); /* A step's rows do not all fit in L2. */
        __builtin_prefetch(job->residual + ahead, 1, 2);
        __builtin_prefetch(job->update + ahead, 0, 2);
        store(x, i, F32, sum);
        sums += sum;
    })
    const float mean = sum_lanes(sums) / width;
    store(x, width, F32, splat(mean)); /* so that the lanes past the end add nothing */
    for (long i = 0; i < width; i += LANES) {
        vec centred = load(x, i, F32) - mean;
        squares = FMA(centred, centred, squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares) / width + job->eps);
    EACH_TYPE(type, for (long i = 0; i < width; i += LANES) {
        vec weight = load_until(job->weight, i, width, N);
        vec bias = load_until(job->bias, i, width, N);
        store_until(job->residual + at, i, width, N, FMA((load(x, i, F32) - mean) * scale, weight, bias));
    })
    if (job->feeds) stage_row(job->feeds, row, job->residual + at, type);
    else memcpy(job->out + at, job->residual + at, width * SIZE(type));
}

static void silu(const void *arg, long row) {
    const Silu *job = arg;
    const long width = job->width, bytes = width * SIZE(job->type);
    const char *gate = job->gate_up + 2 * row * bytes, *up = gate + bytes;
    char *out = job->out + row * bytes;
    EACH_TYPE(job->type, for (long i = 0; i < width; i += LANES)
        store_until(out, i, width, N, silu_of(load_until(gate, i, width, N)) * load_until(up, i, width, N)))
}

/* Copies one head of one token between its slot and a plain row. */
INLINE void copy_slot(const Cache *cache, long plane, long slot, long head, char *row, const int to_cache) {
    const long dim = cache->dim, size = SIZE(cache->type);
    char *tile = tile_at(cache, plane, slot / PAGE, head);
    if (plane % 2) {
        char *value = tile + slot % PAGE * dim * size;
        memcpy(to_cache ? value : row, to_cache ? row : value, dim * size);
        return;
    }
    char *key = tile + slot % PAGE * KEY_BYTES(cache->type);
    if (cache->type == FP8) {
        for (long d = 0; d < dim; d++)
            *(to_cache ? key + d * PAGE : row + d) = to_cache ? row[d] : key[d * PAGE];
        return;
    }
    _Pragma("GCC unroll 4") for (long byte = 0; byte < dim * size; byte += 4)
        memcpy(to_cache ? key + byte * PAGE : row + byte, to_cache ? row + byte : key + byte * PAGE, 4);
}

/* `x` is overwritten. */
INLINE void store_slot(const Cache *cache, long plane, long slot, long head, float *x, float scale) {
    float stored[cache->dim];
    for (long d = 0; scale != 1 && d < cache->dim; d++) x[d] /= scale;
    write_row(stored, x, cache->dim, cache->type);
    copy_slot(cache, plane, slot, head, (char *)stored, 1);
}

static void rope(const void *arg, long token) {
    const Rope *job = arg;
    const Cache *cache = &job->cache;
    const long dim = cache->dim, half = dim / 2, type = job->type, bytes = dim * SIZE(type);
    const long slot = job->slots[token], turned = job->heads + cache->kv_heads;
    const float *cosines = job->cos_sin + job->positions[token] * dim, *sines = cosines + half;
    const char *from = (const char *)job->qkv + token * (turned + cache->kv_heads) * bytes;
    float x[dim];
    for (long head = 0; head < (slot < 0 ? job->heads : turned); head++, from += bytes) {
        read_row(x, from, dim, type);
        if (job->query_weight)
            rms_norm(x, x, head < job->heads ? job->query_weight : job->key_weight, type, dim, job->eps, F32);
        for (long i = 0; i < half; i += LANES) {
            vec a = load_until(x, i, half, F32), b = load_until(x + half, i, half, F32);
            vec c = load_until(cosines, i, half, F32), s = load_until(sines, i, half, F32);
            store_until(x, i, half, F32, a * c - b * s);
            store_until(x + half, i, half, F32, b * c + a * s);
        }
        if (head < job->heads) {
            write_row((char *)job->queries + (token * job->heads + head) * bytes, x, dim, type);
        } else {
            store_slot(cache, 0, slot, head - job->heads, x, cache->key_scale);
            read_row(x, from + cache->kv_heads * bytes, dim, type);
            store_slot(cache, 1, slot, head - job->heads, x, cache->value_scale);
        }
    }
}

static void store_token(const void *arg, long token) {
    const Store *job = arg;
    const Cache *cache = &job->cache;
    const long slot = job->slots[token];
    float x[cache->dim];
    for (long head = 0; slot >= 0 && head < cache->kv_heads; head++) {
        const long at = (token * cache->kv_heads + head) * cache->dim * SIZE(job->type);
        read_row(x, job->keys + at, cache->dim, job->type);
        store_slot(cache, 0, slot, head, x, cache->key_scale);
        read_row(x, job->values + at, cache->dim, job->type);
        store_slot(cache, 1, slot, head, x, cache->value_scale);
    }
}

/* A task is one (head, layer, keys or values) of the chunk. */
static void transfer(const void *arg, long task) {
    const Transfer *job = arg;
    const long plane = task % (2 * job->layers), head = job->first_head + task / (2 * job->layers);
    const long bytes = job->cache.dim * SIZE(job->cache.type);
    char *row = job->chunk + task * job->tokens * bytes;
    for (long i = 0; i < job->tokens; i++, row += bytes) {
        long later = job->slots[MIN(i + PAGE, job->tokens - 1)];
        const char *ahead = tile_at(&job->cache, plane, later / PAGE, head) + later % PAGE * bytes;
        for (long byte = 0; byte < bytes; byte += 64) __builtin_prefetch(ahead + byte);
        if (job->to_cache) copy_slot(&job->cache, plane, job->slots[i], head, row, 1);
        else copy_slot(&job->cache, plane, job->slots[i], head, row, 0);
    }
}
