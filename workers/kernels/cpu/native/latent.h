/* Causal attention over latents, each of which is the key and the value of every head.
 *
 * A row is one (token, head), and a task takes up to QUERY_BLOCK of them. Latents lie row by row, so a vector
 * spans rows here, and each element of a latent is broadcast. The softmax runs on a page at a time and a
 * hidden latent adds exactly zero, so a row's result does not depend on how its sequence was cut into chunks.
 */
#include "vector.h"

enum {
    LATENT_SUMS = REGISTERS / 2,         /* vectors that one tile sums at once */
    LATENT_STRIDE = MAX_HEAD_DIM + PAGE, /* of a widened page: constant, and spread over L1's sets */
};

/* The running softmax of LANES rows. */
typedef struct {
    ints ends; /* each row sees the positions before its own of these */
    vec peaks, totals;
} RowLanes;

static void store_latent(const void *arg, long token) {
    const Latent *job = arg;
    const Cache *cache = &job->attention.cache;
    const long slot = job->slots[token], width = cache->dim, type = job->attention.type;
    if (slot < 0) return;
    float x[width];
    read_row(x, job->latents + token * width * SIZE(type), width, type);
    write_row(cache->tiles + slot * width * SIZE(cache->type), x, width, cache->type);
}

/* Latents from `count` on may be unwritten, so they become zeros, as does the end of a last tile. */
INLINE void widen_page(float *to, const char *page, const char *ahead, long count, long width,
                       const long type) {
    for (long i = 0; i < PAGE; i++, to += LATENT_STRIDE) {
        long d = 0;
        for (; i < count && d < width; d += LANES) {
            __builtin_prefetch(ahead + (i * width + d) * SIZE(type), 0, 2);
            store(to, d, F32, load_until(page + i * width * SIZE(type), d, width, type));
        }
        for (; d % LATENT_SUMS || d < width; d += LANES) store(to, d, F32, splat(0));
    }
}

/* acc[j] += the sum over k of x[j * across + k * along] * factors[k]. */
INLINE void add_broadcasts(vec *acc, const float *x, const long across, const long along, const vec *factors,
                           long depth) {
    _Pragma("GCC unroll 1") for (long k = 0; k < depth; k++, x += along)
        UNROLLED (int j = 0; j < LATENT_SUMS; j++) acc[j] = FMA(splat(x[j * across]), factors[k], acc[j]);
}

OUTLINE void attend_page(RowLanes *rows, const vec *queries, vec *sums, const float *page, int32_t start,
                         long width, long value_dim) {
    vec weights[PAGE], acc[LATENT_SUMS], peaks = rows->peaks;
    for (int i = 0; i < PAGE; i += LATENT_SUMS) {
        UNROLLED (int j = 0; j < LATENT_SUMS; j++) acc[j] = splat(0);
        add_broadcasts(acc, page + i * LATENT_STRIDE, LATENT_STRIDE, 1, queries, width);
        UNROLLED (int j = 0; j < LATENT_SUMS; j++) weights[i + j] = acc[j];
    }
    for (int i = 0; i < PAGE; i++) {
        weights[i] = choose(rows->ends > start + i, weights[i], splat(-INFINITY));
        peaks = larger(weights[i], peaks);
    }
    const vec shrink = exp_negative(rows->peaks - peaks);
    vec total = splat(0);
    for (int i = 0; i < PAGE; i++) total += weights[i] = exp_negative(weights[i] - peaks);
    rows->peaks = peaks, rows->totals = FMA(rows->totals, shrink, total);
    for (long d = 0; d < value_dim; d += LATENT_SUMS) {
        UNROLLED (int j = 0; j < LATENT_SUMS; j++) acc[j] = sums[d + j] * shrink;
        add_broadcasts(acc, page + d, 1, LATENT_STRIDE, weights, PAGE);
        UNROLLED (int j = 0; j < LATENT_SUMS; j++) sums[d + j] = acc[j];
    }
}

static void latent_attention(const void *arg, long task) {
    const long value_dim = ((const Latent *)arg)->value_dim;
    const Attention *job = &((const Latent *)arg)->attention;
    const Cache *cache = &job->cache;
    const QueryBlock block = job->blocks[task];
    const Sequences *all = &job->sequences;
    const long first_token = all->query_starts[block.sequence], context = all->context_lens[block.sequence];
    const long tokens = all->query_starts[block.sequence + 1] - first_token, width = cache->dim;
    const long rows = MIN(QUERY_BLOCK, tokens * job->heads - block.first_row), vectors = CEIL_DIV(rows, LANES);
    const long first_row = first_token * job->heads + block.first_row, size = SIZE(job->type);
    const int32_t *pages = all->page_table + block.sequence * all->table_stride;
    const float scale = job->scale * SHORTFALL(cache->type);

    RowLanes state[QUERY_BLOCK / LANES];
    vec queries[vectors][width], sums[vectors][CEIL_DIV(value_dim, LATENT_SUMS) * LATENT_SUMS];
    float row[width], page[PAGE * LATENT_STRIDE] __attribute__((aligned(64)));
    memset(queries, 0, sizeof queries), memset(sums, 0, sizeof sums);
    for (long v = 0; v < vectors; v++) state[v] = (RowLanes){.peaks = splat(-1e30f)};
    long end = 0;
    for (long r = 0; r < rows; r++) {
        end = MAX(context - tokens + (block.first_row + r) / job->heads + 1, 0);
        state[r / LANES].ends[r % LANES] = end;
        read_row(row, (const char *)job->queries + (first_row + r) * width * size, width, job->type);
        for (long d = 0; d < width; d++) queries[r / LANES][d][r % LANES] = row[d] * scale;
    }
    for (long start = 0; start < end; start += PAGE) {
        const char *tile = tile_at(cache, 0, pages[start / PAGE], 0);
        const char *ahead = tile_at(cache, 0, pages[MIN(start + PAGE, end - 1) / PAGE], 0);
        EACH_CACHE_TYPE(cache->type, widen_page(page, tile, ahead, end - start, width, N))
        for (long v = 0; v < vectors; v++)
            attend_page(state + v, queries[v], sums[v], page, start, width, value_dim);
    }
    for (long r = 0; r < rows; r++) {
        const float inverse = end ? SHORTFALL(cache->type) / state[r / LANES].totals[r % LANES] : 0;
        for (long d = 0; d < value_dim; d++) row[d] = sums[r / LANES][d][r % LANES] * inverse;
        write_row((char *)job->out + (first_row + r) * value_dim * size, row, value_dim, job->type);
    }
}
