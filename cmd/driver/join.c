/* Puts whole outputs together from the ranks' blocks: partial ones are added, and copies must have the same bits. */
#include "cmd/driver/driver.h"
#include "lib/safetensors.h"
#include "lib/write.h"
#include "tcc_small_float.h"

#include <errno.h>

typedef struct {
    int64_t bytes; /* of an element */
    char *whole;
    const char *block;
    bool is_copy;
} Join;

static bool join_run(void *context, int64_t whole, int64_t block, int64_t stride, int64_t count) {
    const Join *join = context;
    int64_t together = stride == 1 ? count : 1;
    for (int64_t i = 0; i < count; i += together) {
        char *to = join->whole + (whole + i) * join->bytes;
        const char *from = join->block + (block + i * stride) * join->bytes;
        if (!join->is_copy)
            memcpy(to, from, (size_t)(together * join->bytes));
        else if (memcmp(to, from, (size_t)(together * join->bytes)) != 0)
            return false;
    }
    return true;
}

static void add_parts(tcc_dtype dtype, const char *parts, int count, int64_t elements, char *sum) {
    int64_t bytes = tcc_dtype_bytes(dtype);
    for (int64_t i = 0; i < elements; i++) {
        double real = -0.0;
        uint64_t integer = 0;
        for (int part = 0; part < count; part++) {
            uint64_t bits = 0;
            memcpy(&bits, parts + (part * elements + i) * bytes, (size_t)bytes);
            if (dtype < TCC_I32)
                real += tcc_decode_float(dtype, (uint32_t)bits);
            else
                integer += bits;
        }
        if (dtype < TCC_I32) integer = tcc_encode_float(dtype, real);
        memcpy(sum + i * bytes, &integer, (size_t)bytes);
    }
}

static bool join_output(Job *job, const Run *run, int output, char *whole) {
    const tcc_signature *signature = job->signature;
    int index = signature->input_count + output;
    const tcc_tensor *tensor = &signature->tensors[index];
    int64_t elements = 1, bytes = tcc_dtype_bytes(tensor->dtype);
    int count = tcc_axes_position(signature, &tensor->partial, signature->ranks - 1) + 1;
    tcc_axes distinct = tensor->partial;
    for (int d = 0; d < tensor->dims; d++) {
        elements *= tensor->shape[d];
        for (int i = 0; i < tensor->sharding[d].count; i++)
            distinct.axes[distinct.count++] = tensor->sharding[d].axes[i];
    }
    char *parts = count > 1 ? arena_array(&job->arena, char, count *elements *bytes) : whole;
    int *holder = arena_array(&job->arena, int, signature->ranks); /* of each distinct block, plus one */
    for (int rank = 0; rank < signature->ranks; rank++) {
        int *first = &holder[tcc_axes_position(signature, &distinct, rank)];
        Join join = {bytes, parts + tcc_axes_position(signature, &tensor->partial, rank) * elements * bytes,
                     run->blocks[rank * signature->output_count + output], *first};
        if (!join.block) continue;
        if (!tcc_visit_block(signature, index, rank, (const int32_t *const *)run->orders, join_run, &join))
            return fail(job, "ranks %d and %d should hold the same '%s', and do not", *first - 1, rank, tensor->name);
        *first = rank + 1;
    }
    if (count > 1) add_parts(tensor->dtype, parts, count, elements, whole);
    return true;
}

bool write_outputs(Job *job, const Run *run) {
    const tcc_signature *signature = job->signature;
    SavedTensor *saved = arena_array(&job->arena, SavedTensor, signature->output_count);
    for (int i = 0; i < signature->output_count; i++) {
        const tcc_tensor *t = &signature->tensors[signature->input_count + i];
        saved[i] =
            (SavedTensor){t->name, tcc_safetensors_dtype(t->dtype), t->dims, t->shape, tcc_dtype_bytes(t->dtype), NULL};
    }
    Text file = lay_out_safetensors(&job->arena, saved, signature->output_count);
    for (int i = 0; i < signature->output_count; i++)
        if (!join_output(job, run, i, saved[i].data)) return false;
    return write_file(&job->arena, run->output, file.data, file.length) ||
           fail(job, "cannot write %s: %s", run->output, strerror(errno));
}
