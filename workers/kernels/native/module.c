/* The Python module: reads a job, checks every index in it, and spreads its tasks over torch's threads.
 *
 * Each kernel is called as `f(build, threads, *fields of its job)`, with tensors as addresses. The caller
 * vouches for their sizes. The compiler's OpenMP is not used: linking one could start a second pool beside
 * torch's, so Python passes in the entry point of the runtime that torch has loaded.
 */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stddef.h>
#include <stdlib.h>

#include "jobs.h"

_Static_assert(sizeof(long) == 8 && sizeof(void *) == 8, "every field of a job is eight bytes wide");

extern const Build portable_build, avx2_build, avx512_build;
static const Build *builds[3]; /* those that this processor runs, slowest first */
static long build_count;
static void (*start_team)(void (*)(void *), void *, unsigned threads, unsigned flags); /* GOMP_parallel */

enum { SHARED_ELEMENTS = 32768 }; /* with fewer, waking the other threads costs more than it saves */

typedef struct {
    const Build *build;
    long threads;
} Call;

typedef struct {
    Task *task;
    const void *job;
    long count, shares, next;
} Queue;

/* Takes a shrinking share of what is left: long runs keep prefetching useful, short ones finish evenly. */
static void drain(void *arg) {
    Queue *queue = arg;
    for (;;) {
        long take = MAX((queue->count - __atomic_load_n(&queue->next, __ATOMIC_RELAXED)) / queue->shares, 1);
        long first = __atomic_fetch_add(&queue->next, take, __ATOMIC_RELAXED);
        if (first >= queue->count) return;
        for (long i = first; i < MIN(first + take, queue->count); i++) queue->task(queue->job, i);
    }
}

static void run(Call call, Task *task, const void *job, long count, long elements) {
    int shared = start_team && call.threads > 1 && count > 1 && elements >= SHARED_ELEMENTS;
    int uneven = task == call.build->attention; /* its tasks differ in size, so they go one by one */
    Queue queue = {task, job, count, uneven ? count : 2 * call.threads, 0};
    if (shared) start_team(drain, &queue, call.threads, 0);
    else for (long i = 0; i < count; i++) task(job, i);
}

#define WITHOUT_GIL(work) Py_BEGIN_ALLOW_THREADS work; Py_END_ALLOW_THREADS
#define REQUIRE(condition, message) if (!(condition)) return PyErr_Format(PyExc_ValueError, message)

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
#define PARSE(Job, bytes) Call call; Job job; if (!parse(args, count, &call, &job, bytes)) return NULL

static int within(const int32_t *values, long count, long low, long end) {
    int all = 1;
    for (long i = 0; i < count; i++) all &= (values[i] >= low) & (values[i] < end);
    return all;
}

KERNEL(pack) {
    PARSE(Pack, sizeof job);
    long tasks = CEIL_DIV(job.outputs, call.build->task_columns);
    WITHOUT_GIL(run(call, call.build->pack, &job, tasks, job.outputs * job.inputs))
    Py_RETURN_NONE;
}

KERNEL(linear) {
    PARSE(Linear, offsetof(Linear, staged));
    char *scratch = malloc(CEIL_DIV(job.inputs, DEPTH) * job.rows * DEPTH * sizeof(float) + 64);
    if (!scratch) return PyErr_NoMemory();
    job.staged = (float *)(scratch + -(uintptr_t)scratch % 64);
    long tasks = CEIL_DIV(job.rows, ROW_BLOCK) * CEIL_DIV(job.outputs, call.build->task_columns);
    WITHOUT_GIL(run(call, call.build->stage, &job, job.rows, job.rows * job.inputs);
                run(call, call.build->linear, &job, tasks, job.outputs * job.inputs))
    free(scratch);
    Py_RETURN_NONE;
}

KERNEL(add_rms_norm) {
    PARSE(Norm, sizeof job);
    WITHOUT_GIL(run(call, call.build->norm, &job, job.rows, job.rows * job.width))
    Py_RETURN_NONE;
}

KERNEL(silu_mul) {
    PARSE(Silu, sizeof job);
    WITHOUT_GIL(run(call, call.build->silu, &job, job.rows, 2 * job.rows * job.width))
    Py_RETURN_NONE;
}

KERNEL(rope_and_store) {
    PARSE(Rope, sizeof job);
    REQUIRE(within(job.positions, job.tokens, 0, job.max_positions), "a position is outside cos_sin");
    REQUIRE(within(job.slots, job.tokens, -1, job.cache.pages * PAGE), "a slot is outside the cache");
    WITHOUT_GIL(run(call, call.build->rope, &job, job.tokens, 2 * job.tokens * job.heads * job.cache.dim))
    Py_RETURN_NONE;
}

KERNEL(attention) {
    PARSE(Attention, offsetof(Attention, blocks));
    const int32_t *starts = job.query_starts;
    long group = job.heads / job.cache.kv_heads, blocks = 0, elements = 0;
    REQUIRE(starts[0] == 0 && starts[job.sequences] == job.tokens, "query_starts does not span the tokens");
    for (long s = 0; s < job.sequences; s++) {
        long tokens = (long)starts[s + 1] - starts[s], context = job.context_lens[s];
        long pages = CEIL_DIV(context, PAGE);
        const int32_t *table = job.page_table + s * job.table_stride;
        REQUIRE(tokens >= 0, "query_starts decreases");
        REQUIRE(context == 0 || context >= tokens, "a context is shorter than its new tokens");
        REQUIRE(pages <= job.table_width, "a context is longer than its page table");
        REQUIRE(within(table, pages, 0, job.cache.pages), "a page is outside the cache");
        elements += tokens * context * job.heads * job.cache.dim;
    }
    job.blocks = malloc((job.sequences + job.tokens * group / QUERY_BLOCK + 1) * sizeof(QueryBlock));
    if (!job.blocks) return PyErr_NoMemory();
    for (long s = job.sequences - 1; s >= 0; s--) /* backwards, so that the longest tasks start first */
        for (long b = CEIL_DIV((starts[s + 1] - starts[s]) * group, QUERY_BLOCK) - 1; b >= 0; b--)
            job.blocks[blocks++] = (QueryBlock){s, b * QUERY_BLOCK};
    WITHOUT_GIL(run(call, call.build->attention, &job, blocks * job.cache.kv_heads, elements))
    free(job.blocks);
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

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    METHOD(pack), METHOD(linear), METHOD(add_rms_norm), METHOD(silu_mul), METHOD(rope_and_store),
    METHOD(attention), METHOD(transfer), {"use_openmp", use_openmp, METH_O, NULL}, {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    int has_bfloat16 = 0;
    build_count = 0;
    builds[build_count++] = &portable_build;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    if (HAS("avx2") && HAS("fma")) {
        builds[build_count++] = &avx2_build;
        if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
            builds[build_count++] = &avx512_build;
    }
    has_bfloat16 = HAS("avx512bf16") != 0;
#endif
    PyObject *module = PyModule_Create(&definition), *table = PyList_New(build_count);
    for (long i = 0; table && i < build_count; i++)
        PyList_SetItem(table, i, Py_BuildValue("sl", builds[i]->name, builds[i]->task_columns));
    if (!module || PyErr_Occurred() || PyModule_AddObjectRef(module, "BUILDS", table) < 0 ||
        PyModule_AddIntConstant(module, "HAS_BFLOAT16", has_bfloat16) < 0)
        Py_CLEAR(module);
    Py_XDECREF(table);
    return module;
}
