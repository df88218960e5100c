/* Runs a list of phases on torch's threads. A phase's tasks are independent, and start once those of the
 * phase before have ended.
 *
 * Threads wait for tasks, never for each other, so one that has lost its core to another program holds up
 * nobody unless it is inside a task. The compiler's OpenMP is not used: linking one could start a second pool
 * beside torch's, so Python passes in the entry point of the runtime that torch has loaded.
 */
#pragma once
#include <pthread.h>
#include <time.h>

#include "jobs.h"

#ifdef __x86_64__
#define PAUSE() __builtin_ia32_pause()
#else
#define PAUSE()
#endif
#define RELAXED __ATOMIC_RELAXED
#define LOAD(counter) __atomic_load_n(&(counter), __ATOMIC_SEQ_CST)

enum {
    MAX_SHARES = 16,
    SPIN_NANOSECONDS = 200000, /* longer than most tasks, so a thread that takes it has lost its core */
};

static void (*start_team)(void (*)(void *), void *, unsigned threads, unsigned flags); /* GOMP_parallel */

/* See workers/runner/idle_cores.py. `busy` is null unless workers lend each other their cores. */
static struct {
    const unsigned char *busy;
    long workers, cores, share, ranks;
} lending;

static long lent_threads(void) {
    long busy = 0;
    for (long i = 0; i < lending.workers; i++) busy += __atomic_load_n(lending.busy + i, RELAXED);
    return MAX(lending.share, lending.cores / MAX(lending.ranks, busy));
}

typedef struct {
    Task *task;
    const void *job;
    long count;
} Phase;

typedef struct {
    long value __attribute__((aligned(128)));
} Counter;

/* Each phase is cut into equal shares of consecutive tasks. Counters run on from one phase to the next. */
typedef struct {
    const Phase *phases;
    long phase_count, shares;
    long lent; /* if not 0, the team stops after a phase in which `lent_threads` was another number */
    pthread_mutex_t lock;
    pthread_cond_t phase_ended;
    Counter joined, done, has_sleepers, taken[MAX_SHARES];
} Team;

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Sleeping frees this core for whichever thread is being waited for. */
static void await_tasks(Team *team, long goal) {
    if (LOAD(team->done.value) >= goal) return;
    for (long deadline = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < deadline;) {
        if (LOAD(team->done.value) >= goal) return;
        PAUSE();
    }
    pthread_mutex_lock(&team->lock);
    for (;;) {
        __atomic_store_n(&team->has_sleepers.value, 1, __ATOMIC_SEQ_CST);
        if (LOAD(team->done.value) >= goal) break;
        pthread_cond_wait(&team->phase_ended, &team->lock);
    }
    pthread_mutex_unlock(&team->lock);
}

static void report_tasks(Team *team, long count, long goal) {
    if (__atomic_add_fetch(&team->done.value, count, __ATOMIC_SEQ_CST) < goal) return;
    if (!LOAD(team->has_sleepers.value)) return;
    pthread_mutex_lock(&team->lock);
    __atomic_store_n(&team->has_sleepers.value, 0, __ATOMIC_SEQ_CST);
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->phase_ended);
}

/* A thread starts on its own share, in order, which keeps prefetching useful. Then it helps the others. */
static void take_part(void *arg) {
    Team *team = arg;
    const long own = __atomic_fetch_add(&team->joined.value, 1, RELAXED), shares = team->shares;
    long goal = 0, ends[MAX_SHARES] = {0};
    for (long index = 0; index < LOAD(team->phase_count); index++) {
        const Phase *phase = team->phases + index;
        await_tasks(team, goal);
        if (index == LOAD(team->phase_count)) break;
        goal += phase->count;
        for (long i = 0; i < shares; i++) {
            const long share = (own + i) % shares, stop = CEIL_DIV(phase->count * (share + 1), shares);
            const long end = ends[share] += stop - CEIL_DIV(phase->count * share, shares);
            long *taken = &team->taken[share].value, ran = 0;
            for (long next = LOAD(*taken); next < end;)
                if (__atomic_compare_exchange_n(taken, &next, next + 1, 0, RELAXED, RELAXED))
                    phase->task(phase->job, stop - (end - next++)), ran++;
            if (!ran) continue;
            /* The phase cannot end before this report, so every thread sees the new count in time. */
            if (team->lent && team->lent != lent_threads())
                __atomic_store_n(&team->phase_count, index + 1, __ATOMIC_SEQ_CST);
            report_tasks(team, ran, goal);
        }
    }
}

/* Returns how many phases it ran. With `lent`, that may be fewer than all, but is at least one. */
static long run_team(const Phase *phases, long count, long threads, int lent) {
    if (!start_team || threads < 2) {
        for (long index = 0; index < count; index++) {
            for (long i = 0; i < phases[index].count; i++) phases[index].task(phases[index].job, i);
            if (lent && threads != lent_threads()) return index + 1;
        }
        return count;
    }
    long shares = MIN(threads, MAX_SHARES);
    Team team = {phases, count, shares, lent ? threads : 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    start_team(take_part, &team, threads, 0);
    pthread_cond_destroy(&team.phase_ended);
    pthread_mutex_destroy(&team.lock);
    return team.phase_count;
}

static void run_phases(const Phase *phases, long count, long threads) { run_team(phases, count, threads, 0); }

/* A prompt's step is long, so it takes cores and gives them back as its neighbours stop and start. */
static void run_on_lent_cores(const Phase *phases, long count) {
    for (long ran = 0; ran < count;) ran += run_team(phases + ran, count - ran, lent_threads(), 1);
}
