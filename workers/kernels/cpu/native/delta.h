/* A Gated DeltaNet layer, in two phases: the convolution, and then the rule. See `DeltaRule` for the state.
 *
 * Both take one token at a time and keep their state in float32, so a token's result does not depend on how
 * its sequence was cut into chunks. A task has read its share of the old state before it writes that share.
 */
#include "vector.h"

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES };

/* A sequence's new tokens. Padding has a negative `start`. */
typedef struct {
    long first_token, tokens, start;
    const int32_t *slots;
} Chunk;

INLINE Chunk chunk_of(const Sequences *all, long sequence) {
    const long first = all->query_starts[sequence], tokens = all->query_starts[sequence + 1] - first;
    const int32_t *slots = all->page_table + sequence * all->table_stride;
    return (Chunk){first, tokens, all->context_lens[sequence] - tokens, slots};
}

INLINE float *state_at(const Delta *job, long slot, long head) {
    const long floats = job->ratio * job->key_dim * job->value_dim + (job->taps - 1) * head_channels(job);
    return job->states + (slot * job->key_heads + head) * floats;
}

/* The state that a chunk starts from, or null for zeros. */
INLINE const float *state_before(const Delta *job, const Chunk *chunk, long head) {
    return chunk->start ? state_at(job, chunk->slots[(chunk->start - 1) / PAGE], head) : NULL;
}

/* Where the state after a chunk's token goes, or null if it is not kept. */
INLINE float *state_after(const Delta *job, const Chunk *chunk, long token, long head) {
    const long position = chunk->start + token, slot = chunk->slots[position / PAGE];
    const int is_last_in_page = token + 1 == chunk->tokens || position % PAGE == PAGE - 1;
    return slot && is_last_in_page ? state_at(job, slot, head) : NULL;
}

INLINE float *prepared_at(const Delta *job, long head, long token) {
    return job->prepared + (head * job->tokens + token) * prepared_floats(job);
}

INLINE void scale_to_length(float *x, long count, float length) {
    vec squares = splat(0);
    for (long i = 0; i < count; i += LANES) {
        const vec some = load_until(x, i, count, F32);
        squares = FMA(some, some, squares);
    }
    const float scale = length / sqrtf(sum_lanes(squares) + 1e-6f);
    for (long i = 0; i < count; i++) x[i] *= scale;
}

/* Each value head's step size, and then each one's decay. */
INLINE void prepare_gates(float *steps, const Delta *job, long token, long head) {
    const long ratio = job->ratio, at = (token * job->key_heads + head) * ratio * SIZE(job->type);
    float *decays = steps + ratio;
    read_row(steps, job->b + at, ratio, job->type), read_row(decays, job->a + at, ratio, job->type);
    for (long r = 0; r < ratio; r++) {
        const float x = decays[r] + job->dt_bias[head * ratio + r], softplus = x > 20 ? x : log1pf(expf(x));
        steps[r] = 1 / (1 + expf(-steps[r]));
        decays[r] = expf(job->decay_rate[head * ratio + r] * softplus);
    }
}

/* A task is one (sequence, key head). */
static void convolve(const void *arg, long task) {
    const Delta *job = arg;
    const Chunk chunk = chunk_of(&job->sequences, task / job->key_heads);
    if (chunk.start < 0 || !chunk.tokens) return;
    const long heads = job->key_heads, head = task % heads, taps = job->taps, key_dim = job->key_dim;
    const long channels = head_channels(job), values = job->ratio * job->value_dim, size = SIZE(job->type);
    /* The head's query, key and values: how wide each is, and where it starts among all of the channels. */
    const long widths[] = {key_dim, key_dim, values};
    const long starts[] = {head * key_dim, (heads + head) * key_dim, 2 * heads * key_dim + head * values};

    float weights[taps][channels], seen[taps][channels];
    for (long part = 0; part < 3; part++)
        for (long tap = 0; tap < taps; tap++)
            for (long c = 0; c < widths[part]; c++)
                weights[tap][part * key_dim + c] = job->conv_weight[(starts[part] + c) * taps + tap];
    const long recent_bytes = (taps - 1) * sizeof seen[0];
    const float *before = state_before(job, &chunk, head);
    if (before) memcpy(seen, before + key_dim * values, recent_bytes);
    else memset(seen, 0, recent_bytes);

    for (long t = 0, token = chunk.first_token; t < chunk.tokens; t++, token++) {
        for (long part = 0; part < 3; part++) {
            const char *from = job->qkv + (token * heads * channels + starts[part]) * size;
            read_row(seen[taps - 1] + part * key_dim, from, widths[part], job->type);
        }
        float *out = prepared_at(job, head, token);
        for (long c = 0; c < channels; c += LANES) {
            vec sum = splat(0);
            for (long tap = 0; tap < taps; tap++)
                sum = FMA(load_until(seen[tap], c, channels, F32),
                          load_until(weights[tap], c, channels, F32), sum);
            store_until(out, c, channels, F32, silu_of(sum));
        }
        scale_to_length(out, key_dim, 1 / sqrtf(key_dim));
        scale_to_length(out + key_dim, key_dim, 1);
        prepare_gates(out + channels, job, token, head);
        memmove(seen, seen + 1, recent_bytes);
        float *after = state_after(job, &chunk, t, head);
        if (after) memcpy(after + key_dim * values, seen, recent_bytes);
    }
}

/* One token's update of a strip of the matrix. `row` comes as its values, and leaves as its output. */
INLINE void delta_step(vec strip[][STRIP_VECTORS], vec *row, const float *query, const float *key, long key_dim,
                       float step, float decay) {
    vec change[STRIP_VECTORS] = {0}, out[STRIP_VECTORS] = {0};
    for (long i = 0; i < key_dim; i++)
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++) change[v] = FMA(splat(key[i]), strip[i][v], change[v]);
    UNROLLED (int v = 0; v < STRIP_VECTORS; v++) change[v] = (row[v] - change[v] * decay) * step;
    for (long i = 0; i < key_dim; i++) {
        const vec k = splat(key[i]), q = splat(query[i]);
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
            const vec updated = FMA(k, change[v], strip[i][v] * decay);
            strip[i][v] = updated, out[v] = FMA(q, updated, out[v]);
        }
    }
    UNROLLED (int v = 0; v < STRIP_VECTORS; v++) row[v] = out[v];
}

INLINE void read_strip_row(vec *to, const float *from, long count) {
    UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
        to[v] = v * LANES < count ? load_until(from, v * LANES, count, F32) : splat(0);
}

/* A task is one (sequence, value head). The matrix's columns are independent, so a strip of them stays in L1
 * through all of the tokens. */
static void delta_rule(const void *arg, long task) {
    const Delta *job = arg;
    const long ratio = job->ratio, value_heads = job->key_heads * ratio, value_head = task % value_heads;
    const long head = value_head / ratio, member = value_head % ratio;
    const long key_dim = job->key_dim, dim = job->value_dim;
    const Chunk chunk = chunk_of(&job->sequences, task / value_heads);
    const long out_stride = value_heads * dim * SIZE(job->type);
    char *out = job->out + chunk.first_token * out_stride + value_head * dim * SIZE(job->type);
    if (chunk.start < 0 || !chunk.tokens) {
        for (long t = 0; t < chunk.tokens; t++) memset(out + t * out_stride, 0, dim * SIZE(job->type));
        return;
    }
    const float *before = state_before(job, &chunk, head);
    vec strip[key_dim][STRIP_VECTORS], row[STRIP_VECTORS];
    for (long column = 0; column < dim; column += STRIP) {
        const long count = MIN(STRIP, dim - column), corner = member * key_dim * dim + column;
        if (!before) memset(strip, 0, sizeof strip);
        for (long i = 0; before && i < key_dim; i++) read_strip_row(strip[i], before + corner + i * dim, count);
        for (long t = 0; t < chunk.tokens; t++) {
            const float *query = prepared_at(job, head, chunk.first_token + t);
            const float *gates = query + head_channels(job) + member;
            read_strip_row(row, query + 2 * key_dim + member * dim + column, count);
            delta_step(strip, row, query, query + key_dim, key_dim, gates[0], gates[ratio]);
            write_row(out + t * out_stride + column * SIZE(job->type), (const float *)row, count, job->type);
            float *after = state_after(job, &chunk, t, head);
            for (long i = 0; after && i < key_dim; i++)
                for (long c = 0; c < count; c += LANES)
                    store_until(after + corner + i * dim, c, count, F32, strip[i][c / LANES]);
        }
    }
}
