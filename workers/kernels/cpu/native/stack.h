/* Every layer of a decoder as one list of phases, made of the same jobs that Python can run one by one.
 *
 * Activations stay in float32 throughout, and most are written straight into the staged input of the linear
 * layer that reads them.
 */
#include "team.h"

typedef struct {
    const float *attention_norm, *query_norm, *key_norm, *mlp_norm;
    long window;
    Matrix qkv, output, gate_up, down;
} Layer;

typedef struct {
    Cache cache; /* the first layer's */
    Sequences sequences;
    const int32_t *positions, *slots, *wanted;
    long tokens, wanted_count; /* -1 wants every token */
    const Layer *layers;
    long layer_count;
    const float *final_norm, *cos_sin;
    long max_positions;
    double eps, head_eps;
    float *residual, *update, *qkv, *queries, *staged, *inner, *out;
} Stack;

typedef struct {
    const float *from;
    float *to;
    const int32_t *rows;
    long width;
} Pick;

typedef struct {
    Norm attention_norm, mlp_norm;
    Linear qkv, output, gate_up, down;
    Rope rope;
    Attention attention;
} LayerJobs;

enum { PHASES_PER_LAYER = 9, OTHER_PHASES = 3 };

typedef struct {
    Pick residual, attended;
    Norm final_norm;
    LayerJobs layers[];
} StackJobs;

static void pick(const void *arg, long row) {
    const Pick *job = arg;
    memcpy(job->to + row * job->width, job->from + job->rows[row] * job->width, job->width * sizeof(float));
}

/* Fills `jobs` and `phases`, and returns the number of phases. */
static long plan_stack(const Build *build, const Stack *stack, const QueryBlock *blocks, long block_count,
                       StackJobs *jobs, Phase *phases) {
    const long hidden = stack->layers->qkv.inputs, attended_width = stack->layers->output.inputs;
    const long heads = attended_width / stack->cache.dim;
    float *residual = stack->residual, *attended = stack->queries; /* a task reads its queries first */
    long rows = stack->tokens, count = 0;
#define PHASE(task, job, tasks) phases[count++] = (Phase){task, &(job), tasks}
#define LINEAR(job) PHASE(build->linear, job, linear_tasks(build, &(job)))
    for (long i = 0; i < stack->layer_count; i++) {
        const Layer *layer = stack->layers + i;
        LayerJobs *job = jobs->layers + i;
        Cache cache = stack->cache;
        cache.tiles = tile_at(&cache, 2 * i, 0, 0);

        job->attention_norm = (Norm){residual, i ? stack->update : NULL, layer->attention_norm, NULL, F32,
                                     rows, hidden, stack->eps, &job->qkv};
        job->qkv = (Linear){layer->qkv, NULL, stack->qkv, F32, rows, stack->staged};
        job->rope = (Rope){cache, stack->qkv, layer->query_norm, layer->key_norm, stack->cos_sin,
                           stack->positions, stack->slots, stack->queries, F32, rows, heads,
                           stack->max_positions, stack->head_eps};
        job->attention = (Attention){cache, stack->sequences, stack->queries, attended, F32, rows, heads,
                                     layer->window, blocks};
        PHASE(build->norm, job->attention_norm, rows);
        LINEAR(job->qkv);
        PHASE(build->rope, job->rope, rows);
        PHASE(build->attention, job->attention, block_count * cache.kv_heads);

        if (stack->wanted_count >= 0 && i == stack->layer_count - 1) {
            rows = stack->wanted_count;
            jobs->residual = (Pick){residual, stack->out, stack->wanted, hidden};
            jobs->attended = (Pick){attended, stack->qkv, stack->wanted, attended_width};
            residual = stack->out, attended = stack->qkv;
            PHASE(pick, jobs->residual, rows);
            PHASE(pick, jobs->attended, rows);
        }
        job->output = (Linear){layer->output, attended, stack->update, F32, rows, stack->staged};
        job->mlp_norm = (Norm){residual, stack->update, layer->mlp_norm, NULL, F32, rows, hidden, stack->eps,
                               &job->gate_up};
        job->gate_up = (Linear){layer->gate_up, NULL, NULL, F32, rows, stack->staged, &job->down};
        job->down = (Linear){layer->down, NULL, stack->update, F32, rows, stack->inner};
        PHASE(build->stage, job->output, rows);
        LINEAR(job->output);
        PHASE(build->norm, job->mlp_norm, rows);
        LINEAR(job->gate_up);
        LINEAR(job->down);
    }
    jobs->final_norm =
        (Norm){residual, stack->update, stack->final_norm, stack->out, F32, rows, hidden, stack->eps};
    PHASE(build->norm, jobs->final_norm, rows);
    return count;
}
