/* A pass through every layer of a model, as five fused operations for a plain layer. */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

/* Adds the projection of x to `hidden`, after `norm` if there is one. */
static bool project_onto(const KernelSet *kernels, Pool *pool, Linear spec, const float *norm, int rows, const float *x,
                         float *hidden) {
    if (!norm || rows == 0) return project(kernels, pool, spec, rows, x, hidden);
    size_t width = spec.outputs;
    float *change = malloc(rows * width * sizeof(float));
    spec.epilogue = STORE;
    bool had_memory = change && project(kernels, pool, spec, rows, x, change);
    for (size_t at = 0; had_memory && at < rows * width; at += width) {
        kernels->normalise(change + at, norm, spec.epsilon, width, change + at);
        for (size_t i = at; i < at + width; i++) hidden[i] += change[i];
    }
    free(change);
    return had_memory;
}

static bool add_mlp(const KernelSet *kernels, Pool *pool, const Layer *layer, int rows, float *scratch, float *hidden) {
    if (layer->router.used) return add_experts(kernels, pool, layer, rows, hidden);
    return project(kernels, pool, layer->gated, rows, hidden, scratch) &&
           project_onto(kernels, pool, layer->mlp_out, layer->mlp_out_norm, rows, scratch, hidden);
}

/* Moves the rows that need logits to the front, and counts them. */
static int keep_outputs(const Pass *pass, size_t width) {
    int end = 0, kept = 0;
    for (const Span *span = pass->spans; span < pass->spans + pass->span_count; span++) {
        end += span->rows;
        memmove(pass->hidden + kept * width, pass->hidden + (end - span->outputs) * width,
                span->outputs * width * sizeof(float));
        kept += span->outputs;
    }
    return kept;
}

bool run_layers(const KernelSet *kernels, Pool *pool, const Layer *layers, int count, const Pass *pass) {
    size_t widest = 0;
    for (const Layer *layer = layers; layer < layers + count; layer++) {
        size_t attending = (size_t)layer->qkv.outputs + layer->attention_out.inputs, gating = layer->gated.outputs;
        widest = attending > widest ? attending : widest;
        widest = gating > widest ? gating : widest;
    }
    float *scratch = allocate_lines(pass->rows * widest * sizeof(float));
    bool had_memory = scratch != NULL;
    for (const Layer *layer = layers; had_memory && layer < layers + count; layer++) {
        Attention attention = layer->attention;
        attention.rows = pass->rows, attention.span_count = pass->span_count;
        attention.spans = pass->spans, attention.slots = pass->slots;
        attention.qkv = scratch, attention.out = scratch + (size_t)pass->rows * layer->qkv.outputs;
        /* Later tokens need only the last layer's keys and values, so most of a prompt stops there. */
        attention.outputs_only = layer == layers + count - 1;
        had_memory = project(kernels, pool, layer->qkv, pass->rows, pass->hidden, attention.qkv) &&
                     kernels->attention(pool, &attention);
        int rows = attention.outputs_only ? keep_outputs(pass, layer->qkv.inputs) : pass->rows;
        had_memory = had_memory &&
                     project_onto(kernels, pool, layer->attention_out, layer->attention_out_norm, rows, attention.out, pass->hidden) &&
                     add_mlp(kernels, pool, layer, rows, scratch, pass->hidden);
    }
    free(scratch);
    return had_memory;
}
