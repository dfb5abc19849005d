/* Safetensors checkpoints, and a rank's block of a whole tensor. Needs no CUDA header; all memory is the host's. */
#ifndef TCC_CHECKPOINT_H
#define TCC_CHECKPOINT_H

#include "tcc_signature.h"

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define TCC_MAX_STORED_DIMS 16

/* A tensor in a file, which is mapped: only what is read of `data` is loaded. */
typedef struct {
    const char *name, *file;
    char dtype[16]; /* as safetensors spells it: "BF16" */
    int dims;
    int64_t shape[TCC_MAX_STORED_DIMS];
    const void *data;
    size_t bytes;
} tcc_stored;

typedef struct tcc_checkpoint tcc_checkpoint;

/* NULL if memory runs out. */
tcc_checkpoint *tcc_checkpoint_create(void);
void tcc_checkpoint_destroy(tcc_checkpoint *checkpoint);
/* This thread's message for the last call of this header that returned false. */
const char *tcc_checkpoint_error(void);

/* Adds a safetensors file, an index of several, or a directory. A tensor hides one of its name that was added before.
 * It fails, and adds nothing, if two of these files hold one name and no index chooses between them. */
bool tcc_checkpoint_add(tcc_checkpoint *checkpoint, const char *path);
/* The same for a file that is already in memory, and stays there. */
bool tcc_checkpoint_add_bytes(tcc_checkpoint *checkpoint, const char *label, const void *bytes, size_t size);

/* The path of each file that was opened, indexes too; NULL past the last. */
const char *tcc_checkpoint_file(const tcc_checkpoint *checkpoint, size_t index);
/* In the order of their names; NULL past the last. Valid until the next add. */
const tcc_stored *tcc_checkpoint_at(const tcc_checkpoint *checkpoint, size_t index);
const tcc_stored *tcc_checkpoint_find(const tcc_checkpoint *checkpoint, const char *name);

/* The tensor of an input's name. If there is none, a name such as `experts.*.{gate,up}` stands for pieces, and this is
 * the first: `*` counts along dim 0, and the list lies side by side along dim 1. NULL if there is neither. */
const tcc_stored *tcc_checkpoint_source(const tcc_checkpoint *checkpoint, const tcc_signature *signature, int input);
/* Whether the input is there, with its shape and a dtype that converts: a float other than fp8 to a float, or an
 * integer to one. */
bool tcc_checkpoint_has(const tcc_checkpoint *checkpoint, const tcc_signature *signature, int input);
/* Fills a rank's buffer, of tensors[input].bytes, and leaves its padding alone. A partial input goes to the first rank
 * of its group, and zeros to the others. The order of a balanced axis is read from the checkpoint too. Elements that
 * the strides put in one place must be equal. It fails if the input's dtype cannot hold the block's values. */
bool tcc_checkpoint_read(const tcc_checkpoint *checkpoint, const tcc_signature *signature, int input, int rank,
                         void *block);

/* For a graph with buckets: the sizes that the stored inputs' shapes give. It fails if they disagree, or leave one
 * open. */
bool tcc_checkpoint_sizes(const tcc_checkpoint *checkpoint, const tcc_signature *signature,
                          int64_t sizes[TCC_MAX_SIZES]);
/* The signature with its tensors as they are at these sizes, for the other calls here. `tensors` needs room for all,
 * and must outlive the result. It fails if a size is out of its range. */
bool tcc_signature_at(const tcc_signature *signature, const int64_t *sizes, tcc_tensor *tensors, tcc_signature *result);

const char *tcc_safetensors_dtype(tcc_dtype dtype);
int tcc_dtype_bytes(tcc_dtype dtype);

/* The rank's row-major position over `axes`. */
int tcc_axes_position(const tcc_signature *signature, const tcc_axes *axes, int rank);
/* False if the rank's pipeline stage has no use for the tensor. */
bool tcc_rank_uses(const tcc_signature *signature, int tensor, int rank);
/* Which index of the whole tensor a rank holds at `position` along `dim`, or -1 in the padding. `orders` has an entry
 * for each mesh axis: the values of its balance input, if it has one. It may be NULL if none has. */
int64_t tcc_whole_index(const tcc_signature *signature, int tensor, int dim, int rank, int64_t position,
                        const int32_t *const *orders);

/* Makes the input of an axis with `balance: {input: NAME}`: an order of `sequence` positions in which `ranks` equal
 * blocks have about as much causal attention to do. The documents' lengths fill the batch's rows one after another. */
bool tcc_balanced_order(const int64_t *lengths, int documents, int sequence, int ranks, int32_t *order);

/* Calls `visit` for each run of a rank's block that is not padding: `count` elements, adjacent from offset `whole` of
 * the row-major tensor, and `stride` apart from offset `block` of the rank's buffer. Stops when it returns false. */
typedef bool tcc_run_visitor(void *context, int64_t whole, int64_t block, int64_t stride, int64_t count);
bool tcc_visit_block(const tcc_signature *signature, int tensor, int rank, const int32_t *const *orders,
                     tcc_run_visitor *visit, void *context);

/* Fills `orders`, for the two calls above, with arrays that the caller frees, also on failure. */
bool tcc_checkpoint_orders(const tcc_checkpoint *checkpoint, const tcc_signature *signature,
                           int32_t *orders[TCC_MAX_AXES]);
/* Cuts a rank's block from any stored tensor of the right shape, whatever `partial` says. */
bool tcc_cut_block(const tcc_stored *stored, const tcc_signature *signature, int tensor, int rank,
                   const int32_t *const *orders, void *block);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
