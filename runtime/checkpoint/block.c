/* Where a rank's block lies in a whole tensor. */
#include "runtime/checkpoint/checkpoint.h"

static int coordinate(const tcc_signature *signature, int axis, int rank) {
    for (int a = signature->axis_count - 1; a > axis; a--) rank /= signature->axes[a].size;
    return rank % signature->axes[axis].size;
}

int tcc_axes_position(const tcc_signature *signature, const tcc_axes *axes, int rank) {
    int position = 0;
    for (int i = 0; i < axes->count; i++)
        position = position * signature->axes[axes->axes[i]].size + coordinate(signature, axes->axes[i], rank);
    return position;
}

bool tcc_rank_uses(const tcc_signature *signature, int tensor, int rank) {
    const char *stages = signature->tensors[tensor].stages;
    return !stages || stages[coordinate(signature, signature->pipeline_axis, rank)] == '1';
}

int64_t tcc_whole_index(const tcc_signature *signature, int tensor, int dim, int rank, int64_t position,
                        const int32_t *const *orders) {
    const tcc_tensor *t = &signature->tensors[tensor];
    const tcc_axes *axes = &t->sharding[dim];
    int64_t block = t->local_shape[dim], owner = tcc_axes_position(signature, axes, rank),
            index = owner * block + position;
    if (index >= t->shape[dim]) return -1;
    tcc_balance balance = axes->count == 1 ? signature->axes[axes->axes[0]].balance : TCC_BALANCE_NONE;
    if (balance == TCC_BALANCE_INPUT) return orders[axes->axes[0]][index];
    if (balance == TCC_BALANCE_NONE) return index;
    int64_t chunk = block / 2, chunks = t->shape[dim] / chunk;
    return (position < chunk ? owner : chunks - 1 - owner) * chunk + position % chunk;
}

typedef struct {
    const tcc_signature *signature;
    int tensor, rank;
    const int32_t *const *orders;
    tcc_run_visitor *visit;
    void *context;
} Walk;

static bool walk(const Walk *w, int dim, int64_t whole, int64_t block) {
    const tcc_tensor *t = &w->signature->tensors[w->tensor];
    if (dim == t->dims) return w->visit(w->context, whole, block, 1, 1);
    const tcc_axes *axes = &t->sharding[dim];
    bool in_order = axes->count != 1 || w->signature->axes[axes->axes[0]].balance == TCC_BALANCE_NONE;
    for (int64_t i = 0, index;
         i < t->local_shape[dim] && (index = tcc_whole_index(w->signature, w->tensor, dim, w->rank, i, w->orders)) >= 0;
         i++) {
        int64_t rest = t->shape[dim] - index, start = whole * t->shape[dim] + index;
        if (dim == t->dims - 1 && in_order)
            return w->visit(w->context, start, block, t->strides[dim],
                            rest < t->local_shape[dim] ? rest : t->local_shape[dim]);
        if (!walk(w, dim + 1, start, block + i * t->strides[dim])) return false;
    }
    return true;
}

bool tcc_visit_block(const tcc_signature *signature, int tensor, int rank, const int32_t *const *orders,
                     tcc_run_visitor *visit, void *context) {
    return walk(&(Walk){signature, tensor, rank, orders, visit, context}, 0, 0, 0);
}
