/* The Python module: reads a job, checks every index in it, and spreads its tasks over torch's threads.
 *
 * Each kernel is called as `f(build, threads, *fields of its job)`, with tensors as addresses. The caller
 * vouches for their sizes.
 */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/syscall.h>

#include "experts.h"
#include "indices.h"
#include "jobs.h"
#include "replay.h"
#include "team.h"

_Static_assert(sizeof(long) == 8 && sizeof(void *) == 8, "every field of a job is eight bytes wide");

extern const Build portable_build, avx2_build, avx512_build;
static const Build *builds[3]; /* those that this processor runs, slowest first */
static long build_count;

enum { SHARED_ELEMENTS = 32768 }; /* with fewer, waking the other threads costs more than it saves */

typedef struct {
    const Build *build;
    long threads;
} Call;

static long threads_for(Call call, long elements) { return elements >= SHARED_ELEMENTS ? call.threads : 1; }

static void run(Call call, Task *task, const void *job, long count, long elements) {
    run_phases(&(Phase){task, job, count}, 1, count > 1 ? threads_for(call, elements) : 1);
}

#define WITHOUT_GIL(work) Py_BEGIN_ALLOW_THREADS work; Py_END_ALLOW_THREADS
#define REQUIRE(condition, message) if (!(condition)) return PyErr_Format(PyExc_ValueError, "%s", message)
#define REFUSE(fault) { const char *message = fault; REQUIRE(!message, message); }

static int parse(PyObject *const *args, Py_ssize_t count, Call *call, void *job, size_t bytes) {
    if ((size_t)count != 2 + bytes / 8)
        return PyErr_SetString(PyExc_TypeError, "wrong number of arguments"), 0;
    long build = PyLong_AsLong(args[0]);
    if (build < 0 || build >= build_count) return PyErr_SetString(PyExc_ValueError, "no such build"), 0;
    *call = (Call){builds[build], PyLong_AsLong(args[1])};
    for (Py_ssize_t i = 2; i < count; i++) {
        union { long whole; double real; } field;
        if (PyFloat_CheckExact(args[i])) field.real = PyFloat_AsDouble(args[i]);
        else field.whole = PyLong_AsLong(args[i]);
        memcpy((char *)job + 8 * (i - 2), &field, 8);
    }
    return !PyErr_Occurred();
}

#define KERNEL(name) static PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t count)
#define PARSE(Job, bytes) Call call; Job job = {0}; if (!parse(args, count, &call, &job, bytes)) return NULL

KERNEL(pack) {
    PARSE(Pack, sizeof job);
    long tasks = column_tasks(&job.matrix, call.build->task_columns);
    WITHOUT_GIL(run(call, call.build->pack, &job, tasks, job.matrix.outputs * job.matrix.inputs))
    Py_RETURN_NONE;
}

KERNEL(linear) {
    PARSE(Linear, offsetof(Linear, staged));
    char *scratch = malloc(CEIL_DIV(job.matrix.inputs, DEPTH) * job.rows * DEPTH * sizeof(float) + 64);
    if (!scratch) return PyErr_NoMemory();
    job.staged = (float *)(scratch + -(uintptr_t)scratch % 64);
    Phase phases[] = {{call.build->stage, &job, job.rows},
                      {call.build->linear, &job, linear_tasks(call.build, &job)}};
    WITHOUT_GIL(run_phases(phases, 2, threads_for(call, job.matrix.outputs * job.matrix.inputs)))
    free(scratch);
    Py_RETURN_NONE;
}

KERNEL(experts) {
    PARSE(Experts, sizeof job);
    REFUSE(expert_fault(&job))
    const Matrix *matrix = job.up ? job.up : job.down;
    const long threads = threads_for(call, job.tokens * job.choices * matrix->outputs * matrix->inputs);
    int ran;
    WITHOUT_GIL(ran = run_experts(call.build, &job, threads))
    return ran ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

KERNEL(add_rms_norm) {
    PARSE(Norm, offsetof(Norm, feeds));
    WITHOUT_GIL(run(call, call.build->norm, &job, job.rows, job.rows * job.width))
    Py_RETURN_NONE;
}

KERNEL(add_layer_norm) {
    PARSE(LayerNorm, offsetof(LayerNorm, feeds));
    WITHOUT_GIL(run(call, call.build->layer_norm, &job, job.rows, job.rows * job.width))
    Py_RETURN_NONE;
}

KERNEL(silu_mul) {
    PARSE(Silu, sizeof job);
    WITHOUT_GIL(run(call, call.build->silu, &job, job.rows, 2 * job.rows * job.width))
    Py_RETURN_NONE;
}

KERNEL(rope_and_store) {
    PARSE(Rope, sizeof job);
    REFUSE(token_fault(&job))
    WITHOUT_GIL(run(call, call.build->rope, &job, job.tokens, 2 * job.tokens * job.heads * job.cache.dim))
    Py_RETURN_NONE;
}

KERNEL(store) {
    PARSE(Store, sizeof job);
    REFUSE(slot_fault(job.slots, job.tokens, &job.cache))
    const long elements = 2 * job.tokens * job.cache.kv_heads * job.cache.dim;
    WITHOUT_GIL(run(call, call.build->store, &job, job.tokens, elements))
    Py_RETURN_NONE;
}

/* `job` holds `attention`. `first` is a phase that goes before it, if it has any tasks. */
static PyObject *attend(Call call, Phase first, Task *task, const void *job, Attention *attention) {
    const Sequences *all = &attention->sequences;
    REFUSE(sequence_fault(all, attention->tokens, attention->cache.pages))
    long block_count, scores = 0;
    for (long s = 0; s < all->count; s++)
        scores += attention->heads * (all->query_starts[s + 1] - all->query_starts[s]) * all->context_lens[s];
    QueryBlock *blocks = query_blocks(attention, &block_count);
    if (!(attention->blocks = blocks)) return PyErr_NoMemory();
    const Phase phases[] = {first, {task, job, block_count * attention->cache.kv_heads}};
    const long threads = phases[1].count > 1 ? threads_for(call, scores * attention->cache.dim) : 1;
    WITHOUT_GIL(run_phases(phases, 2, threads))
    free(blocks);
    Py_RETURN_NONE;
}

KERNEL(attention) {
    PARSE(Attention, offsetof(Attention, blocks));
    return attend(call, (Phase){0}, call.build->attention, &job, &job);
}

KERNEL(encoder_attention) {
    PARSE(EncoderAttention, sizeof job);
    REFUSE(starts_fault(job.starts, job.count, job.tokens))
    const long elements = 3 * job.tokens * job.heads * job.dim;
    WITHOUT_GIL(run(call, call.build->encoder_attention, &job, job.count * job.heads, elements))
    Py_RETURN_NONE;
}

KERNEL(latent_attention) {
    PARSE(Latent, offsetof(Latent, attention.blocks));
    REFUSE(slot_fault(job.slots, job.attention.tokens, &job.attention.cache))
    const Phase storing = {call.build->store_latent, &job, job.attention.tokens};
    return attend(call, storing, call.build->latent_attention, &job, &job.attention);
}

KERNEL(gated_delta) {
    PARSE(Delta, offsetof(Delta, prepared));
    REFUSE(sequence_fault(&job.sequences, job.tokens, job.slots))
    job.prepared = malloc((job.key_heads * job.tokens * prepared_floats(&job) + 1) * sizeof(float));
    if (!job.prepared) return PyErr_NoMemory();
    const long tasks = job.sequences.count * job.key_heads;
    const long elements = job.tokens * job.key_heads * job.ratio * job.key_dim * job.value_dim;
    const Phase phases[] = {{call.build->convolve, &job, tasks},
                            {call.build->delta_rule, &job, tasks * job.ratio}};
    WITHOUT_GIL(run_phases(phases, 2, threads_for(call, elements)))
    free(job.prepared);
    Py_RETURN_NONE;
}

KERNEL(select_rows) {
    PARSE(Select, sizeof job);
    REFUSE(select_fault(&job))
    WITHOUT_GIL(run(call, select_row, &job, job.count, 0))
    Py_RETURN_NONE;
}

KERNEL(replay) {
    PARSE(Replay, sizeof job);
    ReplayPlan plan = {.phases = malloc(2 * job.op_count * sizeof(Phase)),
                       .blocks = malloc(job.op_count * sizeof(QueryBlock *))};
    const char *fault = plan.phases && plan.blocks ? plan_replay(call.build, &job, &plan) : "out of memory";
    if (!fault && lending.busy && plan.largest_product >= SHARED_ELEMENTS) {
        WITHOUT_GIL(run_on_lent_cores(plan.phases, plan.phase_count))
    } else if (!fault) {
        WITHOUT_GIL(run_phases(plan.phases, plan.phase_count, threads_for(call, plan.largest_product)))
    }
    while (plan.block_lists) free(plan.blocks[--plan.block_lists]);
    free(plan.phases), free(plan.blocks);
    REFUSE(fault)
    Py_RETURN_NONE;
}

KERNEL(transfer) {
    PARSE(Transfer, sizeof job);
    REQUIRE(within(job.slots, job.tokens, 0, job.cache.pages * PAGE), "a slot is outside the cache");
    long tasks = job.heads * job.layers * 2;
    WITHOUT_GIL(run(call, call.build->transfer, &job, tasks, tasks * job.tokens * job.cache.dim))
    Py_RETURN_NONE;
}

static PyObject *use_openmp(PyObject *module, PyObject *address) {
    start_team = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *share_cores(PyObject *module, PyObject *arguments) {
    long busy;
    if (!PyArg_ParseTuple(arguments, "lllll", &busy, &lending.workers, &lending.cores, &lending.share,
                          &lending.ranks))
        return NULL;
    lending.busy = (const unsigned char *)busy;
    Py_RETURN_NONE;
}

/* Linux kills a process that uses AMX without having asked for room to save its tiles. */
static PyObject *request_amx(PyObject *module, PyObject *unused) {
#if defined(__linux__) && defined(__x86_64__)
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return PyBool_FromLong(!syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA));
#else
    Py_RETURN_FALSE;
#endif
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    METHOD(pack), METHOD(linear), METHOD(add_rms_norm), METHOD(silu_mul), METHOD(rope_and_store),
    METHOD(attention), METHOD(select_rows), METHOD(replay), METHOD(transfer), METHOD(store),
    METHOD(experts), METHOD(latent_attention), METHOD(gated_delta), METHOD(add_layer_norm),
    METHOD(encoder_attention),
    {"use_openmp", use_openmp, METH_O, NULL}, {"request_amx", request_amx, METH_NOARGS, NULL},
    {"share_cores", share_cores, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    build_count = 0;
    builds[build_count++] = &portable_build;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    if (HAS("avx2") && HAS("fma")) {
        builds[build_count++] = &avx2_build;
        if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
            builds[build_count++] = &avx512_build;
    }
#endif
    PyObject *module = PyModule_Create(&definition), *table = PyList_New(build_count);
    for (long i = 0; table && i < build_count; i++) {
        const Build *build = builds[i];
        PyList_SetItem(table, i, Py_BuildValue("sllll", build->name, build->task_columns, build->takes_pairs,
                                               build->takes_amx, build->products));
    }
    PyObject *replayed = PyList_New(KERNEL_COUNT);
    for (long i = 0; replayed && i < KERNEL_COUNT; i++)
        PyList_SetItem(replayed, i, PyUnicode_FromString(kernel_names[i]));
    if (!module || PyErr_Occurred() || PyModule_AddObjectRef(module, "BUILDS", table) < 0 ||
        PyModule_AddObjectRef(module, "REPLAY_KERNELS", replayed) < 0 ||
        PyModule_AddIntConstant(module, "OP_BYTES", sizeof(Op)) < 0 ||
        PyModule_AddIntConstant(module, "DEPTH", DEPTH) < 0)
        Py_CLEAR(module);
    Py_XDECREF(table);
    Py_XDECREF(replayed);
    return module;
}
