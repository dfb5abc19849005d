/* Between the two halves of tile_nest: what the statements ask of a tiling, once the loops are rows and columns. */
#ifndef TCC_CODEGEN_TILING_H
#define TCC_CODEGEN_TILING_H

#include "codegen/fuse/nest.h"

typedef struct {
    TilingRequest request;
    int usual_threads;
    bool needs_whole_rows, may_cluster;
    bool only_extremes[SPANS];                                    /* every reduction to this span has a 32-bit key */
    int most_words;                                               /* in one accumulator */
    int transposed_bytes, transposed_count, narrowest_transposed; /* for each element */
    int widest_element;                                           /* among the accesses along columns */
    int64_t owners;                                               /* an update in order: its distinct target rows */
} Demand;

enum { USUAL_THREADS = 256 };

/* Chooses threads, tiles and grid. Returns NULL, or else what does not fit. */
const char *choose_geometry(const Target *target, const Demand *demand, Tiling *tiling);

#endif
