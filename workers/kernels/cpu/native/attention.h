/* Causal attention that reads the pages in place.
 *
 * A row is one (token, query head). A task takes up to QUERY_BLOCK rows that share a KV head, and walks the
 * keys in spans with a running softmax. Spans start at fixed positions and a hidden key adds exactly zero, so
 * a row's result does not depend on how its sequence was cut into chunks.
 */
#pragma once
#include "vector.h"

enum { SPAN_PAGES = 4, SPAN = SPAN_PAGES * PAGE, HEAD_ROWS = 6 };

typedef struct {
    long begin, end; /* the positions that this row sees */
    float peak;      /* its highest score so far */
    vec total;       /* its weights so far, summed by lane */
} Row;

typedef struct {
    long start, dim, to_values;       /* to_values: bytes from a key tile to its value tile */
    float soft_cap;                   /* if set, the queries have been divided by it */
    const char *keys[2 * SPAN_PAGES]; /* this span's tiles, then the next one's */
} Span;

/* Element d + odd of LANES keys, for an even d. */
INLINE vec load_keys(const char *keys, long d, const int odd, const long type) {
    const char *from = keys + d * PAGE * SIZE(type);
    return SIZE(type) != 2 ? load(from, odd * PAGE, type) : load_half(from, odd, type);
}

/* Caps and hides one row's scores. Returns its highest so far, in every lane. */
INLINE vec settle_scores(const Row *row, float *scores, long start, float soft_cap) {
    const int begin = MAX(row->begin - start, 0), end = MIN(row->end - start, SPAN);
    vec peak = splat(row->peak);
    for (int i = 0; i < end; i += LANES) {
        const ints keys = lane_numbers() + i;
        vec seen = load(scores, i, F32);
        if (soft_cap) seen = soft_cap * tanh_of(seen);
        seen = choose((keys >= begin) & (keys < end), seen, splat(-INFINITY)); /* also hides unwritten slots */
        store(scores, i, F32, seen);
        peak = larger(seen, peak);
    }
    return largest_lane(peak);
}

/* Turns the rows' scores into weights, and gives the factor by which each row's earlier weights shrink.
 * All rows go through one stage before the next, which hides the latency of each. */
OUTLINE void softmax_step(Row *state, float *scores, float *shrink, long rows, long start, float soft_cap) {
    vec peaks[HEAD_ROWS];
    for (long r = 0; r < rows; r++) peaks[r] = settle_scores(state + r, scores + r * SPAN, start, soft_cap);
    for (long r = 0; r < rows; r++) {
        shrink[r] = exp_negative(state[r].peak - peaks[r])[0];
        state[r].peak = peaks[r][0], state[r].total *= shrink[r];
    }
    for (long i = 0; i < SPAN; i += LANES)
        for (long r = 0; r < rows; r++) {
            vec weights = splat(0);
            if (start + i < state[r].end) weights = exp_negative(load(scores, r * SPAN + i, F32) - peaks[r]);
            store(scores, r * SPAN + i, F32, weights);
            state[r].total += weights;
        }
}

/* Scoring the keys prefetches their values, and summing the values prefetches the next keys. */
INLINE void attend_span(const Span *span, Row *state, const float *queries, float *sums, const int rows,
                        const long type) {
    const long dim = span->dim, size = SIZE(type);
    const long begin = MAX(state[0].begin - span->start, 0);
    const long end = MIN(state[rows - 1].end - span->start, SPAN);
    if (begin >= end) return;
    float scores[HEAD_ROWS * SPAN] __attribute__((aligned(64))), shrink[HEAD_ROWS];
    vec acc[HEAD_ROWS][2];

    for (long i = begin - begin % (2 * LANES); i < end; i += 2 * LANES) {
        const char *left = span->keys[i / PAGE] + i % PAGE * KEY_BYTES(type);
        const char *right = span->keys[(i + LANES) / PAGE] + (i + LANES) % PAGE * KEY_BYTES(type);
        UNROLLED (int r = 0; r < rows; r++) acc[r][0] = acc[r][1] = splat(0);
        for (long d = 0; d < dim; d += 2) {
            UNROLLED (int byte = 0; byte < 2 * PAGE * size; byte += 64) {
                __builtin_prefetch(left + span->to_values + d * PAGE * size + byte);
                if (LANES == PAGE) __builtin_prefetch(right + span->to_values + d * PAGE * size + byte);
            }
            add_products(acc, queries + d, dim, load_keys(left, d, 0, type),
                         load_keys(right, d, 0, type), rows);
            if (rows == HEAD_ROWS) __asm__("" ::: "memory"); /* reloading the keys beats spilling a sum */
            add_products(acc, queries + d + 1, dim, load_keys(left, d, 1, type),
                         load_keys(right, d, 1, type), rows);
        }
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int v = 0; v < 2; v++) store(scores, r * SPAN + i + v * LANES, F32, acc[r][v]);
    }
    softmax_step(state, scores, shrink, rows, span->start, span->soft_cap);

    long d = 0;
    for (; d + 2 * LANES <= dim; d += 2 * LANES) {
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int v = 0; v < 2; v++) acc[r][v] = load(sums, r * dim + d + v * LANES, F32) * shrink[r];
        for (long i = begin; i < end;) {
            const char *value = span->keys[i / PAGE] + span->to_values + (i % PAGE * dim + d) * size;
            const char *ahead = span->keys[SPAN_PAGES + i / PAGE] + d * PAGE * size;
            const long stop = MIN(end, (i / PAGE + 1) * PAGE), step = 2 * LANES * size;
            for (; i < stop; i++, value += dim * size, ahead += step) {
                UNROLLED (int byte = 0; byte < step; byte += 64) __builtin_prefetch(ahead + byte);
                add_products(acc, scores + i, SPAN, load_half(value, 0, type),
                             load_half(value, 1, type), rows);
            }
        }
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int v = 0; v < 2; v++) store(sums, r * dim + d + v * LANES, F32, acc[r][v]);
    }
    for (; d < dim; d += LANES) /* what is left of an unusual head size */
        for (int r = 0; r < rows; r++) {
            vec sum = load_until(sums + r * dim, d, dim, F32) * shrink[r];
            for (long i = begin; i < end; i++) {
                const char *value = span->keys[i / PAGE] + span->to_values + i % PAGE * dim * size;
                sum = FMA(splat(scores[r * SPAN + i]), load_until(value, d, dim, type), sum);
            }
            store_until(sums + r * dim, d, dim, F32, sum);
        }
}

INLINE void attend_rows(const Span *span, Row *state, const float *queries, float *sums, long rows,
                        const long type) {
    for (long r = 0; r < rows; r += HEAD_ROWS) {
        long at = r * span->dim;
        UP_TO_6(0, MIN(HEAD_ROWS, rows - r), attend_span(span, state + r, queries + at, sums + at, N, type))
    }
}

static void attention(const void *arg, long task) {
    const Attention *job = arg;
    const Cache *cache = &job->cache;
    const QueryBlock block = job->blocks[task / cache->kv_heads];
    const long head = task % cache->kv_heads, group = job->heads / cache->kv_heads, dim = cache->dim;
    const Sequences *all = &job->sequences;
    const long first_token = all->query_starts[block.sequence], context = all->context_lens[block.sequence];
    const long tokens = all->query_starts[block.sequence + 1] - first_token;
    const long rows = MIN(QUERY_BLOCK, tokens * group - block.first_row);
    const int32_t *pages = all->page_table + block.sequence * all->table_stride;
    const float scale = cache->key_scale * SHORTFALL(cache->type) * job->scale / (job->soft_cap ?: 1);
    const float value_scale = (float)cache->value_scale * SHORTFALL(cache->type);

    Row state[QUERY_BLOCK];
    long offsets[QUERY_BLOCK];
    float queries[rows * dim] __attribute__((aligned(64))), sums[rows * dim] __attribute__((aligned(64)));
    for (long r = 0; r < rows; r++) {
        long token = (block.first_row + r) / group, end = MAX(context - tokens + token + 1, 0);
        state[r] = (Row){job->window ? MAX(end - job->window, 0) : 0, end, -1e30f, splat(0)};
        const long query_head = head * group + (block.first_row + r) % group;
        if (job->sinks) /* A sink is a first key that has no value. */
            state[r].peak = MAX(job->sinks[query_head], state[r].peak), state[r].total[0] = 1;
        offsets[r] = ((first_token + token) * job->heads + query_head) * dim * SIZE(job->type);
        read_row(queries + r * dim, (const char *)job->queries + offsets[r], dim, job->type);
    }
    for (long i = 0; i < rows * dim; i++) queries[i] *= scale, sums[i] = 0;

    const long begin = state[0].begin, end = state[rows - 1].end;
    Span span = {begin - begin % SPAN, dim, tile_at(cache, 1, 0, 0) - cache->tiles, job->soft_cap, {0}};
    for (; span.start < end; span.start += SPAN) {
        for (long p = 0; p < 2 * SPAN_PAGES; p++)
            span.keys[p] = tile_at(cache, 0, pages[MIN(span.start / PAGE + p, (end - 1) / PAGE)], head);
        EACH_CACHE_TYPE(cache->type, attend_rows(&span, state, queries, sums, rows, N))
    }
    for (long r = 0; r < rows; r++) {
        float inverse = state[r].end ? value_scale / sum_lanes(state[r].total) : 0; /* padding sees nothing */
        float *sum = sums + r * dim, *out = queries;
        long d = 0;
        for (; SIZE(cache->type) == 2 && d + 2 * LANES <= dim; d += 2 * LANES) /* undo `load_half` */
            for (long i = 0; i < LANES; i++)
                out[d + 2 * i] = sum[d + i] * inverse, out[d + 2 * i + 1] = sum[d + LANES + i] * inverse;
        for (; d < dim; d++) out[d] = sum[d] * inverse;
        write_row((char *)job->out + offsets[r], out, dim, job->type);
    }
}
