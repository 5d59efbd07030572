/* Attention over a cache in float32. */

enum { LINES_AHEAD = 128 };

static void put_floats(const AttentionJob *job, int kv_head, int slot, const float *key, const float *value) {
    const Attention *spec = &job->spec;
    float *keys = (float *)spec->keys + key_page(spec, kv_head, slot) + slot % PAGE;
    for (int d = 0; d < spec->head_dim; d++) keys[d * PAGE] = key[d];
    for (int strip = 0; strip < job->strips; strip++)
        memcpy((float *)spec->values + value_strip(job, kv_head, strip) + (size_t)slot * PAGE, value + strip * PAGE,
               least(PAGE, spec->head_dim - strip * PAGE) * sizeof(float));
}

/* For each of `count` queries: out[0..PAGE) (+)= the sum over steps of factor[step] * line[step].
 * Lines are PAGE numbers of the cache: a page's dimensions in order, or the given slots of a strip.
 * With `more_lines`, a second page or strip fills out[PAGE..2 * PAGE). */
typedef struct {
    const float *factors, *lines, *more_lines;
    const int32_t *slots;
    int steps;
    float *out;
    int out_stride;
} Product;

INLINE floats line_part(const float *const *lines, int vector) {
    return load(lines[vector / PAGE_VECTORS] + vector % PAGE_VECTORS * LANES);
}

INLINE void product_tile(Product p, const int count, const int pages, const bool by_slot) {
    const int vectors = pages * PAGE_VECTORS;
    floats sums[TILE_QUERIES][2 * PAGE_VECTORS];
    UNROLLED for (int q = 0; q < count; q++) UNROLLED for (int v = 0; v < vectors; v++)
        sums[q][v] = by_slot ? load(p.out + q * p.out_stride + v * LANES) : repeat(0);
    /* A page of keys is followed in memory by the next, and a line of values by the next slot's. */
    size_t ahead = (by_slot ? LINES_AHEAD / pages : pages * p.steps) * PAGE;
    for (size_t step = 0; step < (size_t)p.steps; step++) {
        size_t at = (by_slot ? (size_t)p.slots[step] : step) * PAGE;
        const float *lines[2] = {p.lines + at, pages == 2 ? p.more_lines + at : NULL};
        UNROLLED for (int page = 0; page < pages; page++) READ_SOON(lines[page] + ahead);
        /* Whichever are fewer stay in registers beside the sums: the line's vectors, or the factors. */
        if (vectors < count) {
            floats parts[2 * PAGE_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) parts[v] = line_part(lines, v);
            UNROLLED for (int q = 0; q < count; q++) UNROLLED for (int v = 0; v < vectors; v++)
                sums[q][v] = multiply_add(repeat(p.factors[q * STRIDE + step]), parts[v], sums[q][v]);
        } else {
            UNROLLED for (int v = 0; v < vectors; v++) UNROLLED for (int q = 0; q < count; q++)
                sums[q][v] = multiply_add(repeat(p.factors[q * STRIDE + step]), line_part(lines, v), sums[q][v]);
        }
    }
    UNROLLED for (int q = 0; q < count; q++) UNROLLED for (int v = 0; v < vectors; v++)
        store(p.out + q * p.out_stride + v * LANES, sums[q][v]);
}

/* A few queries alone would leave each sum waiting on itself, so they take two pages at once. */
INLINE void product(Product p, int count, const bool by_slot) {
#define TWO_PAGES(n) product_tile(p, n, 2, by_slot)
#define ONE_PAGE(n) product_tile(part, n, 1, by_slot)
    if (p.more_lines && count <= TILE_QUERIES / 2) {
        WITH_CONSTANT(count, TILE_QUERIES / 2, TWO_PAGES)
        return;
    }
    int size = even_part(count, TILE_QUERIES);
    for (int page = 0; page < (p.more_lines ? 2 : 1); page++) {
        for (int first = 0; first < count; first += size) {
            Product part = p;
            part.factors += first * STRIDE;
            part.lines = page ? p.more_lines : p.lines;
            part.out += first * p.out_stride + page * PAGE;
            WITH_CONSTANT(least(size, count - first), TILE_QUERIES, ONE_PAGE)
        }
    }
}

static void multiply_keys(const Product *p, int count) { product(*p, count, false); }
static void multiply_values(const Product *p, int count) { product(*p, count, true); }

/* Scores every query against slots[from..to), by pages of keys. */
static void score(const Attention *spec, const Softmax *state, int kv_head, const int32_t *slots, int from, int to) {
    const float *keys = spec->keys;
    while (from < to) {
        int taken = neighbours(slots + from, to - from);
        Product p = {state->queries, keys + key_page(spec, kv_head, slots[from]), NULL, NULL,
                     spec->head_dim, state->scores + from, STRIDE};
        if (taken == PAGE) {
            if (to - from >= 2 * PAGE && neighbours(slots + from + PAGE, PAGE) == PAGE) {
                p.more_lines = keys + key_page(spec, kv_head, slots[from + PAGE]);
                taken += PAGE;
            }
            multiply_keys(&p, state->count);
        } else {
            float page[TILE_QUERIES][PAGE];
            p.out = page[0];
            p.out_stride = PAGE;
            for (int first = 0; first < state->count; first += TILE_QUERIES) {
                int count = least(TILE_QUERIES, state->count - first);
                p.factors = state->queries + first * STRIDE;
                multiply_keys(&p, count);
                for (int q = 0; q < count; q++)
                    memcpy(state->scores + (first + q) * STRIDE + from, page[q] + slots[from] % PAGE, taken * sizeof(float));
            }
        }
        from += taken;
    }
}

/* Turns one query's scores[0..end) into weights, of which only the visible may be above 0. */
static void weigh(const Softmax *state, int query, Range visible, int end, int width) {
    float *scores = state->scores + query * STRIDE;
    if (visible.from >= visible.to) {
        memset(scores, 0, end * sizeof(float));
        return;
    }
    float peak = masked_peak(state, query, visible, end);
    strands total = {0};
    for (int page = 0; page < end; page += PAGE) {
        UNROLLED for (int i = 0; i < PAGE; i += LANES) store(scores + page + i, decay(load(scores + page + i) - peak));
        add_page(scores + page, &total);
    }
    add_total(state, query, peak, sum_of_strands(&total), width);
}

static void attend_floats(const AttentionJob *job, const Run *run, int kv_head, const Softmax *state, int block) {
    const Attention *spec = &job->spec;
    const float *values = spec->values;
    Range seen = visible_in(spec, block, run->position, run->rows);
    int width = job->strips * PAGE, end = ceil_div(seen.to, PAGE) * PAGE;
    score(spec, state, kv_head, run->slots + block, seen.from, seen.to);
    for (int query = 0; query < state->count; query++) {
        if (spec->soft_cap) cap_scores(state->scores + query * STRIDE, end, spec->soft_cap);
        weigh(state, query, visible_in(spec, block, run->position + query / job->group, 1), end, width);
    }
    for (int strip = 0; strip < job->strips; strip += 2) {
        Product p = {state->scores + seen.from, values + value_strip(job, kv_head, strip), NULL,
                     run->slots + block + seen.from, seen.to - seen.from, state->mixed + strip * PAGE, width};
        if (strip + 1 < job->strips) p.more_lines = values + value_strip(job, kv_head, strip + 1);
        multiply_values(&p, state->count);
    }
}
