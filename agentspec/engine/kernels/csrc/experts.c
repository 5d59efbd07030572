/* A mixture of experts. Each expert's weights are read once, for all the rows that chose it.
 * A row adds up its experts in the order of their numbers, so the other rows cannot change its result. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

/* Sets shares[expert] to the softmax of its score, or to 0 for one that is not among the best. Spoils `scores`. */
static void route(const Router *router, float *scores, float *shares) {
    int experts = router->scores.outputs;
    float peak = scores[0];
    for (int expert = 1; expert < experts; expert++) peak = fmaxf(peak, scores[expert]);
    /* In double, so that the last digit of one libm or another is lost in the rounding to float. */
    double all = 0, chosen = 0;
    for (int expert = 0; expert < experts; expert++) {
        all += scores[expert] = exp(scores[expert] - peak);
        shares[expert] = 0;
    }
    for (int rank = 0; rank < router->used; rank++) {
        int best = 0;
        for (int expert = 1; expert < experts; expert++)
            if (scores[expert] > scores[best]) best = expert;
        chosen += shares[best] = scores[best];
        scores[best] = -1;
    }
    for (int expert = 0; expert < experts; expert++) shares[expert] /= router->renormalise ? chosen : all;
}

static Linear of_expert(Linear first, int expert) {
    size_t scales = (size_t)expert * first.tiles * first.groups * TILE;
    first.weights = (const char *)first.weights + scales * GROUP * first.bits / 8;
    if (first.scales) first.scales += scales;
    if (first.offsets) first.offsets += scales;
    return first;
}

bool add_experts(const KernelSet *kernels, Pool *pool, const Layer *layer, int rows, float *hidden) {
    if (rows == 0) return true;
    size_t experts = layer->router.scores.outputs, width = layer->gated.inputs, row_bytes = width * sizeof(float);
    float *scores = malloc(rows * (2 * experts + 2 * width + layer->gated.outputs) * sizeof(float));
    if (!scores) return false;
    float *shares = scores + rows * experts, *inputs = shares + rows * experts;
    float *gathered = inputs + rows * width, *inner = gathered + rows * width;
    memcpy(inputs, hidden, rows * row_bytes);

    bool had_memory = project(kernels, pool, layer->router.scores, rows, inputs, scores);
    for (int row = 0; had_memory && row < rows; row++) route(&layer->router, scores + row * experts, shares + row * experts);

    for (size_t expert = 0; had_memory && expert < experts; expert++) {
        int count = 0;
        for (int row = 0; row < rows; row++)
            if (shares[row * experts + expert] != 0) memcpy(gathered + count++ * width, inputs + row * width, row_bytes);
        Linear out = of_expert(layer->mlp_out, expert);
        out.epilogue = STORE;
        had_memory = project(kernels, pool, of_expert(layer->gated, expert), count, gathered, inner) &&
                     project(kernels, pool, out, count, inner, gathered);
        const float *change = gathered;
        for (int row = 0; had_memory && row < rows; row++) {
            float share = shares[row * experts + expert];
            if (share == 0) continue;
            for (size_t i = 0; i < width; i++) hidden[row * width + i] += share * change[i];
            change += width;
        }
    }
    free(scores);
    return had_memory;
}
