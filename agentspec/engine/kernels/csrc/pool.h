/* A thread pool for short bursts of equal tasks. */
#ifndef AGENTSPEC_POOL_H
#define AGENTSPEC_POOL_H

#include <stdatomic.h>

typedef struct Pool Pool;

/* `worker` is below the pool's size, and is not shared by two tasks running at once. */
typedef void (*Task)(const void *job, int index, int worker);

/* `size` counts the calling thread. Returns NULL when out of memory or threads. */
Pool *pool_create(int size);
void pool_destroy(Pool *pool);
int pool_size(const Pool *pool);

/* Runs task(job, 0) ... task(job, count - 1) and returns when all have ended. */
void pool_run(Pool *pool, Task task, const void *job, int count);

/* For a task that waits on one of a lower index, which is always running or done. */
void pool_wait_for(const atomic_int *counter, int value);

#endif
