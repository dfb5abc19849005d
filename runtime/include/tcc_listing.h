/* A stage as a generated file lists it. It has names and no positions or offsets, and says what repeats once, so that a
 * small change to a graph changes few lines. `create` unfolds it to the tables of tcc_tables.h.
 *
 * In a name, {i}, {i-1} and the like stand for the index of the loop around the row, {{ for a brace, and {#2} tells
 * buffers of one name apart. A name that has no buffer is that of an argument: an input's, or else an output's. */
#ifndef TCC_LISTING_H
#define TCC_LISTING_H

#include "tcc_tables.h"

/* It serves every {i}, unless one has a row under its own name. A table ends with a row of zeros. */
typedef struct {
    const char *name;
    tcc_space space; /* with TCC_ARGUMENT, it is part of the argument of this name, without its {#2} */
    tcc_dtype dtype;
    int64_t bytes;
    int is_kept; /* from one turn to another */
    int copies;
    int64_t copy_stride;
    const void *data;
    int64_t offset; /* among the counters */
} tcc_listed_buffer;

enum { TCC_ROW_FOR = 32, TCC_ROW_ONLY, TCC_ROW_EXCEPT, TCC_ROW_END, TCC_ROW_ONCE, TCC_ROW_PART, TCC_ROW_RENAME };

typedef struct {
    const char *name;
    int kind;
    const void *what;
    const char *buffers[TCC_MAX_STEP_BUFFERS];
    int steps_beside; /* a collective keeps its buffers for so many later steps, which are meant to run beside it */
} tcc_row;

/* `indices` are such as "0-31", "31-0" or "0,3,8-30/2". */
#define TCC_FOR(indices)                                                                                               \
    { indices, TCC_ROW_FOR }
#define TCC_END                                                                                                        \
    { "", TCC_ROW_END }
/* For the next step of a loop. */
#define TCC_ONLY(indices)                                                                                              \
    { indices, TCC_ROW_ONLY }
#define TCC_EXCEPT(indices)                                                                                            \
    { indices, TCC_ROW_EXCEPT }
/* Before all other rows: a value that is listed under another name than its own, so that its layer is like the rest. */
#define TCC_RENAME(listed, name)                                                                                       \
    { listed, TCC_ROW_RENAME, name }
/* In a pipeline, these begin the rows that one turn runs: once, or for each microbatch. */
#define TCC_ONCE(name)                                                                                                 \
    { name, TCC_ROW_ONCE }
#define TCC_PART(name)                                                                                                 \
    { name, TCC_ROW_PART }

/* The position of an argument. */
#define TCC_ARGUMENT_OF(args, field) (int)(offsetof(args, field) / sizeof(void *))

typedef struct tcc_listed_stage {
    const tcc_listed_buffer *buffers;
    const tcc_row *rows;
    int64_t workspace_bytes, symmetric_bytes, counter_bytes;
    /* Parts and their microbatches, as in "forward:0 510*[ forward:1 backward:0 ]+1 backward:511". What is in brackets
     * runs so many times, each with microbatches so much later. NULL without a pipeline. */
    const char *turns;
} tcc_listed_stage;

#endif
