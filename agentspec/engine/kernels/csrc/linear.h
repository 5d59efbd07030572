/* out = epilogue(normalise(x) * weights + bias), over int4, int8 or float32 weights.
 *
 * For integer weights x is rounded to int8, so that a group's sum is an exact integer.
 * The registers hold a block of up to TILE_ROWS rows by a SLICE of a tile's outputs. */
#include "activations.h"

enum {
    BAND_BYTES = 1 << 18, /* rows taken together, so that they stay in L2 while the weights stream by */
    TASKS_PER_THREAD = 4,
    READ_AHEAD = 8192,
};

typedef struct {
    Linear spec;
    int width; /* inputs, padded with zeros to whole groups */
    int block_rows, blocks, band_blocks, band_tasks;
    /* For each of [blocks][groups][TILE_ROWS], a RoundedGroup or GROUP floats: a block is read in order. */
    char *inputs;
    size_t block_bytes;
    RoundedGroup *refinements; /* [rows][groups], of which a row uses its first `refined` */
    int *refined;
    float *normalised; /* [workers][width] */
} LinearJob;

static void prepare_block(const void *argument, int block, int worker) {
    const LinearJob *job = argument;
    const Linear *spec = &job->spec;
    float *normalised = job->normalised + (size_t)worker * job->width;
    char *inputs = job->inputs + block * job->block_bytes;
    memset(normalised + spec->inputs, 0, (job->width - spec->inputs) * sizeof(float));
    for (int r = 0, row = block * job->block_rows; r < job->block_rows && row < spec->rows; r++, row++) {
        const float *x = spec->x + (size_t)row * spec->inputs;
        if (spec->norm) rms_normalise(x, spec->norm, spec->epsilon, spec->inputs, normalised);
        else memcpy(normalised, x, spec->inputs * sizeof(float));
        if (spec->bits == 32)
            for (int at = 0; at < job->width; at += GROUP)
                memcpy((float *)inputs + r * GROUP + (size_t)at * TILE_ROWS, normalised + at, GROUP * sizeof(float));
        else
            job->refined[row] = round_row(spec, normalised, (RoundedGroup *)inputs + r, job->refinements + (size_t)row * spec->groups);
    }
}

INLINE ints load_quads(const uint8_t *weights, int quad, const int bits) {
    if (bits == 8) {
        words quads = (words)load_ints(weights + quad * QUAD * TILE);
        return (ints)(SIGNED_WEIGHTS ? quads ^ 0x80808080 : quads);
    }
    words both = (words)load_ints(weights + quad / 2 * QUAD * TILE);
    return (ints)((quad % 2 ? both >> 4 : both) & 0x0f0f0f0f);
}

/* Adds one group's products to `result`. `index` counts groups from the first tile's first. */
INLINE void add_group(const Linear *spec, size_t index, const RoundedGroup *x, const int rows, const int bits,
                      Reader *reader, float (*restrict result)[TILE]) {
    const uint8_t *group = (const uint8_t *)spec->weights + index * (GROUP * TILE * bits / 8);
    const uint16_t *scales = spec->scales + index * TILE, *offsets = spec->offsets;
    if (reader) READ_SOON(scales + READ_AHEAD / GROUP);
    _Pragma("GCC unroll 1") for (int at = 0; at < TILE; at += SLICE) {
        ints sums[TILE_ROWS][SLICE_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++)
            sums[r][v] = repeat_word(&x[r].first_sum);
        UNROLLED for (int quad = 0; quad < GROUP / QUAD; quad++) {
            ints column[SLICE_VECTORS];
            if (reader && (bits == 8 || quad % 2 == 0)) read_ahead(reader, (SLICE * QUAD + 63) / 64);
            UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) column[v] = load_quads(group + (at + v * LANES) * QUAD, quad, bits);
            UNROLLED for (int r = 0; r < rows; r++) {
                ints inputs = repeat_word(x[r].inputs + quad * QUAD);
                UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) sums[r][v] = add_quad_products(column[v], inputs, sums[r][v]);
            }
            IN_ORDER();
        }
        UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) {
            floats scale = load_halves(scales + at + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++) {
                float *total = result[r] + at + v * LANES;
                store(total, multiply_add(as_floats(whole_sum(sums[r][v])), scale * x[r].step, load(total)));
            }
        }
    }
    if (bits != 4 || !offsets) return;
    if (reader) READ_SOON(offsets + index * TILE + READ_AHEAD / GROUP);
    for (int at = 0; at < TILE; at += LANES) {
        floats offset = load_halves(offsets + index * TILE + at);
        UNROLLED for (int r = 0; r < rows; r++)
            store(result[r] + at, multiply_add(offset, repeat(x[r].total), load(result[r] + at)));
    }
}

INLINE void integer_tile(const LinearJob *job, int tile, int block, const int rows, const int bits, Reader reader,
                         float (*result)[TILE]) {
    const RoundedGroup *x = (const RoundedGroup *)(job->inputs + block * job->block_bytes);
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int i = 0; i < TILE; i += LANES) store(result[r] + i, repeat(0));
    for (int group = 0; group < job->spec.groups; group++, x += TILE_ROWS)
        add_group(&job->spec, (size_t)tile * job->spec.groups + group, x, rows, bits, &reader, result);
}

static void add_refinements(const LinearJob *job, int tile, int row, float (*result)[TILE]) {
    const Linear *spec = &job->spec;
    const RoundedGroup *x = job->refinements + (size_t)row * spec->groups;
    for (const RoundedGroup *end = x + job->refined[row]; x < end; x++) {
        size_t index = (size_t)tile * spec->groups + x->group;
        if (spec->bits == 8) add_group(spec, index, x, 1, 8, NULL, result);
        else add_group(spec, index, x, 1, 4, NULL, result);
    }
}

INLINE void float_tile(const LinearJob *job, int tile, int block, const int rows, float (*result)[TILE]) {
    for (int at = 0; at < TILE; at += SLICE) {
        const float *weights = (const float *)job->spec.weights + (size_t)tile * job->width * TILE + at;
        const float *x = (const float *)(job->inputs + block * job->block_bytes);
        floats sums[TILE_ROWS][SLICE_VECTORS] = {0};
        for (int group = 0; group < job->spec.groups; group++, x += TILE_ROWS * GROUP) {
            for (int i = 0; i < GROUP; i++, weights += TILE) {
                __builtin_prefetch((const char *)weights + READ_AHEAD);
                __builtin_prefetch((const char *)(weights + SLICE - 1) + READ_AHEAD);
                UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++)
                    sums[r][v] = multiply_add(load(weights + v * LANES), repeat(x[r * GROUP + i]), sums[r][v]);
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++)
            store(result[r] + at + v * LANES, sums[r][v]);
    }
}

static __attribute__((noinline)) void multiply_tile(const LinearJob *job, int tile, int block, int rows, Reader reader,
                                                    float (*result)[TILE]) {
#define INT4_TILE(n) integer_tile(job, tile, block, n, 4, reader, result)
#define INT8_TILE(n) integer_tile(job, tile, block, n, 8, reader, result)
#define FLOAT_TILE(n) float_tile(job, tile, block, n, result)
    if (job->spec.bits == 4) WITH_CONSTANT(rows, TILE_ROWS, INT4_TILE)
    else if (job->spec.bits == 8) WITH_CONSTANT(rows, TILE_ROWS, INT8_TILE)
    else WITH_CONSTANT(rows, TILE_ROWS, FLOAT_TILE)
}

/* x times the sigmoid of z. */
INLINE floats times_sigmoid(floats x, floats z) {
    floats small = decay(-larger(z, -z));
    return x * choose(z < 0, small, repeat(1)) / (1 + small);
}

INLINE floats activate(floats x, Epilogue epilogue) {
    if (epilogue == SWIGLU) return times_sigmoid(x, x);
    /* (1 + tanh(y)) / 2 is the sigmoid of 2y. */
    return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x));
}

INLINE void finish_row(const Linear *spec, int tile, int row, float *restrict result) {
    if (spec->bias)
        for (int i = 0; i < TILE; i++) result[i] += spec->bias[tile * TILE + i];
    int produced = TILE;
    if (spec->epilogue == SWIGLU || spec->epilogue == GEGLU) {
        produced = TILE / 2;
        for (int i = 0; i < produced; i += LANES)
            store(result + i, activate(load(result + i), spec->epilogue) * load(result + produced + i));
    }
    float *out = spec->out + (size_t)row * spec->outputs + tile * produced;
    int count = least(produced, spec->outputs - tile * produced);
    bool adding = spec->epilogue == ADD;
    UNROLLED for (int i = 0; i < TILE; i += LANES)
        if (i + LANES <= count) store(out + i, adding ? load(out + i) + load(result + i) : load(result + i));
    for (int i = count - count % LANES; i < count; i++) out[i] = adding ? out[i] + result[i] : result[i];
}

/* Tasks shrink toward the end: the first read long runs of memory, and the last even out the threads. */
INLINE int first_tile(const LinearJob *job, int task) {
    int64_t all = job->band_tasks, left = all - task;
    return job->spec.tiles - (int)(job->spec.tiles * left * left / (all * all));
}

/* One block alone reads just ahead of itself. Several each read their share of the next tile. */
INLINE Reader reader_of(const Linear *spec, int tile, int block, int blocks) {
    size_t tile_bytes = (size_t)spec->groups * GROUP * TILE * spec->bits / 8;
    size_t ahead = blocks == 1 ? READ_AHEAD : tile_bytes + tile_bytes * block / blocks;
    return (Reader){(const char *)spec->weights + tile * tile_bytes + ahead, ceil_div(SLICE * QUAD, blocks)};
}

static void multiply_tiles(const void *argument, int index, int worker) {
    const LinearJob *job = argument;
    const Linear *spec = &job->spec;
    int task = index % job->band_tasks, first_block = index / job->band_tasks * job->band_blocks;
    int blocks = least(job->band_blocks, job->blocks - first_block);
    float result[TILE_ROWS][TILE] __attribute__((aligned(64)));
    for (int tile = first_tile(job, task), end = first_tile(job, task + 1); tile < end; tile++) {
        for (int block = first_block; block < first_block + blocks; block++) {
            int row = block * job->block_rows, rows = least(job->block_rows, spec->rows - row);
            multiply_tile(job, tile, block, rows, reader_of(spec, tile, block - first_block, blocks), result);
            for (int r = 0; r < rows; r++) {
                if (spec->bits != 32) add_refinements(job, tile, row + r, result + r);
                finish_row(spec, tile, row + r, result[r]);
            }
        }
    }
}

static bool linear(Pool *pool, const Linear *spec) {
    LinearJob job = {.spec = *spec, .width = spec->groups * GROUP, .block_rows = even_part(spec->rows, TILE_ROWS)};
    job.blocks = ceil_div(spec->rows, job.block_rows);
    size_t groups = spec->groups, rows = spec->rows;
    size_t group_bytes = spec->bits == 32 ? GROUP * sizeof(float) : sizeof(RoundedGroup);
    job.block_bytes = groups * TILE_ROWS * group_bytes;
    job.band_blocks = even_part(job.blocks, most(32 / TILE_ROWS + 1, BAND_BYTES / job.block_bytes));
    job.band_tasks = pool_size(pool) * TASKS_PER_THREAD;
    job.inputs = allocate_lines(job.blocks * job.block_bytes);
    job.normalised = allocate_lines((size_t)pool_size(pool) * job.width * sizeof(float));
    job.refinements = allocate_lines(rows * groups * sizeof(RoundedGroup));
    job.refined = allocate_lines(rows * sizeof(int));

    bool allocated = job.inputs && job.normalised && job.refinements && job.refined;
    if (allocated) {
        pool_run(pool, prepare_block, &job, job.blocks);
        pool_run(pool, multiply_tiles, &job, ceil_div(job.blocks, job.band_blocks) * job.band_tasks);
    }
    free(job.refined);
    free(job.refinements);
    free(job.normalised);
    free(job.inputs);
    return allocated;
}
