/* Tasks are claimed from one counter, and the caller claims too. So a run never waits for a worker
 * that the system has not scheduled, which matters when the server and its clients share the cores. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

/* Waking a thread takes longer than a small kernel, so workers spin across the gaps in a pass. */
enum { SPINS_BEFORE_SLEEP = 8000, SPINS_BEFORE_YIELD = 2000 };

typedef struct {
    Pool *pool;
    int number;
    pthread_t thread;
} Worker;

struct Pool {
    atomic_int unclaimed, unfinished, sleepers, stopping;
    Task task;
    const void *job;
    int count, size;
    pthread_mutex_t running, sleeping;
    pthread_cond_t wake;
    Worker workers[];
};

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void drain(Pool *pool, int worker) {
    int left = atomic_load(&pool->unclaimed);
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
        /* A claimed task keeps its run open, so these fields are stable here. */
        pool->task(pool->job, pool->count - left, worker);
        atomic_fetch_sub(&pool->unfinished, 1);
        left = atomic_load(&pool->unclaimed);
    }
}

static void await_work(Pool *pool) {
    for (int spin = 0; spin < SPINS_BEFORE_SLEEP; spin++) {
        if (atomic_load(&pool->unclaimed) > 0) return;
        relax();
    }
    pthread_mutex_lock(&pool->sleeping);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->unclaimed) <= 0 && !atomic_load(&pool->stopping))
        pthread_cond_wait(&pool->wake, &pool->sleeping);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->sleeping);
}

static void *work(void *argument) {
    Worker *self = argument;
    while (!atomic_load(&self->pool->stopping)) {
        await_work(self->pool);
        drain(self->pool, self->number);
    }
    return NULL;
}

static void wake_all(Pool *pool) {
    pthread_mutex_lock(&pool->sleeping);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->sleeping);
}

Pool *pool_create(int size) {
    Pool *pool = calloc(1, sizeof(Pool) + (size_t)size * sizeof(Worker));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->running, NULL);
    pthread_mutex_init(&pool->sleeping, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (pool->size = 1; pool->size < size; pool->size++) {
        Worker *worker = &pool->workers[pool->size];
        worker->pool = pool;
        worker->number = pool->size;
        if (pthread_create(&worker->thread, NULL, work, worker) != 0) {
            pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(Pool *pool) {
    atomic_store(&pool->stopping, 1);
    wake_all(pool);
    for (int number = 1; number < pool->size; number++) pthread_join(pool->workers[number].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->sleeping);
    pthread_mutex_destroy(&pool->running);
    free(pool);
}

int pool_size(const Pool *pool) { return pool->size; }

void pool_wait_for(const atomic_int *counter, int value) {
    for (long spin = 0; atomic_load(counter) != value; spin++) {
        if (spin < SPINS_BEFORE_YIELD) relax();
        else sched_yield();
    }
}

void pool_run(Pool *pool, Task task, const void *job, int count) {
    if (count <= 1) {
        if (count) task(job, 0, 0);
        return;
    }
    pthread_mutex_lock(&pool->running);
    pool->task = task;
    pool->job = job;
    pool->count = count;
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    if (atomic_load(&pool->sleepers) > 0) wake_all(pool);
    drain(pool, 0);
    pool_wait_for(&pool->unfinished, 0);
    pthread_mutex_unlock(&pool->running);
}
