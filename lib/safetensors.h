/* Writes safetensors. The reader is the runtime's: tcc_checkpoint.h. */
#ifndef TCC_LIB_SAFETENSORS_H
#define TCC_LIB_SAFETENSORS_H

#include "lib/text.h"

typedef struct {
    const char *name, *dtype; /* "BF16" */
    int rank;
    const int64_t *shape;
    int element_bytes;
    char *data; /* set by lay_out_safetensors */
} SavedTensor;

/* A whole file, with zeros where each tensor's `data` points, for the caller to fill in. */
Text lay_out_safetensors(Arena *arena, SavedTensor *tensors, int count);

#endif
