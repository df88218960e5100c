/* Checks the indices that a job reads from tensors, before any kernel follows them. */
#pragma once
#include <stdlib.h>

#include "jobs.h"

static int within(const int32_t *values, long count, long low, long end) {
    int all = 1;
    for (long i = 0; i < count; i++) all &= (values[i] >= low) & (values[i] < end);
    return all;
}

/* Each of these returns what is wrong with the indices, or null. */
static const char *select_fault(const Select *job) {
    return within(job->rows, job->count, 0, job->source_rows) ? NULL : "a row is outside the batch";
}

static const char *slot_fault(const int32_t *slots, long tokens, const Cache *cache) {
    return within(slots, tokens, -1, cache->pages * PAGE) ? NULL : "a slot is outside the cache";
}

static const char *token_fault(const Rope *job) {
    if (!within(job->positions, job->tokens, 0, job->max_positions)) return "a position is outside cos_sin";
    return slot_fault(job->slots, job->tokens, &job->cache);
}

static const char *starts_fault(const int32_t *starts, long count, long tokens) {
    if (starts[0] != 0 || starts[count] != tokens) return "query_starts does not span the tokens";
    for (long s = 0; s < count; s++)
        if (starts[s + 1] < starts[s]) return "query_starts decreases";
    return NULL;
}

static const char *sequence_fault(const Sequences *all, long all_tokens, long pages) {
    const int32_t *starts = all->query_starts;
    const char *fault = starts_fault(starts, all->count, all_tokens);
    if (fault) return fault;
    for (long s = 0; s < all->count; s++) {
        long tokens = (long)starts[s + 1] - starts[s], context = all->context_lens[s];
        if (context != 0 && context < tokens) return "a context is shorter than its new tokens";
        if (CEIL_DIV(context, PAGE) > all->table_width) return "a context is longer than its page table";
        if (!within(all->page_table + s * all->table_stride, CEIL_DIV(context, PAGE), 0, pages))
            return "a page is outside the cache";
    }
    return NULL;
}

static const char *expert_fault(const Experts *job) {
    for (long i = 0; i < job->tokens * job->choices; i++)
        if (job->ids[i] < 0 || job->ids[i] >= job->count) return "an id is outside the experts";
    return NULL;
}

static long group_of(const Attention *job) { return job->heads / job->cache.kv_heads; }

/* Cuts attention's rows into blocks, which the caller frees. The last see the most keys, so they go first. */
static QueryBlock *query_blocks(const Attention *job, long *count) {
    const Sequences *all = &job->sequences;
    const long group = group_of(job);
    const int32_t *starts = all->query_starts;
    QueryBlock *blocks = malloc((all->count + starts[all->count] * group / QUERY_BLOCK + 1) * sizeof *blocks);
    *count = 0;
    for (long s = all->count - 1; blocks && s >= 0; s--)
        for (long b = CEIL_DIV((starts[s + 1] - starts[s]) * group, QUERY_BLOCK) - 1; b >= 0; b--)
            blocks[(*count)++] = (QueryBlock){s, b * QUERY_BLOCK};
    return blocks;
}
