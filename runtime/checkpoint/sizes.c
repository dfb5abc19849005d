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

/* The size that a length gives, if it depends on that one and otherwise only on those `known`; else 0. */
static int64_t size_from(const tcc_signature *signature, int length, int size, unsigned known, const int64_t *sizes,
                         int64_t found) {
    int64_t with[TCC_MAX_SIZES];
    for (unsigned term = 1; term < 1 << TCC_MAX_SIZES; term++)
        if (signature->lengths[length].terms[term] && term & ~(known | 1u << size)) return 0;
    for (int s = 0; s < TCC_MAX_SIZES; s++) with[s] = known >> s & 1 ? sizes[s] : 0;
    int64_t base = tcc_length_at(signature, length, with);
    with[size] = 1;
    int64_t each = tcc_length_at(signature, length, with) - base;
    return each ? (found - base) / each : 0;
}

/* Leaves it 0 if no input gives it. */
static bool find_size(const tcc_checkpoint *checkpoint, const tcc_signature *signature, int s, unsigned known,
                      int64_t *sizes) {
    const char *first = NULL;
    TCC_FOR_EACH (input, signature->tensors, signature->input_count) {
        const tcc_stored *stored = tcc_checkpoint_find(checkpoint, input->name);
        for (int d = 0; stored && stored->dims == input->dims && d < input->dims; d++) {
            int64_t size = size_from(signature, input->lengths[d], s, known, sizes, stored->shape[d]);
            if (size && !first) first = input->name, sizes[s] = size;
            if (size && size != sizes[s])
                return tcc_checkpoint_fail("the inputs disagree about '%s': it is %lld in '%s', and %lld in '%s'",
                                           signature->sizes[s].name, (long long)sizes[s], first, (long long)size,
                                           input->name);
        }
    }
    return true;
}

/* A size that stands only in products, such as B * T, is found in a round after the others'. */
bool tcc_checkpoint_sizes(const tcc_checkpoint *checkpoint, const tcc_signature *signature,
                          int64_t sizes[TCC_MAX_SIZES]) {
    unsigned known = 0;
    int64_t so_far[TCC_MAX_SIZES] = {0};
    for (int s = 0; s < signature->size_count; s++) sizes[s] = 0;
    for (int round = 0; round < signature->size_count; round++) {
        for (int s = 0; s < signature->size_count; s++)
            if (!sizes[s] && !find_size(checkpoint, signature, s, known, sizes)) return false;
        for (int s = 0; s < signature->size_count; s++) {
            known |= (unsigned)(sizes[s] != 0) << s;
            so_far[s] = sizes[s] ? sizes[s] : signature->sizes[s].most;
        }
        if (!check_sizes(signature, so_far)) return false; /* before any is multiplied */
    }
    for (int s = 0; s < signature->size_count; s++)
        if (!sizes[s])
            return tcc_checkpoint_fail("no stored input has a dim that gives the size of '%s'",
                                       signature->sizes[s].name);
    return true;
}
