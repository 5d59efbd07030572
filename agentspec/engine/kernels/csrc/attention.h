/* Rotates a pass's queries and keys, writes its keys and values to their slots, and attends.
 *
 * The softmax runs over blocks fixed by position, not by slot or by pass. A position that a query may
 * not see gets a weight of exactly 0, so sharing a task with later rows changes nothing. */
#include "softmax.h"

#include "float_attention.h"
#include "integer_attention.h"

INLINE float *head_of(const Attention *spec, int row, int head) {
    return spec->qkv + ((size_t)row * (spec->heads + 2 * spec->kv_heads) + head) * spec->head_dim;
}

static void rotate(const Attention *spec, float *head, const float *norm, int position) {
    if (norm) rms_normalise(head, norm, spec->epsilon, spec->head_dim, head);
    if (!spec->rotation) return;
    int half = spec->rotated / 2;
    const float *cosines = spec->rotation + (size_t)position * spec->rotated, *sines = cosines + half;
    for (int i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        head[i] = low * cosines[i] - high * sines[i];
        head[half + i] = high * cosines[i] + low * sines[i];
    }
}

static void write_cache(const void *argument, int index, int worker) {
    const AttentionJob *job = argument;
    const Attention *spec = &job->spec;
    const Run *run = &job->runs[index % job->run_count];
    int kv_head = index / job->run_count;
    for (int r = 0; r < run->rows; r++) {
        int slot = run->slots[run->position + r];
        float *key = head_of(spec, run->first_row + r, spec->heads + kv_head);
        const float *value = key + spec->kv_heads * spec->head_dim;
        rotate(spec, key, spec->key_norm, run->position + r);
        if (spec->steps) put_integers(job, kv_head, slot, key, value);
        else put_floats(job, kv_head, slot, key, value);
    }
}

static void begin_unit(const AttentionJob *job, const Run *run, int kv_head, const Softmax *state) {
    const Attention *spec = &job->spec;
    memset(state->mixed, 0, state->count * job->strips * PAGE * sizeof(float));
    float scale = spec->scale ? spec->scale : 1 / sqrtf(spec->head_dim);
    for (int query = 0; query < state->count; query++) {
        int r = query / job->group;
        float *head = head_of(spec, run->first_row + r, kv_head * job->group + query % job->group);
        rotate(spec, head, spec->query_norm, run->position + r);
        float *prepared = state->queries + query * STRIDE;
        if (spec->steps) state->query_steps[query] = scale * round_head(head, spec->head_dim, (aliasing_short *)prepared);
        else
            for (int d = 0; d < spec->head_dim; d++) prepared[d] = head[d] * scale;
        state->peaks[query] = -INFINITY;
        state->totals[query] = 0;
    }
}

static void end_unit(const AttentionJob *job, const Run *run, int kv_head, const Softmax *state) {
    const Attention *spec = &job->spec;
    int dim = spec->head_dim;
    for (int query = 0; query < state->count; query++) {
        size_t head = (size_t)(run->first_out + query / job->group) * spec->heads + kv_head * job->group + query % job->group;
        float total = state->totals[query];
        for (int d = 0; d < dim; d++) spec->out[head * dim + d] = state->mixed[query * job->strips * PAGE + d] / total;
    }
}

static void attend(const void *argument, int index, int worker) {
    const AttentionJob *job = argument;
    int unit = index % job->units, leg = index / job->units, kv_head = unit / job->run_count;
    const Run *run = &job->runs[unit % job->run_count];

    Softmax state = {.count = run->rows * job->group};
    state.scores = job->scratch + (job->legs > 1 ? unit : worker) * job->scratch_floats;
    state.queries = state.scores + state.count * STRIDE;
    state.mixed = state.queries + state.count * STRIDE;
    state.peaks = state.mixed + state.count * job->strips * PAGE;
    state.totals = state.peaks + state.count;
    state.query_steps = state.totals + state.count;
    state.weight_steps = state.query_steps + state.count;

    if (leg == 0) begin_unit(job, run, kv_head, &state);
    else pool_wait_for(&job->legs_done[unit], leg);
    int first = first_visible(&job->spec, run->position) / BLOCK, blocks = ceil_div(run->position + run->rows, BLOCK) - first;
    for (int block = blocks * leg / job->legs; block < blocks * (leg + 1) / job->legs; block++)
        (job->spec.steps ? attend_integers : attend_floats)(job, run, kv_head, &state, (first + block) * BLOCK);
    if (leg == job->legs - 1) end_unit(job, run, kv_head, &state);
    else atomic_store(&job->legs_done[unit], leg + 1);
}

/* Returns the rows in the longest run. */
static int cut_into_runs(AttentionJob *job, bool outputs_only) {
    const Attention *spec = &job->spec;
    const int32_t *slots = spec->slots;
    int end_row = 0, out = 0, longest = 0;
    job->run_count = 0;
    for (const Span *span = spec->spans; span < spec->spans + spec->span_count; span++) {
        end_row += span->rows;
        for (int left = outputs_only ? span->outputs : span->rows, rows; left; left -= rows, out += rows) {
            rows = even_part(left, most(1, TASK_QUERIES / job->group));
            job->runs[job->run_count++] = (Run){end_row - left, out, rows, span->length - left, slots};
            longest = most(longest, rows);
        }
        slots += span->length;
    }
    job->units = job->run_count * spec->kv_heads;
    return longest;
}

static bool attention(Pool *pool, const Attention *spec) {
    AttentionJob job = {.spec = *spec, .group = spec->heads / spec->kv_heads, .strips = ceil_div(spec->head_dim, PAGE)};
    if (!(job.runs = malloc(spec->rows * sizeof(Run)))) return false;
    cut_into_runs(&job, false);
    pool_run(pool, write_cache, &job, job.units);

    int queries = most(1, cut_into_runs(&job, spec->outputs_only)) * job.group, threads = pool_size(pool);
    bool uneven = job.units > threads && job.units < FEW_UNITS_PER_THREAD * threads && job.units % threads;
    job.legs = uneven ? least(threads, 4) : 1;
    job.scratch_floats = (size_t)queries * (2 * STRIDE + job.strips * PAGE + 16);
    job.scratch = allocate_lines((uneven ? job.units : threads) * job.scratch_floats * sizeof(float));
    job.legs_done = calloc(job.units + 1, sizeof(atomic_int));
    bool allocated = job.scratch && job.legs_done;
    if (allocated) pool_run(pool, attend, &job, job.units * job.legs);
    free(job.legs_done);
    free(job.scratch);
    free(job.runs);
    return allocated;
}
