/* Bidirectional attention within each sequence of a ragged batch, with no cache.
 *
 * A task is one head of one sequence. It lays each span of keys and values out as pages on its stack, so that
 * the paged kernel's inner loops serve here too.
 */
#include "attention.h"

enum { BLOCK_FLOATS = 16384 }; /* of the queries that share one such copy */

/* A head's rows lie too far apart for the processor to foresee. Fetches this head's output and the next's input. */
INLINE void fetch_ahead(const char *qkv, char *out, long rows, long width, long head_bytes) {
    for (long r = 0; r < rows; r++)
        for (long byte = 0; byte < head_bytes; byte += 64) {
            UNROLLED (int part = 0; part < 3; part++)
                __builtin_prefetch(qkv + (3 * r + part) * width + head_bytes + byte, 0, 2);
            __builtin_prefetch(out + r * width + byte, 1, 2);
        }
}

static void encoder_attention(const void *arg, long task) {
    const EncoderAttention *job = arg;
    const long dim = job->dim, type = job->type, head_bytes = dim * SIZE(type), width = job->heads * head_bytes;
    const long sequence = task / job->heads, first = job->starts[sequence];
    const long tokens = job->starts[sequence + 1] - first, block = MIN(tokens, BLOCK_FLOATS / dim);
    if (!tokens) return;
    const char *qkv = job->qkv + first * 3 * width + task % job->heads * head_bytes;
    char *out = job->out + first * width + task % job->heads * head_bytes;

    Row state[block];
    float queries[block * dim] __attribute__((aligned(64))), sums[block * dim] __attribute__((aligned(64)));
    float tiles[2 * SPAN * dim] __attribute__((aligned(64))), key[dim];
    Span span = {0, dim, SPAN * dim * sizeof(float), 0, {0}};
    for (long p = 0; p < 2 * SPAN_PAGES; p++) span.keys[p] = (char *)(tiles + p % SPAN_PAGES * PAGE * dim);
    memset(tiles, 0, span.to_values); /* Keys past the end are hidden, but denormal ones would be slow. */
    const float scale = 1 / sqrtf(dim);

    for (long start = 0; start < tokens; start += block) {
        const long rows = MIN(block, tokens - start);
        for (long r = 0; r < rows; r++) {
            state[r] = (Row){0, tokens, -1e30f, splat(0)};
            read_row(queries + r * dim, qkv + (start + r) * 3 * width, dim, type);
        }
        for (long i = 0; i < rows * dim; i++) queries[i] *= scale, sums[i] = 0;
        for (span.start = 0; span.start < tokens; span.start += SPAN) {
            for (long i = 0; i < MIN(SPAN, tokens - span.start); i++) {
                const char *token = qkv + (span.start + i) * 3 * width;
                read_row(key, token + width, dim, type);
                for (long d = 0; d < dim; d++) tiles[(i / PAGE * dim + d) * PAGE + i % PAGE] = key[d];
                read_row(tiles + (SPAN + i) * dim, token + 2 * width, dim, type);
            }
            for (long r = 0; r < rows; r += HEAD_ROWS) {
                const long count = MIN(HEAD_ROWS, rows - r), at = (start + r) * width;
                if (!span.start) fetch_ahead(qkv + 3 * at, out + at, count, width, head_bytes);
                attend_rows(&span, state + r, queries + r * dim, sums + r * dim, count, F32);
            }
        }
        for (long r = 0; r < rows; r++) {
            const float inverse = 1 / sum_lanes(state[r].total);
            for (long d = 0; d < dim; d++) sums[r * dim + d] *= inverse;
            write_row(out + (start + r) * width, sums + r * dim, dim, type);
        }
    }
}
