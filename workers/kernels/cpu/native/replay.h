/* Turns a table of recorded jobs into one list of phases. This file knows the kernels, and no model.
 *
 * Python fills in each job once. Each replay then writes the step's row counts and metadata into it.
 */
#include "indices.h"
#include "team.h"

enum { LINEAR, NORM, SILU, SELECT, ROPE, ATTENTION, LAYER_NORM, ENCODER_ATTENTION, KERNEL_COUNT };
static const char *const kernel_names[KERNEL_COUNT] = {
    "linear", "add_rms_norm", "silu_mul", "select_rows", "rope_and_store", "attention",
    "add_layer_norm", "encoder_attention",
};

typedef struct {
    long kernel;
    long selected; /* whether it has a row for each wanted row, rather than for each token */
    long feeds;    /* if not 0, the index of the linear op whose staged input it writes */
    long is_fed;
    long pool; /* which of the step's metadata it reads */
    float *staged;
    union {
        Linear linear;
        Norm norm;
        Silu silu;
        Select select;
        Rope rope;
        Attention attention;
        LayerNorm layer_norm;
        EncoderAttention encoder_attention;
    };
} Op;

/* Where the step's tokens sit in one pool of pages. */
typedef struct {
    const int32_t *positions, *slots;
    Sequences sequences;
} Metadata;

typedef struct {
    Op *ops;
    long op_count, tokens;
    const int32_t *wanted;
    long wanted_count;
    const Metadata *pools;
} Replay;

typedef struct {
    Phase *phases; /* room for two an op */
    long phase_count;
    QueryBlock **blocks; /* room for one an op; the caller frees each */
    long block_lists, largest_product;
} ReplayPlan;

/* Returns what is wrong with the step, or null. */
static const char *plan_replay(const Build *build, const Replay *step, ReplayPlan *plan) {
    const char *fault = NULL;
    /* A run of like layers needs the step's indices checked, and its queries cut into blocks, only once. */
    const Op *checked = NULL, *blocked = NULL;
    long block_count = 0;
#define PHASE(task, job, tasks) plan->phases[plan->phase_count++] = (Phase){task, &(job), tasks}
    for (Op *op = step->ops; !fault && op < step->ops + step->op_count; op++) {
        const long rows = op->selected ? step->wanted_count : step->tokens;
        const Linear *feeds = op->feeds ? &step->ops[op->feeds].linear : NULL;
        switch (op->kernel) {
        case LINEAR: {
            Linear *job = &op->linear;
            job->rows = rows, job->staged = op->staged, job->feeds = feeds;
            if (!op->is_fed) PHASE(build->stage, *job, rows);
            PHASE(build->linear, *job, linear_tasks(build, job));
            plan->largest_product = MAX(plan->largest_product, rows * job->matrix.outputs * job->matrix.inputs);
            break;
        }
        case NORM:
            op->norm.rows = rows, op->norm.feeds = feeds;
            PHASE(build->norm, op->norm, rows);
            break;
        case SILU:
            op->silu.rows = rows;
            PHASE(build->silu, op->silu, rows);
            break;
        case SELECT:
            op->select.rows = step->wanted, op->select.count = rows, op->select.source_rows = step->tokens;
            fault = select_fault(&op->select);
            PHASE(select_row, op->select, rows);
            break;
        case ROPE: {
            Rope *job = &op->rope;
            const Metadata *metadata = step->pools + op->pool;
            job->positions = metadata->positions, job->slots = metadata->slots, job->tokens = rows;
            if (!checked || checked->pool != op->pool || checked->rope.cache.pages != job->cache.pages ||
                checked->rope.max_positions != job->max_positions)
                fault = token_fault(job), checked = op;
            PHASE(build->rope, *job, rows);
            break;
        }
        case ATTENTION: {
            Attention *job = &op->attention;
            job->sequences = step->pools[op->pool].sequences, job->tokens = rows;
            if (!blocked || blocked->pool != op->pool || blocked->attention.cache.pages != job->cache.pages ||
                group_of(&blocked->attention) != group_of(job)) {
                if ((fault = sequence_fault(&job->sequences, rows, job->cache.pages))) break;
                blocked = op;
                plan->blocks[plan->block_lists] = query_blocks(job, &block_count);
                if (!plan->blocks[plan->block_lists++]) fault = "out of memory";
            }
            job->blocks = plan->blocks[plan->block_lists - 1];
            PHASE(build->attention, *job, block_count * job->cache.kv_heads);
            break;
        }
        case LAYER_NORM:
            op->layer_norm.rows = rows, op->layer_norm.feeds = feeds;
            PHASE(build->layer_norm, op->layer_norm, rows);
            break;
        case ENCODER_ATTENTION: {
            EncoderAttention *job = &op->encoder_attention;
            const Sequences *all = &step->pools[op->pool].sequences;
            job->starts = all->query_starts, job->count = all->count;
            fault = starts_fault(job->starts, job->count, rows);
            PHASE(build->encoder_attention, *job, job->count * job->heads);
            break;
        }
        }
    }
    return fault;
}
