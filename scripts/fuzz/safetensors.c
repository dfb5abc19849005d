/* Safetensors headers: every tensor that is listed must lie inside the file, and load if it fits. */
#include "runtime/include/tcc_checkpoint.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    tcc_checkpoint *checkpoint = tcc_checkpoint_create();
    tcc_checkpoint_add_bytes(checkpoint, "fuzz", data, size);
    const tcc_stored *stored;
    for (size_t i = 0; (stored = tcc_checkpoint_at(checkpoint, i)); i++) {
        const uint8_t *start = stored->data;
        if (start < data || start + stored->bytes > data + size ||
            tcc_checkpoint_find(checkpoint, stored->name) != stored)
            abort();
        tcc_tensor tensor = {.name = stored->name,
                             .dtype = (tcc_dtype)(size % 8),
                             .dims = 2,
                             .shape = {2, 3},
                             .local_shape = {2, 3},
                             .strides = {1, 2}};
        tcc_checkpoint_read(checkpoint, &(tcc_signature){.ranks = 1, .input_count = 1, .tensors = &tensor}, 0, 0,
                            (int64_t[6]){0});
    }
    tcc_checkpoint_destroy(checkpoint);
    return 0;
}
