/* Tensors whose shapes depend on the sizes of a run. */
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/each.h"
#include "runtime/lengths.h"

static bool check_sizes(const tcc_signature *signature, const int64_t *sizes) {
    char message[512];
    return tcc_sizes_fit(signature, sizes, message, sizeof message) || tcc_checkpoint_fail("%s", message);
}

bool tcc_signature_at(const tcc_signature *signature, const int64_t *sizes, tcc_tensor *tensors,
                      tcc_signature *result) {
    if (!check_sizes(signature, sizes)) return false;
    for (int i = 0; i < signature->input_count + signature->output_count; i++) {
        tensors[i] = signature->tensors[i];
        tcc_resize_tensor(signature, &tensors[i], sizes, NULL);
    }
    *result = *signature, result->tensors = tensors;
    return true;
}

/* The size that a length gives, if it depends on that one alone; else 0. */
static int64_t size_from(const tcc_length *length, int size, int64_t found) {
    for (int term = 1; term < 1 << TCC_MAX_SIZES; term++)
        if (!length->terms[term] == (term == 1 << size)) return 0;
    return (found - length->terms[0]) / length->terms[1 << size];
}

bool tcc_checkpoint_sizes(const tcc_checkpoint *checkpoint, const tcc_signature *signature,
                          int64_t sizes[TCC_MAX_SIZES]) {
    for (int s = 0; s < signature->size_count; s++) {
        const char *name = signature->sizes[s].name, *first = NULL;
        TCC_FOR_EACH (input, signature->tensors, signature->input_count) {
            const tcc_stored *stored = tcc_checkpoint_find(checkpoint, input->name);
            for (int d = 0; stored && stored->dims == input->dims && d < input->dims; d++) {
                int64_t size = size_from(&signature->lengths[input->lengths[d]], s, stored->shape[d]);
                if (size && !first) first = input->name, sizes[s] = size;
                if (size && size != sizes[s])
                    return tcc_checkpoint_fail("the inputs disagree about '%s': it is %lld in '%s', and %lld in '%s'",
                                               name, (long long)sizes[s], first, (long long)size, input->name);
            }
        }
        if (!first) return tcc_checkpoint_fail("no stored input has a dim that gives the size of '%s'", name);
    }
    return check_sizes(signature, sizes);
}
