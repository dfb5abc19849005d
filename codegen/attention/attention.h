/* The attend ops as the kernels of tcc_attention.cuh. */
#ifndef TCC_CODEGEN_ATTENTION_H
#define TCC_CODEGEN_ATTENTION_H

#include "codegen/kinds.h"

typedef struct {
    int warps, tile_rows, stages, parts;
    int shared_bytes;
    int64_t blocks;
} AttentionTiling;

/* The operands that lie in memory come first; the kernel works out positions and masks itself. */
static inline int attention_tensors(const Node *node) { return node->op == OP_ATTEND ? 3 : 6; }

/* False if no kernel fits the target. A forward op whose keys are split among blocks has their number in `index`, and
 * a result for each, one after another along the batch. */
bool tile_attention(const Target *target, const Graph *graph, const Node *node, AttentionTiling *tiling);
bool attention_fits(const Target *target, const Graph *graph); /* every attend op of the graph */
/* Among how many blocks to split the keys, so that a few queries against a long cache fill the GPU. */
int key_splits(const Target *target, const Graph *graph, const Node *node);

bool place_attention(Plan *plan, int node);
/* Adds what the positions and the mask load to the step's reads. */
void read_mask_sources(Plan *plan, Step *step);
void emit_attention(struct Emitter *emitter, Step *step);

#endif
