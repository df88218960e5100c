/* A mixture of experts, as the linear tasks of every expert that a token chose.
 *
 * Pairs are sorted by expert and cut into groups, each of which is one block of rows for one expert. Groups
 * run in waves, which bounds the scratch memory. A token's outputs are added in the order of their experts,
 * so its result does not depend on the rest of the batch.
 */
#include <stdlib.h>

#include "team.h"

enum { WAVE_ROWS = 1024, MIXED_COLUMNS = 256 };

typedef struct {
    long expert, first, rows;
} Group;

/* Consecutive groups. `tokens` and `weights` have an entry for each sorted pair of the whole batch. */
typedef struct {
    Group *groups;
    long count, first, rows;
    long *tokens;
    float *weights;
} Wave;

/* One of a wave's two products. Row 0 of `out` and of `x` is the wave's first, unless x is `by_token`. */
typedef struct {
    const Build *build;
    const Wave *wave;
    const Matrix *matrices;
    float *staged;
    const char *x;
    long x_type, by_token;
    char *out;
    long out_type;
} Product;

typedef struct {
    const Wave *wave;
    const float *products;
    float *out;
    long width;
} Mix;

static long staged_floats(const Matrix *matrix) { return matrix ? CEIL_DIV(matrix->inputs, DEPTH) * DEPTH : 0; }

static Linear linear_of(const Product *job, const Group *group) {
    const Matrix *matrix = job->matrices + group->expert;
    const long row = group->first - job->wave->first;
    char *out = job->out + row * matrix->outputs * SIZE(job->out_type);
    float *staged = job->staged + row * staged_floats(matrix);
    return (Linear){*matrix, NULL, out, job->out_type, group->rows, .staged = staged};
}

static void stage_group(const void *arg, long task) {
    const Product *job = arg;
    const Group *group = job->wave->groups + task;
    const Linear linear = linear_of(job, group);
    const long bytes = linear.matrix.inputs * SIZE(job->x_type);
    for (long row = 0, pair = group->first; row < group->rows; row++, pair++) {
        const long source = job->by_token ? job->wave->tokens[pair] : pair - job->wave->first;
        job->build->stage_row(&linear, row, job->x + source * bytes, job->x_type);
    }
}

static void multiply_group(const void *arg, long task) {
    const Product *job = arg;
    const long across = column_tasks(job->matrices, job->build->task_columns);
    const Linear linear = linear_of(job, job->wave->groups + task / across);
    job->build->linear(&linear, task % across);
}

/* A task takes columns rather than rows, because several rows add to one token. */
static void mix_columns(const void *arg, long task) {
    const Mix *job = arg;
    const Wave *wave = job->wave;
    const long start = task * MIXED_COLUMNS, count = MIN(MIXED_COLUMNS, job->width - start);
    for (long r = 0; r < wave->rows; r++) {
        const float *from = job->products + r * job->width + start, weight = wave->weights[wave->first + r];
        float *to = job->out + wave->tokens[wave->first + r] * job->width + start;
        for (long c = 0; c < count; c++) to[c] += weight * from[c];
    }
}

/* Fills in `all`. `next` has a zero for each expert. */
static void sort_pairs(const Experts *job, Wave *all, long *next) {
    for (long pair = 0; pair < all->rows; pair++) next[job->ids[pair]]++;
    for (long expert = 0, first = 0; expert < job->count; expert++) {
        long left = next[expert];
        next[expert] = first;
        for (long blocks = CEIL_DIV(left, ROW_BLOCK); blocks; blocks--) {
            const long rows = left / blocks;
            all->groups[all->count++] = (Group){expert, first, rows};
            first += rows, left -= rows;
        }
    }
    for (long pair = 0; pair < all->rows; pair++) {
        const long place = next[job->ids[pair]]++;
        all->tokens[place] = pair / job->choices, all->weights[place] = job->weights[pair];
    }
}

static Phase *add_product(Phase *phase, const Product *job) {
    const long groups = job->wave->count, across = column_tasks(job->matrices, job->build->task_columns);
    *phase++ = (Phase){stage_group, job, groups};
    *phase++ = (Phase){multiply_group, job, groups * across};
    return phase;
}

static void run_wave(const Build *build, const Experts *job, const Wave *wave, float *staged, float *products,
                     long threads) {
    Product up = {build, wave, job->up, staged, job->x, job->type, 1, (char *)products, F32};
    Product down = {build, wave, job->down, staged, (char *)products, F32, 0, (char *)products, F32};
    const Mix mix = {wave, products, (float *)job->out, job->down ? job->down->outputs : 0};
    const long skipped = wave->first * SIZE(job->type);
    if (!job->down) up.out = job->out + skipped * job->up->outputs, up.out_type = job->type;
    if (!job->up) down.x = job->x + skipped * job->down->inputs, down.x_type = job->type;
    Phase phases[5], *end = phases;
    if (job->up) end = add_product(end, &up);
    if (job->down) {
        end = add_product(end, &down);
        *end++ = (Phase){mix_columns, &mix, CEIL_DIV(mix.width, MIXED_COLUMNS)};
    }
    run_phases(phases, end - phases, threads);
}

/* Returns 0 if it is out of memory. */
static int run_experts(const Build *build, const Experts *job, long threads) {
    const long pairs = job->tokens * job->choices, rows = MIN(pairs, WAVE_ROWS);
    const long staged_width = MAX(staged_floats(job->up), staged_floats(job->down));
    const long product_width = job->down ? MAX(job->down->inputs, job->down->outputs) : 0;
    char *scratch = malloc(rows * (staged_width + product_width) * sizeof(float) + 64);
    long *indices = calloc(job->count + pairs, sizeof(long));
    Group *groups = malloc((job->count + pairs / ROW_BLOCK) * sizeof(Group));
    float *weights = malloc((pairs + 1) * sizeof(float));
    const int has_memory = scratch && indices && groups && weights;
    if (has_memory) {
        float *staged = (float *)(scratch + -(uintptr_t)scratch % 64);
        Wave all = {groups, 0, 0, pairs, indices + job->count, weights};
        sort_pairs(job, &all, indices);
        for (long g = 0; g < all.count;) {
            Wave wave = {groups + g, 0, groups[g].first, 0, all.tokens, weights};
            while (g < all.count && wave.rows + groups[g].rows <= WAVE_ROWS)
                wave.rows += groups[g++].rows, wave.count++;
            run_wave(build, job, &wave, staged, staged + rows * staged_width, threads);
        }
    }
    free(scratch), free(indices), free(groups), free(weights);
    return has_memory;
}
