/* Tensors whose shapes depend on the sizes of a run. Inline, so that a plan need not link the checkpoint loader. */
#ifndef TCC_LENGTHS_H
#define TCC_LENGTHS_H

#include "runtime/include/tcc_signature.h"
#include <stdbool.h>
#include <stdio.h>

static inline int64_t tcc_length_at(const tcc_signature *signature, int length, const int64_t *sizes) {
    int64_t sum = 0;
    for (int term = 0; term < 1 << signature->size_count; term++) {
        int64_t product = signature->lengths[length].terms[term];
        for (int s = 0; s < signature->size_count; s++) product *= term >> s & 1 ? sizes[s] : 1;
        sum += product;
    }
    return sum;
}

static inline bool tcc_varies(const tcc_tensor *tensor) {
    for (int d = 0; d < tensor->dims; d++)
        if (tensor->lengths[d]) return true;
    return false;
}

/* It takes the lengths that the sizes give, or else those `padded`. */
static inline void tcc_resize_tensor(const tcc_signature *signature, tcc_tensor *tensor, const int64_t *sizes,
                                     const int64_t *padded) {
    int64_t elements = 1;
    if (!tcc_varies(tensor)) return;
    int64_t element_bytes = tensor->bytes / (tensor->strides[0] * tensor->local_shape[0]);
    for (int d = tensor->dims - 1; d >= 0; elements *= tensor->local_shape[d--]) {
        int length = (int)tensor->lengths[d], parts = 1;
        for (int i = 0; i < tensor->sharding[d].count; i++) parts *= signature->axes[tensor->sharding[d].axes[i]].size;
        if (length) tensor->shape[d] = padded ? padded[length] : tcc_length_at(signature, length, sizes);
        tensor->local_shape[d] = (tensor->shape[d] + parts - 1) / parts, tensor->strides[d] = elements;
    }
    tensor->bytes = elements * element_bytes;
}

static inline bool tcc_sizes_fit(const tcc_signature *signature, const int64_t *sizes, char *message, size_t room) {
    for (int s = 0; s < signature->size_count; s++) {
        const tcc_size *size = &signature->sizes[s];
        if (sizes[s] >= size->least && sizes[s] <= size->most) continue;
        snprintf(message, room, "'%s' is %lld, and '%s' was compiled for %lld to %lld", size->name, (long long)sizes[s],
                 signature->name, (long long)size->least, (long long)size->most);
        return false;
    }
    return true;
}

#endif
