/* Whole numbers that are a few bits of a loaded word, however the graph gets at them. */
#ifndef TCC_CODEGEN_THIN_FIELDS_H
#define TCC_CODEGEN_THIN_FIELDS_H

#include "codegen/thin/thin.h"

/* The value is (((word >> shift) % 2^bits ^ flip) + addend) * 2^scale. A signed field flips its top bit, and subtracts
 * as much. Without bits it is a constant. */
typedef struct {
    bool known;
    int vector, word, shift, bits, scale;
    int64_t flip, addend;
    int64_t low, high; /* hold even if it is not known */
} Field;

Field *find_fields(Arena *arena, const Weights *weights); /* for each expression */

#endif
